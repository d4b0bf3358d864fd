"""When did a rate change? The exact posterior of a change point, with two weeks of counts missing."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_conjugate as pmc

# Simulated weekly faults of a machine, whose rate falls from 3 to 1.5 after week 60.
weeks = np.arange(1, 105)
faults = np.ma.masked_array(np.random.default_rng(4).poisson(np.where(weeks <= 60, 3, 1.5)), np.isin(weeks, [30, 75]))


def main():
    with pm.Model(coords={"week": weeks}) as model:
        change = pm.DiscreteUniform("change", weeks.min(), weeks.max())
        early, late = pm.Exponential("early", 1), pm.Exponential("late", 1)
        rate = pm.Deterministic("rate", pm.math.switch(change >= weeks, early, late), dims="week")
        pm.Poisson("faults", rate, observed=faults, dims="week")

    with pm.Model() as steady:
        pm.Poisson("faults", pm.Exponential("rate", 1), observed=faults.compressed())

    print(pmc.explain(model))
    posterior = pmc.solve(model)
    print(posterior.summary().head(5))
    print(f"Bayes factor for a change: {pmc.bayes_factor(model, steady).ratio:,.0f}")

    draws = pmc.sample(model=model, random_seed=1).posterior
    print(f"Probability that the rate fell by a third or more: {(draws['late'] < draws['early'] * 2 / 3).mean():.2f}")

    figure, (top, bottom) = plt.subplots(2, sharex=True, layout="constrained")
    rates = posterior.marginal("rate")
    top.plot(weeks, faults, ".", color="grey")
    top.plot(weeks, rates.mean())
    top.fill_between(weeks, *rates.interval(0.89), alpha=0.3)
    top.set(ylabel="faults, and their rate")
    bottom.bar(weeks, posterior.marginal("change").pmf(weeks))
    bottom.set(xlabel="week", ylabel="probability of the change")
    Path("figures").mkdir(exist_ok=True)
    figure.savefig("figures/change_point.png")
    print("\nSaved figures/change_point.png")


if __name__ == "__main__":
    main()
