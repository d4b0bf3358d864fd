"""Learn a coin's bias from 50 flips under three priors, exactly and by Metropolis-Hastings."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from scipy import stats

import pymc_conjugate as pmc

TRUE_P = 0.65
PRIORS = [(1, 1), (2, 2), (10, 3)]
NEXT_FLIPS = 20
flips = np.random.RandomState(42).binomial(1, TRUE_P, size=50)


def coin(alpha, beta, seen):
    with pm.Model() as model:
        p = pm.Beta("p", alpha, beta)
        pm.Binomial("heads", seen, p, observed=flips[:seen].sum())
    return model


def main():
    model = coin(2, 2, len(flips))
    print(f"{flips.sum()} heads in {len(flips)} flips, under a Beta(2, 2) prior\n")
    print(pmc.explain(model), pmc.solve(model).summary(), sep="\n\n", end="\n\n")
    comparison = pmc.compare_methods(model, ["exact", "metropolis"], draws=2500, random_seed=1, progressbar=False)
    print(comparison)

    figure, (top, (means, sampled, ahead)) = plt.subplots(2, 3, figsize=(14, 8), layout="constrained")
    grid, seen = np.linspace(0, 1, 400), np.arange(len(flips) + 1)
    for axes, (alpha, beta) in zip(top, PRIORS, strict=True):
        marginals = [pmc.solve(coin(alpha, beta, count)).marginal("p") for count in seen]
        for count, label in {0: "prior", 1: "1 flip", 10: "10 flips", 50: "50 flips"}.items():
            axes.plot(grid, marginals[count].pdf(grid), label=label)
        axes.axvline(TRUE_P, color="black", linestyle=":", label="true p")
        axes.set(title=f"Starting from Beta({alpha}, {beta})", xlabel="p", ylabel="density", ylim=(0, 7.5))
        means.plot(seen, [marginal.mean() for marginal in marginals], label=f"Beta({alpha}, {beta})")

    means.plot(seen[1:], flips.cumsum() / seen[1:], color="gray", linestyle="--", label="MLE")
    means.axhline(TRUE_P, color="black", linestyle=":", label="true p")
    means.set(title="Posterior mean as flips arrive", xlabel="flips", ylabel="p")

    posterior = pmc.solve(model)
    draws = comparison.trees["metropolis"].posterior["p"].to_numpy().ravel()
    sampled.hist(draws, bins=35, density=True, alpha=0.5, label="Metropolis-Hastings")
    sampled.plot(grid, posterior.marginal("p").pdf(grid), color="black", label="exact")
    sampled.set(title="Sampled and exact, from Beta(2, 2)", xlabel="p", ylabel="density", xlim=(0.3, 1))

    heads = np.arange(NEXT_FLIPS + 1)
    predictive = posterior.predictive("heads", trials=NEXT_FLIPS)
    ahead.bar(heads - 0.2, predictive.pmf(heads), width=0.4, label="Beta-Binomial predictive")
    ahead.bar(heads + 0.2, stats.binom(NEXT_FLIPS, TRUE_P).pmf(heads), width=0.4, label="true Binomial")
    ahead.set(title=f"The next {NEXT_FLIPS} flips", xlabel="heads", ylabel="probability", xticks=heads[::2])

    for axes in figure.axes:
        axes.legend(frameon=False)
    Path("figures").mkdir(exist_ok=True)
    figure.savefig("figures/coin.png")
    print("\nSaved figures/coin.png")


if __name__ == "__main__":
    main()
