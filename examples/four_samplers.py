"""Metropolis, single-site Gibbs, blocked Gibbs and NUTS on a regression whose intercept and slope are correlated."""

import time
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_conjugate as pmc


def main():
    rng = np.random.default_rng(1)
    age = rng.uniform(30, 50, 100)
    with pm.Model() as model:
        intercept, slope = pm.Normal("intercept", 0, 50), pm.Normal("slope", 0, 5)
        precision = pm.Gamma("precision", 2, 2)
        pm.Normal("y", intercept + slope * age, tau=precision, observed=3 + 0.5 * age + rng.normal(size=100))

    samplers = {
        "Metropolis": lambda: pm.Metropolis(),
        "single-site Gibbs": lambda: [pmc.ConjugateStep(variable) for variable in model.free_RVs],
        "blocked Gibbs": lambda: pmc.ConjugateStep(model.free_RVs),
        "NUTS": lambda: None,
    }
    figure, panels = plt.subplots(1, 4, figsize=(13, 3.4), sharex=True, sharey=True, layout="constrained")
    print(f"{'sampler':18} {'seconds':>8} {'ESS of slope':>13} {'R-hat':>6}")
    for (name, step), panel in zip(samplers.items(), panels, strict=True):
        start = time.perf_counter()
        with model:
            tree = pm.sample(1000, tune=1000, step=step(), chains=2, cores=1, random_seed=1, quiet=True)
        seconds, a, b = time.perf_counter() - start, tree.posterior["intercept"].values, tree.posterior["slope"].values
        print(f"{name:18} {seconds:8.1f} {az.ess(b):13.0f} {az.rhat(b):6.2f}")
        panel.plot(a.ravel(), b.ravel(), ".", color="0.85", markersize=2)
        panel.plot(a[0, :40], b[0, :40], ".-", linewidth=0.7, markersize=3)
        panel.set(title=name, xlabel="intercept")
    print("\nMoving one variable at a time creeps along the ridge; the Gaussian block crosses it in one draw.")

    panels[0].set_ylabel("slope")
    figure.suptitle("All draws, and the path of the first 40")
    Path("figures").mkdir(exist_ok=True)
    figure.savefig("figures/four_samplers.png")
    print("Saved figures/four_samplers.png")


if __name__ == "__main__":
    main()
