"""Speed and accuracy of CAVI and SVI on generated data: `python benchmarks/variational.py [advi] [mixture] [svi]`.

Times are CPU seconds from the built model to the fit. Run it with one BLAS thread.
"""

import logging
import sys
import time
import tracemalloc
import warnings

import numpy as np
import pymc as pm

import pymc_conjugate as pmc

QUIET = {"random_seed": 1, "progressbar": False}
MOST_ADVI_STEPS = 200_000
REPEATS = 5


def timed(call, *arguments, **keywords):
    start = time.process_time()
    return call(*arguments, **keywords), time.process_time() - start


def regression(rng):
    x = np.column_stack([np.ones(500), rng.random(500) < 0.7, rng.normal(100, 15, 500)])
    y = rng.normal(x @ [25, 6, 0.6], 18)
    pm.Normal("y", x @ pm.Normal("beta", 0, 100, shape=3), pm.HalfCauchy("sigma", 2.5), observed=y)


def varying_intercepts(rng):
    group, x = rng.integers(80, size=1000), rng.random(1000) < 0.2
    y = rng.normal(rng.normal(1.5, 0.3, 80)[group] - 0.7 * x, 0.75)
    a = pm.Normal("a", pm.Normal("mu", 0, 10), pm.Exponential("sigma_a", 1), shape=80)
    pm.Normal("y", a[group] + pm.Normal("beta", 0, 10) * x, pm.Exponential("sigma", 1), observed=y)


def non_centred_slopes(rng):
    group, x = rng.integers(400, size=12_000), rng.random(12_000) < 0.3
    y = rng.normal(rng.normal(1, 0.6, 400)[group] + rng.normal(-0.6, 0.3, 400)[group] * x, 0.9)
    a, b = (pm.Normal(f"mu_{k}", 0, 10) + pm.HalfNormal(f"sigma_{k}") * pm.Normal(f"z_{k}", shape=400) for k in "ab")
    pm.Normal("y", a[group] + b[group] * x, pm.HalfNormal("sigma"), observed=y)


def logistic(rng):
    x = np.column_stack([np.ones(3000), rng.exponential(size=(3000, 3))])
    y = rng.logistic(x @ [-0.2, -0.5, 0.5, 0.2]) > 0
    pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", 0, 5, shape=4), observed=y)


def pymc_advi(model):
    """PyMC's ADVI with its own optimiser, until its own test of convergence passes."""
    from pymc.variational.callbacks import CheckParametersConvergence

    check = CheckParametersConvergence(diff="absolute", tolerance=1e-2)
    return pm.fit(MOST_ADVI_STEPS, model=model, callbacks=[check], **QUIET)


def against_advi():
    print("model: CAVI s, worst coefficient mean in reference sds | PyMC's ADVI s, steps, worst mean | ratio")
    for write in (regression, varying_intercepts, non_centred_slopes, logistic):
        with pm.Model() as model:
            write(np.random.default_rng(0))
        fit, ours = timed(pmc.fit, "cavi", model=model, **QUIET)
        advi, theirs = timed(pymc_advi, model)
        reference = pmc.sample(5000, model=model, chains=4, quiet=True, **QUIET).posterior.dataset
        names = [name for name in reference if not name.startswith("sigma")]
        mean, sd, drawn = (
            reference.mean(("chain", "draw")),
            reference.std(("chain", "draw")),
            advi.sample(4000).posterior,
        )
        our_error = max(np.max(abs(fit.marginal(name).mean() - mean[name].values) / sd[name].values) for name in names)
        their_error = max(
            float((abs(drawn[name].mean(("chain", "draw")) - mean[name]) / sd[name]).max()) for name in names
        )
        print(
            f"{write.__name__}: {ours:.3f} s, {our_error:.2f} | {theirs:.1f} s, {len(advi.hist):,}, {their_error:.2f}"
            f" | {theirs / ours:.0f}x"
        )


def mixture_data(size, gap=4.0):
    rng = np.random.default_rng(0)
    label = rng.choice(3, size, p=[0.3, 0.5, 0.2])
    return rng.normal(gap * (label - 1.0), np.array([1.0, 0.8, 1.2])[label])


def mixture(y):
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", 0, 10, shape=3)
        pm.NormalMixture("y", w, mu, tau=pm.Gamma("tau", 1, 1, shape=3), observed=y)
    return model


