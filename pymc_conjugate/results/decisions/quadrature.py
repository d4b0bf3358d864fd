"""Which arm is largest, and what choosing each one loses, for many independent experiments at once.

Each arm's density is taken on a scale where it is smooth. All arms of an experiment share one grid of Gauss-Legendre
panels, cut at points that each arm contributes, and the same nodes give the distribution functions by integration.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import scipy

from pymc_conjugate.numerics import slices, softplus
from pymc_conjugate.results.distributions.families import rest_of

_NODES = 8
# An arm's panels end where its log density has fallen by this much, on either side of the mode.
_DROPS = np.array([1.2, 5.0, 12.0, 24.0])
# A shape below 1 gives a density with a sharp bend next to a very long tail.
_BEND = np.concatenate([-(2.0 ** np.arange(6, -1, -1)), [0], 2.0 ** np.arange(7)])
_TAILS = np.concatenate([[0.25, 0.1, 0.03], 10.0 ** -np.arange(2, 13, 0.5)])
_CACHED_ELEMENTS = 1 << 16
_FEW_ARMS = 12
# Below this power, a tail holds too much of the mean beyond the last panel.
_HEAVY = 2.5

type Pair = tuple[np.ndarray, np.ndarray]


class _Scale(NamedTuple):
    """A family on its smooth scale `z`. Each function takes the family's parameters last."""

    log_density: Callable[..., np.ndarray]
    value: Callable[[np.ndarray], np.ndarray]
    cuts: Callable[..., np.ndarray]


