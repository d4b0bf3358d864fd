"""Play a five-armed bandit by Thompson sampling: draw once from the posterior, and pull the arm that drew best."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_conjugate as pmc

TRUE_RATES = np.array([0.10, 0.16, 0.20, 0.25, 0.30])
ARMS = list("ABCDE")
ROUNDS = 5000


def main():
    with pm.Model(coords={"arm": ARMS}):
        pulled = pm.Data("pulled", np.zeros(0, dtype=int))
        p = pm.Beta("p", 1, 1, dims="arm")
        pm.Bernoulli("reward", p[pulled], observed=[])
        posterior = pmc.solve()

    rng, pulls = np.random.default_rng(1), []
    for _ in range(ROUNDS):
        arm = posterior.draw(rng)["p"].values.argmax()
        posterior = posterior.update({"pulled": arm, "reward": rng.random() < TRUE_RATES[arm]})
        pulls.append(arm)
    table = posterior.summary().assign(pulls=np.bincount(pulls), prob_best=posterior.prob_best("p", "arm").values)
    print(table.round(3))

    figure, (regret, beliefs) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    regret.plot(np.cumsum(TRUE_RATES.max() - TRUE_RATES[pulls]), label="Thompson sampling")
    regret.plot(np.arange(ROUNDS) * (TRUE_RATES.max() - TRUE_RATES.mean()), color="gray", label="pulling at random")
    regret.set(xlabel="round", ylabel="rewards lost against the best arm")
    grid = np.linspace(0, 0.45, 400)
    beliefs.plot(grid, posterior.marginal("p").pdf(grid[:, None]), label=ARMS)
    beliefs.set(xlabel="p", ylabel="posterior density")
    for axes in figure.axes:
        axes.legend(frameon=False)
    Path("figures").mkdir(exist_ok=True)
    figure.savefig("figures/bandit.png")
    print("\nSaved figures/bandit.png")


if __name__ == "__main__":
    main()