def bayespy_mixture(y):
    from bayespy import nodes
    from bayespy.inference import VB

    w, mu, tau = nodes.Dirichlet(np.ones(3)), nodes.GaussianARD(0, 0.01, plates=(3,)), nodes.Gamma(1, 1, plates=(3,))
    label = nodes.Categorical(w, plates=y.shape)
    observed = nodes.Mixture(label, nodes.GaussianARD, mu, tau)
    observed.observe(y)
    label.initialize_from_value(np.digitize(y, np.quantile(y, [1 / 3, 2 / 3])))
    inference = VB(observed, mu, tau, w, label)
    inference.update(repeat=5000, tol=1e-8, verbose=False)
    return mu.get_moments()[0], inference.compute_lowerbound()


def wishart_data(size, spread, width=8, count=4):
    rng = np.random.default_rng(0)
    centres = rng.normal(0, spread, (count, width))
    roots = np.eye(width) + 0.3 * rng.normal(size=(count, width, width))
    label = rng.choice(count, size, p=np.arange(2, count + 2) / np.arange(2, count + 2).sum())
    return centres[label] + np.einsum("nij,nj->ni", roots[label], rng.normal(size=(size, width)))


def wishart_mixture(y, count=4):
    width = y.shape[1]
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(count)), pm.Normal("mu", 0, 10, shape=(count, width))
        tau = pm.Wishart("tau", width + 2, np.eye(width) / 2, shape=(count, width, width))
        pm.Mixture("y", w, pm.MvNormal.dist(mu, tau=tau), observed=y)
    return model


def against_scikit_learn(title, write, y, count):
    """Both take turns, and each gets the median of its times. Returns our fit and that time."""
    from sklearn.mixture import BayesianGaussianMixture

    points, times = y.reshape(len(y), -1), []
    peer = BayesianGaussianMixture(
        n_components=count,
        weight_concentration_prior_type="dirichlet_distribution",
        weight_concentration_prior=1,
        mean_precision_prior=0.01,
        covariance_prior=2 * np.eye(points.shape[1]),
        degrees_of_freedom_prior=2 if y.ndim == 1 else points.shape[1] + 2,
        max_iter=5000,
        random_state=0,
    )
    for _ in range(REPEATS):
        fit, ours = timed(pmc.fit, "cavi", model=write(y), **QUIET)
        times.append((ours, timed(peer.fit, points)[1]))
    ours, theirs = np.median(times, axis=0)
    gaps = np.abs(np.sort(peer.means_.ravel()) - np.sort(fit.marginal("mu").mean().ravel())).max()
    print(f"{title}: CAVI {ours:.3f} s (first call {times[0][0]:.3f}), ELBO {fit.elbo[-1]:.2f}")
    print(f"  scikit-learn {theirs:.3f} s (first {times[0][1]:.3f}; {theirs / ours:.1f}x), means within {gaps:.4f}")
    return fit, ours


def against_mixture_peers():
    for gap in (8.0, 4.0, 2.5):
        y = mixture_data(100_000, gap)
        fit, ours = against_scikit_learn(f"100,000 points, means {gap} apart", mixture, y, 3)
        (found, elbo), theirs = timed(bayespy_mixture, y)
        gaps = np.abs(np.sort(found) - np.sort(fit.marginal("mu").mean())).max()
        print(f"  BayesPy {theirs:.2f} s ({theirs / ours:.1f}x), ELBO {elbo:.2f}, means within {gaps:.4f}")
    for spread in (3.0, 0.7):
        title = f"100,000 points in 8 dimensions, means with sd {spread}"
        against_scikit_learn(title, wishart_mixture, wishart_data(100_000, spread), 4)


def svi_against_cavi(size=10_000_000):
    model = mixture(mixture_data(size))
    cavi, slow = timed(pmc.fit, "cavi", model=model, **QUIET)
    wanted = cavi.marginal("mu")
    print(f"{size:,} points: CAVI {slow:.2f} s")
    for tolerance in (None, 1e-5):
        svi, quick = timed(pmc.fit, "svi", model=model, tolerance=tolerance, **QUIET)
        error = np.max(np.abs(np.sort(svi.marginal("mu").mean()) - np.sort(wanted.mean()))) / wanted.std().min()
        print(
            f"  SVI with tolerance={tolerance}: {quick:.2f} s, a share of {quick / slow:.2f};"
            f" ELBO within {abs(svi.elbo[-1] / cavi.elbo[-1] - 1):.3%}, means within {error:.3f} sds"
        )
    tracemalloc.start()
    pmc.fit("svi", model=model, **QUIET)
    print(
        f"  SVI's peak memory {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB, beside {8 * size / 1e6:.0f} MB of data"
    )
    tracemalloc.stop()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel(logging.ERROR)
    parts = {"advi": against_advi, "mixture": against_mixture_peers, "svi": svi_against_cavi}
    for part in sys.argv[1:] or parts:
        parts[part]()