def _fallen(log_density: Callable, slope: Callable, mode: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The mode and where a concave log density has fallen by `_DROPS`, by Newton's method from `start`."""
    wanted = log_density(mode) - np.tile(_DROPS, 2)
    for _ in range(5):
        start = start - (log_density(start) - wanted) / slope(start)
    return np.concatenate([mode, start], axis=-1)


def _steps(variance: np.ndarray) -> np.ndarray:
    return np.sqrt(2 * variance) * np.concatenate([-np.sqrt(_DROPS), np.sqrt(_DROPS)])


def _with_bend(cuts: np.ndarray, bend: np.ndarray, is_needed: bool) -> np.ndarray:
    return np.concatenate([cuts, bend + _BEND], axis=-1) if is_needed else cuts


def _log_beta(z: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a * z - (a + b) * softplus(z)


def _beta_cuts(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    mode, expit = np.log(a / b), scipy.special.expit
    start = mode + _steps(1 / a + 1 / b)
    cuts = _fallen(lambda z: _log_beta(z, a, b), lambda z: a * expit(-z) - b * expit(z), mode, start)
    return _with_bend(cuts, np.log(np.maximum(a, 1) / np.maximum(b, 1)), min(a.min(), b.min()) < 2)


def _log_gamma(z: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    away = z - np.log(a / b)
    return a * (away - np.expm1(np.minimum(away, 600)))


def _gamma_cuts(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    mode, steps = np.log(a / b), _steps(1 / a)
    start = mode + np.where(steps > 0, np.log1p(np.abs(steps) + steps**2 / 2), steps)
    cuts = _fallen(lambda z: _log_gamma(z, a, b), lambda z: -a * np.expm1(z - mode), mode, start)
    return _with_bend(cuts, -np.log(b), a.min() < 2)


def _inverse_gamma_cuts(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # The mean's integrand is the density of a smaller shape, which reaches further.
    return -np.concatenate([_gamma_cuts(a, b), _gamma_cuts(np.maximum(a - 1, 0.05), b)], axis=-1)


def _student_cuts(df: np.ndarray, loc: np.ndarray, scale: np.ndarray) -> np.ndarray:
    lower = scipy.special.stdtrit(df, _TAILS)
    return loc + scale * np.concatenate([lower, 0 * loc, -lower], axis=-1)


def _bounded_exp(z: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(z, 600))


_SCALES = {
    "Beta": _Scale(_log_beta, lambda z: scipy.special.expit(z), _beta_cuts),
    "Gamma": _Scale(_log_gamma, _bounded_exp, _gamma_cuts),
    "InverseGamma": _Scale(lambda z, a, b: _log_gamma(-z, a, b), _bounded_exp, _inverse_gamma_cuts),
    "Normal": _Scale(
        lambda z, loc, scale: -np.square((z - loc) / scale) / 2,
        np.positive,
        lambda loc, scale: np.concatenate([loc, loc + _steps(scale**2)], axis=-1),
    ),
    "StudentT": _Scale(
        lambda z, df, loc, scale: -(df + 1) / 2 * np.log1p(np.square((z - loc) / scale) / df),
        np.positive,
        _student_cuts,
    ),
}


@cache
def _rule() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1], and the matrix that integrates from 0 to each node."""
    legendre = np.polynomial.legendre
    nodes, weights = legendre.leggauss(_NODES)
    integrals = legendre.legval(nodes, legendre.legint(np.eye(_NODES), lbnd=-1))
    return (nodes + 1) / 2, weights / 2, np.linalg.inv(legendre.legvander(nodes, _NODES - 1)).T @ integrals / 2


def _distributions(scale: _Scale, edges: np.ndarray, params: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The nodes, and each arm's probability at and below each, as (experiment, arm, node)."""
    nodes, weights, running = _rule()
    widths = np.diff(edges)[:, None, :, None]
    z = edges[:, None, :-1, None] + widths * nodes
    logs = scale.log_density(z, *(x[..., None] for x in params))
    logs -= logs.max(axis=(-2, -1), keepdims=True)
    # The floor keeps the arithmetic away from subnormal numbers, which are slow.
    density = np.exp(np.maximum(logs, -200, out=logs), out=logs) * widths
    panels = (density.reshape(-1, _NODES) @ weights).reshape(density.shape[:-1])
    below = (density.reshape(-1, _NODES) @ running).reshape(density.shape)
    below += (np.cumsum(panels, axis=-1) - panels)[..., None]
    density *= weights
    total = panels.sum(axis=-1)[..., None]
    mass, below = (x.reshape(*x.shape[:2], -1) / total for x in (density, below))
    return scale.value(z.reshape(len(z), 1, -1)), mass, np.clip(below, 1e-30, 1, out=below)


def _on_grid(scale: _Scale, edges: np.ndarray, params: list[np.ndarray]) -> Pair:
    """Each arm's chance of being largest and its expected loss, for experiments whose panels end at `edges`."""
    count, arms = params[0].shape[:2]
    groups = list(slices(arms, max(16 * _CACHED_ELEMENTS / (edges.size * _NODES), 1)))

    def each() -> Any:
        return (_distributions(scale, edges, [x[:, group] for x in params]) for group in groups)

    # With very many arms, two passes take less memory than holding all.
    kept = list(each()) if len(groups) == 1 else None
    all_below = np.prod([below.prod(axis=1, keepdims=True) for _, _, below in kept or each()], axis=0)
    chance, mean, best = np.empty((count, arms)), np.empty((count, arms)), np.zeros((count, 1))
    for group, (value, mass, below) in zip(groups, kept or each(), strict=True):
        winning = mass * (all_below / below)
        chance[:, group], mean[:, group] = winning.sum(axis=-1), (mass @ value.mT)[..., 0]
        best += (winning @ value.mT).sum(axis=1)
    total = chance.sum(axis=1, keepdims=True)
    return chance / total, np.maximum(best / total - mean, 0)


def _heavy_losses(family: str, edges: np.ndarray, params: list[np.ndarray], lowest: bool) -> np.ndarray:
    """Expected losses under power tails, which need have no mean.

    Each is the integral over x of the probability that x lies between the arm and a better one.
    """
    nodes, weights, _ = _rule()
    power, loc, is_student = params[0], params[1] if family == "StudentT" else 0.0, family == "StudentT"
    edges, value = edges if is_student else np.minimum(edges, 600), _SCALES[family].value

    def tails(x: np.ndarray) -> Pair:
        """Each arm's probabilities below and above x."""
        if not is_student:
            return scipy.special.gammaincc(power, params[1] / x), scipy.special.gammainc(power, params[1] / x)
        outer = scipy.special.stdtr(power, -np.abs(x - loc) / params[2])
        return np.where(x < loc, outer, 1 - outer), np.where(x < loc, 1 - outer, outer)

    def beyond(x: np.ndarray, tail: np.ndarray) -> np.ndarray:
        return np.where(power > 1, tail * np.abs(x - loc) / (power - 1), np.inf)[..., 0]

    with np.errstate(all="ignore"):
        low, high = value(edges[:, None, :1]), value(edges[:, None, -1:])
        loss = beyond(high, tails(high)[1])
        loss = np.where(power.shape[1] > 1, loss, 0) if lowest else rest_of(loss)
        if is_student and power.shape[1] > 1:
            loss += beyond(low, tails(low)[0])
        for part in slices(edges.shape[1] - 1, _CACHED_ELEMENTS / power.size):
            widths = np.diff(edges)[:, part, None]
            x = value(edges[:, part, None] + widths * nodes).reshape(len(edges), 1, -1)
            steps = (widths * weights).reshape(x.shape) * (1 if is_student else x)
            worse, better = tails(x)[:: -1 if lowest else 1]
            loss += (steps * worse * -np.expm1(rest_of(np.log1p(-better).mT).mT)).sum(axis=-1)
    return loss


def _shared_edges(cuts: np.ndarray) -> np.ndarray:
    """Edges for one experiment with many arms: each cut moves to a binary grid as fine as its arm needs."""
    cuts = np.sort(cuts, axis=-1)
    gaps = np.pad(np.diff(cuts), [(0, 0), (1, 1)], "edge")
    step = 2.0 ** np.floor(np.log2(np.maximum(np.minimum(gaps[:, 1:], gaps[:, :-1]), 1e-300) / 8))
    return np.unique(np.round(cuts / step) * step)[None]


def _negated(scale: _Scale) -> _Scale:
    return scale._replace(
        log_density=lambda z, *params: scale.log_density(-z, *params), value=lambda z: -scale.value(-z)
    )


def by_quadrature(family: str, params: list[np.ndarray], *, lowest: bool) -> Pair:
    """Chances of being best and expected losses, for independent arms with parameters as (experiment, arm)."""
    scale, params = _SCALES[family], [x[..., None].astype(float) for x in params]
    if family in {"Normal", "StudentT"}:
        # The negative of a symmetric arm is of the same family.
        loc, lowest = -params[-2] if lowest else params[-2], False
        params[-2] = loc - loc.max(axis=1, keepdims=True)
    (count, arms, _), is_few = params[0].shape, params[0].shape[1] <= _FEW_ARMS
    chance, loss = np.empty((count, arms)), np.empty((count, arms))
    # Experiments with small shapes need more panels, so they go together.
    order = np.argsort(np.minimum(params[0], params[1 if family == "Beta" else 0]).min(axis=(1, 2)))
    for part in slices(count, _CACHED_ELEMENTS / (9 * _NODES * arms**2) if is_few else 1):
        own = [x[order[part]] for x in params]
        cuts = scale.cuts(*own)
        edges = np.sort(cuts.reshape(len(cuts), -1)) if is_few else _shared_edges(cuts[0])
        found = _on_grid(_negated(scale), -edges[:, ::-1], own) if lowest else _on_grid(scale, edges, own)
        chance[order[part]], loss[order[part]] = found
        if family in {"InverseGamma", "StudentT"} and (is_heavy := own[0].min(axis=(1, 2)) < _HEAVY).any():
            loss[order[part][is_heavy]] = _heavy_losses(family, edges[is_heavy], [x[is_heavy] for x in own], lowest)
    return chance, loss
