"""Measures one method's draws: how well they mix, and how far they lie from a reference."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

# nutpie, PyMC's NUTS and Metropolis-Hastings steps each have their own name for it.
_ACCEPTANCE_STATS = ("accepted", "acceptance_rate", "mean_tree_accept")


def mixing(tree: xr.DataTree, names: Sequence[str]) -> dict[str, float]:
    """The worst bulk ESS and R-hat of any element of the named variables, and the sampler's own statistics."""
    from arviz_stats.base import array_stats

    parts = [tree["posterior"][name].to_numpy() for name in names]
    chains, draws = parts[0].shape[:2]
    elements = np.concatenate([part.reshape(chains, draws, -1) for part in parts], axis=-1).transpose(2, 0, 1)
    # An element that never moved, such as a certain label, has neither.
    elements = elements[np.ptp(elements, axis=(1, 2)) > 0].astype(float)
    stats = tree["sample_stats"]
    acceptance = (float(stats[name].mean()) for name in _ACCEPTANCE_STATS if name in stats)
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "ess": -_largest([-array_stats.ess(elements, method="bulk")]) if len(elements) else np.nan,
            "r_hat": _largest([array_stats.rhat(elements)]) if len(elements) and chains > 1 else np.nan,
            "acceptance": next(acceptance, np.nan),
            "divergences": int(stats["diverging"].sum()) if "diverging" in stats else 0,
        }


def errors(tree: xr.DataTree, reference: Mapping[str, Any]) -> dict[str, float]:
    """The worst error of any element against its reference marginal: in mean, in sd and in distribution."""
    in_mean, in_sd, in_distribution = [], [], []
    for name, marginal in reference.items():
        draws = pooled(tree, name)
        sd = marginal.std()
        sd = np.where((sd > 0) & np.isfinite(sd), sd, np.nan)
        in_mean.append(np.abs(draws.mean(axis=0) - marginal.mean()) / sd)
        in_sd.append(np.abs(draws.std(axis=0) / sd - 1))
        in_distribution.append(_kolmogorov_distance(draws, marginal))
    return {"mean_error": _largest(in_mean), "sd_error": _largest(in_sd), "ks_distance": _largest(in_distribution)}


def pooled(tree: xr.DataTree, name: str) -> np.ndarray:
    """A variable's draws from all chains, one to a row."""
    return np.concatenate(tree["posterior"][name].to_numpy())


def _kolmogorov_distance(draws: np.ndarray, marginal: Any) -> np.ndarray:
    """The largest gap between each element's empirical distribution function and the marginal's."""
    ordered = np.sort(draws, axis=0)
    steps = np.linspace(0, 1, len(draws) + 1).reshape(-1, *(1,) * (draws.ndim - 1))
    at = marginal.cdf(ordered)
    just_below = at if draws.dtype.kind == "f" else marginal.cdf(ordered - 1)
    return np.maximum(steps[1:] - at, just_below - steps[:-1]).max(axis=0)


def _largest(parts: Iterable[np.ndarray]) -> float:
    """The largest value that is not NaN; NaN if there is none."""
    return float(np.fmax.reduce(np.concatenate([np.ravel(part) for part in parts]), initial=np.nan))
