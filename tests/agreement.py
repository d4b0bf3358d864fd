"""Checks whatever the package derives for a model against the `Oracle`, with the run-time checks switched off."""

import functools
import importlib
import math
import re
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from arviz_stats.base import array_stats
from oracle import Oracle, flatten, location_and_scale

import pymc_conjugate as pmc
from pymc_conjugate.blocks.forward import draw_forward
from pymc_conjugate.blocks.marginal import Marginal
from pymc_conjugate.blocks.protocol import Candidate
from pymc_conjugate.engines.planner import Planner
from pymc_conjugate.engines.route import Options, engine_of
from pymc_conjugate.errors import BadInputError, NotConjugateError
from pymc_conjugate.graph.evaluate.density import Unconstrained
from pymc_conjugate.graph.rewrites import processes
from pymc_conjugate.numerics import batch_size, select

# Draws and nodes. Most models agree at the first level; only a disagreement that lasts through all is a failure.
_LEVELS = ((400, 512), (2000, 8192), (8000, 65536))
_EVIDENCE_TOLERANCE = 0.02
_MOST_CASES = 100


@functools.cache
def _run_time_checks():
    """Every function or method named `verify...`, found in the source so that a new route's check is found too."""
    found, root = [], Path(pmc.__file__).parent
    for path in root.rglob("*.py"):
        if re.search(r"def _?verify|import .*\bverify", path.read_text()):
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            module = importlib.import_module(name)
            classes = [item for item in vars(module).values() if isinstance(item, type) and item.__module__ == name]
            found += [(owner, key) for owner in (module, *classes) for key in vars(owner) if "verify" in key]
    return found


@contextmanager
def structural_rules_alone():
    """Switch off every check against the model's own density."""
    with ExitStack() as stack:
        for owner, key in _run_time_checks():
            stack.enter_context(mock.patch.object(owner, key, lambda *_, **__: None))
        yield


