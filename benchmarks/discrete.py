"""Times exact inference over discrete variables: a network beside pgmpy, long change points and long chains.

    python benchmarks/discrete.py [network] [change_point] [chain] [propagation]

`propagation` adds pgmpy's BeliefPropagation, which may take many minutes, and runs only when it is named.

Times are the least of three, in CPU seconds from the built model to the answer. Memory is the peak within `solve`.
"""

import sys
import time
import tracemalloc
import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_conjugate as pmc


def timed(call, *arguments, repeats=3):
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = call(*arguments)
        seconds.append(time.process_time() - start)
    return min(seconds), result


def random_network(nodes, width, share_observed, rng):
    """A network whose moral graph is part of a random k-tree: each node's parents, table and observed value."""
    sizes, cliques, found = rng.integers(2, 4, nodes), [list(range(width))], []
    for node in range(nodes):
        if node < width:
            parents = list(range(node))
        else:
            clique = cliques[rng.integers(max(len(cliques) - 10, 0), len(cliques))]
            parents = rng.choice(clique, rng.integers(2, width + 1), replace=False).tolist()
            cliques.append([*rng.choice(clique, width - 1, replace=False).tolist(), node])
        seen = int(rng.integers(2)) if rng.random() < share_observed else None
        found.append((parents, rng.dirichlet(np.ones(sizes[node]), tuple(sizes[parents])), seen))
    return found


def our_marginals(model):
    posterior = pmc.solve(model)
    return {rv.name: posterior.marginal(rv.name).pmf(0) for rv in model.free_RVs}


def pgmpy_methods(network):
    """pgmpy's exact methods, each as a call that gives every marginal's first probability."""
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.inference import BeliefPropagation, VariableElimination
    from pgmpy.models import DiscreteBayesianNetwork

    peer = DiscreteBayesianNetwork([(f"x{p}", f"x{node}") for node, (ps, *_) in enumerate(network) for p in ps])
    for node, (parents, table, _) in enumerate(network):
        columns = table.reshape(-1, table.shape[-1]).T
        peer.add_cpds(TabularCPD(f"x{node}", len(columns), columns, [f"x{p}" for p in parents], table.shape[:-1]))
    evidence = {f"x{node}": seen for node, (*_, seen) in enumerate(network) if seen is not None}
    free = [name for name in peer if name not in evidence]

    def eliminate():
        inference = VariableElimination(peer)
        return {name: inference.query([name], evidence, show_progress=False).values[0] for name in free}

    def propagate():
        found = BeliefPropagation(peer).query(free, evidence, joint=False, show_progress=False)
        return {name: found[name].values[0] for name in free}

    return {"VariableElimination": eliminate, "BeliefPropagation": propagate}


def network(with_propagation=False):
    for share in (0.0, 0.1, 0.3):
        nodes = random_network(200, 5, share, np.random.default_rng(0))
        with pm.Model() as model:
            made = []
            for node, (parents, table, seen) in enumerate(nodes):
                made.append(pm.Categorical(f"x{node}", pt.as_tensor(table)[*(made[p] for p in parents)], observed=seen))
        seconds, ours = timed(our_marginals, model)
        print(f"All marginals of 200 nodes, treewidth 5, {share:.0%} observed: {seconds:.2f} s")
        for name, method in pgmpy_methods(nodes).items():
            if name == "VariableElimination" or with_propagation:
                theirs, found = timed(method, repeats=1 if with_propagation else 3)
                gap = max(abs(found[key] - ours[key]) for key in ours)
                print(f"    pgmpy {name}: {theirs:.2f} s, {theirs / seconds:.1f} times as long, largest gap {gap:.0e}")


def change_point_model(rows, kind):
    t, rng = np.arange(rows), np.random.default_rng(0)
    with pm.Model() as model:
        is_early = pm.DiscreteUniform("change", 0, rows - 1) >= t
        if kind == "Poisson":
            rate = pt.switch(is_early, pm.Exponential("early", 1), pm.Exponential("late", 1))
            pm.Poisson("y", rate, observed=rng.poisson(np.where(t < rows // 3, 3, 2.9)))
        else:
            mean = pt.switch(is_early, pm.Normal("early", 0, 10), pm.Normal("late", 0, 10))
            pm.Normal("y", mean, 1, observed=rng.normal(np.where(t < rows // 3, 3, 2.9)))
    return model


def change_point():
    for kind in ("Poisson", "Normal"):
        for rows in (10_000, 100_000, 1_000_000):
            model = change_point_model(rows, kind)
            seconds, _ = timed(lambda model: pmc.sample(model=model, chains=4, random_seed=0, quiet=True), model)
            tracemalloc.start()
            pmc.solve(model)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"4,000 draws of a change point in {rows:,} {kind} rows: {seconds:.2f} s, {peak / 1e6:.0f} MB")


def chain():
    for steps in (1_000, 10_000, 100_000):
        rng = np.random.default_rng(0)
        with pm.Model() as model:
            z = pm.DiscreteUniform("z", 0, 2, shape=steps)
            pm.Potential("steps", pt.log(0.05 + 0.85 * np.eye(3))[z[:-1], z[1:]].sum())
            pm.Normal("y", z, 1, observed=rng.normal(np.arange(steps) // 20 % 3))
        seconds, _ = timed(our_marginals, model)
        print(f"All marginals of a chain of {steps:,} hidden states: {seconds:.2f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    pmc.solve(change_point_model(100, "Normal")).summary()
    parts = {"network": network, "change_point": change_point, "chain": chain}
    for part in sys.argv[1:] or parts:
        (parts | {"propagation": lambda: network(with_propagation=True)})[part]()
