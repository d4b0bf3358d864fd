"""Sort simulated fish into three year classes by their length, with a label for each fish."""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_conjugate as pmc


def main():
    rng = np.random.default_rng(2)
    lengths = np.sort(rng.normal(np.repeat([12.0, 19.0, 25.0], [200, 130, 70]), 1.8))
    with pm.Model(coords={"year": [1, 2, 3]}):
        share = pm.Dirichlet("share", np.full(3, 2), dims="year")
        # Ordering the means says which component is which year.
        mean = pm.Normal(
            "mean", 20, 10, dims="year", transform=pm.distributions.transforms.ordered, initval=[10, 20, 30]
        )
        spread = pm.HalfNormal("spread", 3)
        label = pm.Categorical("label", share, shape=len(lengths))
        pm.Normal("length", mean[label], spread, observed=lengths)
        print(pmc.explain(), end="\n\n")
        tree = pmc.sample(chains=4, random_seed=1)
    print(az.summary(tree, var_names=["share", "mean", "spread"]))

    figure, (counts, chances) = plt.subplots(2, sharex=True, layout="constrained")
    counts.hist(lengths, bins=40, color="0.7")
    for k in range(3):
        chances.plot(lengths, (tree.posterior["label"] == k).mean(("chain", "draw")), label=f"year {k + 1}")
    counts.set_ylabel("fish")
    chances.set(xlabel="length (cm)", ylabel="probability of the year class")
    chances.legend()
    Path("figures").mkdir(exist_ok=True)
    figure.savefig("figures/mixture.png")
    print("\nSaved figures/mixture.png")


if __name__ == "__main__":
    main()