class Case:
    """One model. Each check returns a label for what it compared, or raises `AssertionError`."""

    def __init__(self, model):
        self.model = model
        self.planner = Planner(model)
        self.rng = np.random.default_rng(0)

    @functools.cached_property
    def oracle(self):
        return Oracle(self.model)

    def check(self, *, sample=False):
        """Labels for all that was compared; with `sample`, that includes the draws of every route that applies."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                routes = list(self.planner.routes(forced=True))
                if routes and routes[0].method == "exact":
                    labels = [self._closed_form(routes[0])]
                else:
                    labels = [self._conditional(chosen) for chosen in self._block_sets()]
                    labels += map(self._dense_conditional, self._block_sets())
                if sample:
                    str(pmc.explain(self.model))
                    labels += [self._chains(route) for route in routes if route.method != "exact"]
            except BadInputError as error:
                return [self._impossible(error)]
        return sorted(set(filter(None, labels))) or ["declined"]

    def _block_sets(self):
        """What the collapsed route would integrate out, then each other block that a Gibbs sweep would draw."""
        try:
            structure = self.planner.structure
        except NotConjugateError:
            return []
        chosen = structure.independent()
        return [chosen] * bool(chosen) + [[other] for other in structure.candidates if other not in chosen]

    def _impossible(self, error):
        start = self.model.initial_point(random_seed=0)
        values = {}
        for rv in self.model.free_RVs:
            centre = start[self.model.rvs_to_values[rv].name]
            noise = self.rng.standard_normal((256, *centre.shape))
            values[rv.name] = (noise > 0).astype(int) if rv.name in self.oracle.discrete else centre + noise
        assert np.isinf(self.oracle.log_density(values)[0]).all(), f"a valid model is called bad input: {error}"
        return "bad input"

    def _values(self, state):
        """The oracle's values for a state, with the variables that have no data below them drawn as `sample` does."""
        size = batch_size(state)
        state = draw_forward(self.planner.graph, self.planner.forward, state, size, self.rng)
        values = self.oracle.values(state)
        # Extreme draws may round to the edge of their support.
        is_valid = np.isfinite(self.oracle.log_density(values)[0])
        assert is_valid.mean() >= 0.98, f"the model's density is zero at {1 - is_valid.mean():.0%} of the draws"
        return {name: np.broadcast_to(value, (size, *value.shape[1:]))[is_valid] for name, value in values.items()}

    def _agrees(self, draw, over, log_integral=None, marginals=(), effective=len):
        """Whether quadrature can tell; raises unless the draws, the integral and the marginals all agree with it."""
        discrete = [name for name in over if name in self.oracle.discrete]
        cases = math.prod(self.oracle.discrete[name] ** self.planner.graph.size(name) for name in discrete)
        if cases > _MOST_CASES:
            return False
        for level, (draws, nodes) in enumerate(_LEVELS, 1):
            guide = self._values(draw(draws))
            if any(guide[name].max() >= self.oracle.discrete[name] for name in discrete):
                return False
            if any(self._rounds_to_an_edge(name, guide[name]) for name in over):
                return False
            integral = self.oracle.integrate(
                guide, over, max(nodes >> (cases - 1).bit_length(), 256), self.planner.forward
            )
            slack = 5 * integral.error if level == len(_LEVELS) else 0
            gaps = {"draws": self._moment_gap(guide, integral, over, effective)}
            if log_integral is not None:
                gaps["log integral"] = abs(integral.log_value - log_integral) / (_EVIDENCE_TOLERANCE + slack)
            for name, marginal in dict(marginals).items():
                gaps[f"marginal of {name}"] = self._marginal_gap(name, marginal, integral) / (0.015 + slack)
            if all(gap < 1 for gap in gaps.values()):
                return slack < 0.25
        raise AssertionError(f"disagrees with quadrature, in units of the tolerance: {gaps}")

    def _rounds_to_an_edge(self, name, values):
        """PyMC's density is zero past a log odds of about 37, so quadrature loses the mass that lies there."""
        transform = self.model.rvs_to_transforms[self.model[name]]
        return getattr(transform, "name", None) == "logodds" and np.mean(values > 36) > 0.005

    def _moment_gap(self, guide, integral, over, effective):
        """Compares bounded functions of the whitened draws and of their pairs, which have moments under any tails."""
        continuous = [name for name in over if name not in self.oracle.discrete]
        discrete = [name for name in over if name in self.oracle.discrete]
        centre, root = location_and_scale(flatten(guide, continuous))

        def statistics(values):
            white = np.tanh((flatten(values, continuous) - centre) @ np.linalg.inv(root).T)
            single = np.concatenate([white, np.log1p(flatten(values, discrete))], axis=1)
            i, j = np.tril_indices(single.shape[1])
            return np.concatenate([single, single[:, i] * single[:, j]], axis=1)

        drawn, nodes = statistics(guide), statistics(integral.values)
        wanted = integral.weights @ nodes
        variance = np.maximum(integral.weights @ np.square(nodes - wanted), drawn.var(axis=0))
        error = np.sqrt(variance * (1 / effective(drawn) + integral.error**2))
        return np.max(np.abs(drawn.mean(axis=0) - wanted) / (4 * error + 1e-3), initial=0)

    def _marginal_gap(self, name, marginal, integral):
        """A continuous variable's distribution function is uniform under the posterior."""
        x = integral.state[name]
        if name in self.oracle.discrete:
            return np.abs(np.tensordot(integral.weights, x, 1) - marginal.mean()).max() / self.oracle.discrete[name]
        # Distribution functions are slow, so nodes with next to no weight are left out.
        kept = integral.weights > 1e-3 / len(x)
        uniform, weights = marginal.cdf(x[kept]), integral.weights[kept]
        return max(np.abs(np.tensordot(weights, uniform**k, 1) - 1 / (k + 1)).max(initial=0) for k in (1, 2))

    def _pointwise(self, conditionals, state, log_integral):
        """Bayes's rule at scattered points, which is far sharper than quadrature but takes normalisation on trust."""
        points, log_conditional = dict(state), 0.0
        for conditional in conditionals:
            scattered, log_density = conditional.scatter(self.rng, 4)
            points, log_conditional = points | scattered, log_conditional + log_density
        joint, _ = self.oracle.log_density(self._values(points), self.planner.forward)
        np.testing.assert_allclose(joint - log_conditional, log_integral, rtol=1e-7, atol=1e-5)

    def _closed_form(self, route):
        names = list(self.planner.structure.graph.latents)
        if not names:
            self._values(draw_forward(self.planner.graph, self.planner.forward, {}, 400, self.rng))
            return "prior alone"
        posterior, marginals = pmc.solve(self.model), {}
        for name in names:
            try:
                marginals[name] = posterior.marginal(name)
            except NotConjugateError:
                continue
        if not route.network:
            self._pointwise(route.conditionals, {}, route.log_evidence)

        def draw(size):
            return engine_of(route).sample(route, Options(size, 1, self.rng, names)).state

        is_told = self._agrees(draw, names, route.log_evidence, marginals)
        return "closed form" if is_told else "beyond quadrature"

    def _dense_conditional(self, chosen):
        """The same where the covariances of these tiny models are treated as those of Gaussian processes."""
        with mock.patch.multiple(processes, _LEAST_COVARIANCE=2, _LEAST_PRODUCT=2):
            graph = self.planner.structure.graph
            if not any(processes.processes(graph, x.names, x.factors) for x in chosen if x.family == "Gaussian"):
                return None
            label = self._conditional(chosen, Candidate.build_for_draws)
        return label and f"{label}, dense"

    def _conditional(self, chosen, build=lambda candidate: candidate.build()):
        """The collapsed density and the blocks' draws, at one of a batch of values of the other latents."""
        graph = self.planner.structure.graph
        try:
            marginal = Marginal(graph, list(map(build, chosen)))
            discrete = [name for name in marginal.rest if graph.latents[name].discrete]
            given = {name: self.rng.integers(2, size=(6, *graph.shape(name))) for name in discrete}
            space = Unconstrained(graph, [name for name in marginal.rest if name not in discrete])
            state, _ = space.constrain(0.7 * self.rng.standard_normal((6, space.size)), given)
            marginal.precondition(state)
            densities = marginal.log_density(state)
        except NotConjugateError:
            return None
        valid = np.flatnonzero(np.isfinite(densities))
        if not len(valid):
            return None
        at, other = select(state, valid[-1:]), valid[0]

        def draw(size):
            # Alternating two values shows whether the members of a batch are kept apart.
            pair = select(state, np.resize([other, valid[-1]], 2 * size))
            parts = [conditional.draw(self.rng, 2 * size) for conditional in marginal.condition(pair)]
            return at | {name: values[1::2] for part in parts for name, values in part.items()}

        self._pointwise(marginal.condition(at), at, densities[valid[-1]])
        over = [name for candidate in chosen for name in candidate.names]
        if np.isneginf(densities).any():
            excluded = select(draw(1), [0]) | select(state, np.flatnonzero(np.isneginf(densities)))
            excluded = select(self.oracle.log_density(self._values(draw(1)))[1], [0]) | excluded
            found, _ = self.oracle.log_density(self.oracle.values(excluded), self.planner.forward)
            assert np.isneginf(found).all(), "the collapsed density is zero where the model's is not"
        return "collapsed density" if self._agrees(draw, over, densities[valid[-1]]) else "beyond quadrature"

    def _chains(self, route):
        names, results = list(self.planner.structure.graph.latents), []

        def draw(size):
            results.append(engine_of(route).sample(route, Options(size // 2, 4, self.rng, names)))
            return {name: results[-1].state[name] for name in names}

        def effective(statistics):
            chains = statistics[: len(statistics) // 4 * 4].T.reshape(statistics.shape[1], 4, -1)
            return np.nan_to_num(array_stats.ess(chains, method="mean"), nan=len(statistics))

        try:
            is_told = self._agrees(draw, names, effective=effective)
        except NotConjugateError:
            return f"{route.method} route, given up"
        except AssertionError:
            if results[-1].warnings:
                return f"{route.method} route, off and warned"
            raise
        return f"{route.method} route" if is_told else f"{route.method} route, beyond quadrature"
