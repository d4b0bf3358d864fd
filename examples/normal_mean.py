"""A Normal mean with known variance: the closed form beside Metropolis-Hastings, NUTS and ADVI."""

from pathlib import Path

import numpy as np
import pymc as pm

import pymc_conjugate as pmc


def main():
    heights = np.random.default_rng(1).normal(172, 7, size=40)
    with pm.Model():
        mu = pm.Normal("mu", 165, 20)
        pm.Normal("height", mu, 7, observed=heights)

        print(pmc.solve().summary(), end="\n\n")
        methods = ["exact", "metropolis", "nuts", "advi"]
        comparison = pmc.compare_methods(methods=methods, random_seed=1, progressbar=False)
    print(comparison)

    Path("figures").mkdir(exist_ok=True)
    for kind in ["density", "forest", "trace", "rank", "autocorr", "elbo"]:
        comparison.plot(kind).savefig(f"figures/normal_mean_{kind}.png")
    print("\nSaved figures/normal_mean_*.png")


if __name__ == "__main__":
    main()
