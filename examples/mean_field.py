"""Mean-field intervals are too narrow on a correlated posterior; CAVI with a joint Gaussian block is not.

The predictor is far from zero, so the intercept and the slope trade off against each other.
"""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_conjugate as pmc

rng = np.random.default_rng(1)
x = rng.normal(3, 1, 40)
with pm.Model() as model:
    intercept, slope = pm.Normal("intercept", 0, 10), pm.Normal("slope", 0, 10)
    pm.Normal("y", intercept + slope * x, 1, observed=rng.normal(1 + 0.5 * x))

quiet = {"model": model, "random_seed": 1, "progressbar": False}
with warnings.catch_warnings():
    # The two factorised fits warn that they are poor; the table shows their Pareto k.
    warnings.filterwarnings("ignore", message=".*poor approximation")
    fits = {
        "CAVI, blocked": pmc.fit("cavi", **quiet),
        "CAVI, factorised": pmc.fit("cavi", factorised=True, **quiet),
        "ADVI": pmc.fit("advi", **quiet),
    }
trees = {"Exact": pmc.solve(model).sample(random_seed=1), "Gibbs": pmc.sample(method="gibbs", chains=4, **quiet)}
trees |= {name: fit.sample(random_seed=2) for name, fit in fits.items()}
draws = {name: [tree.posterior[key].values.ravel() for key in ("intercept", "slope")] for name, tree in trees.items()}

figure, axes = plt.subplot_mosaic([list(draws), ["intervals"] * 5], figsize=(12, 5.5), layout="constrained")
bars = axes["intervals"]
print(f"{'':18}{'89% interval of the slope':28}Pareto k")
for row, (name, (intercepts, slopes)) in enumerate(draws.items()):
    panel, colour = axes[name], f"C{row}"
    panel.scatter(*draws["Exact"], s=3, color="0.85")
    panel.scatter(intercepts[:1000], slopes[:1000], s=3, color=colour)
    panel.set(title=name, xlabel="intercept", ylabel="" if row else "slope")
    panel.sharex(axes["Exact"])
    panel.sharey(axes["Exact"])
    low, middle, high = np.quantile(slopes, [0.055, 0.5, 0.945])
    bars.errorbar(middle, row, xerr=[[middle - low], [high - middle]], fmt="o", color=colour, linewidth=3)
    print(f"{name:18}{f'{low:.2f} to {high:.2f}':28}{f'{abs(fits[name].pareto_k):.2f}' if name in fits else ''}")
bars.axvspan(*np.quantile(draws["Exact"][1], [0.055, 0.945]), color="0.92", zorder=0)
bars.set(yticks=range(5), yticklabels=list(draws), ylim=(4.6, -0.6), xlabel="89% interval of the slope")
figure.suptitle("Each method over the exact posterior (grey)")

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/mean_field.png", dpi=120)
print("\nSaved figures/mean_field.png")
