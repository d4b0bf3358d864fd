"""Simulated sales in 40 shops, each with its own level and price effect: 82 coefficients integrate out."""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_conjugate as pmc

SHOPS = 40


def main():
    rng = np.random.default_rng(1)
    shop = np.repeat(np.arange(SHOPS), rng.integers(4, 40, size=SHOPS))
    price = rng.normal(size=len(shop))
    true_levels, true_slopes = rng.normal(5, 0.8, SHOPS), rng.normal(-1, 0.3, SHOPS)
    sales = rng.normal(true_levels[shop] + true_slopes[shop] * price, 1)

    with pm.Model(coords={"shop": range(SHOPS)}):
        level = pm.Normal("level", pm.Normal("mean_level", 0, 10), pm.HalfNormal("sd_level", 2), dims="shop")
        slope = pm.Normal("slope", pm.Normal("mean_slope", 0, 5), pm.HalfNormal("sd_slope", 1), dims="shop")
        pm.Normal("sales", level[shop] + slope[shop] * price, pm.Exponential("sigma", 1), observed=sales)

        print(pmc.explain(), end="\n\n")
        tree = pmc.sample(chains=4, random_seed=1, quiet=True)
    print(az.summary(tree, var_names=["mean_level", "mean_slope", "sd_level", "sd_slope", "sigma"]))

    separate = np.array([np.polyfit(price[shop == k], sales[shop == k], 1)[0] for k in range(SHOPS)])
    pooled = tree.posterior["slope"].mean(("chain", "draw")).values
    weeks = np.bincount(shop)
    figure, axes = plt.subplots(layout="constrained")
    axes.vlines(weeks, separate, pooled, color="lightgray", zorder=0)
    print()
    for name, slopes in {"each shop alone": separate, "partly pooled": pooled}.items():
        print(f"Error in the price effects, {name}: {np.sqrt(np.mean((slopes - true_slopes) ** 2)):.2f}")
        axes.plot(weeks, slopes, "o", label=name)
    axes.set(title="Shops with little data borrow most from the others", xlabel="weeks of data", ylabel="price effect")
    axes.legend(frameon=False)

    Path("figures").mkdir(exist_ok=True)
    figure.savefig("figures/hierarchical_regression.png")
    print("\nSaved figures/hierarchical_regression.png")


if __name__ == "__main__":
    main()
