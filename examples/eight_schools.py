"""Eight schools in the centred form, where NUTS diverges in the funnel and the collapsed route has no funnel.

The data are the coaching effects in Rubin (1981), "Estimation in parallel randomized experiments".
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_conjugate as pmc

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def main():
    with pm.Model(coords={"school": list("ABCDEFGH")}):
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        theta = pm.Normal("theta", mu, tau, dims="school")
        pm.Normal("effect", theta, ERRORS, observed=EFFECTS, dims="school")

        print(pmc.explain(), end="\n\n")
        trees = {
            "NUTS": pm.sample(chains=2, cores=1, nuts_sampler="pymc", random_seed=1, quiet=True),
            "collapsed": pmc.sample(chains=2, random_seed=1, quiet=True),
        }

    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharex=True, sharey=True, layout="constrained")
    for axes, (name, tree) in zip(panels, trees.items(), strict=True):
        scale, first = tree.posterior["tau"].values, tree.posterior["theta"].sel(school="A").values
        diverged = tree.sample_stats["diverging"].values
        print(f"{name}: {diverged.sum()} divergences, P(tau < 1) = {np.mean(scale < 1):.2f}")
        axes.plot(first[~diverged], scale[~diverged], ".", alpha=0.3)
        axes.plot(first[diverged], scale[diverged], ".", color="crimson")
        axes.set(title=f"{name}: {diverged.sum()} divergences", xlabel="effect in school A", ylabel="tau", yscale="log")

    Path("figures").mkdir(exist_ok=True)
    figure.savefig("figures/eight_schools.png")
    print("\nSaved figures/eight_schools.png")


if __name__ == "__main__":
    main()
