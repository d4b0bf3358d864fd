"""Convergence checks like PyMC's. ArviZ has these statistics too, but takes longer to import than most runs take."""

from collections.abc import Mapping

import numpy as np

from pymc_conjugate.numerics import slices
from pymc_conjugate.text import listed

FEWEST_DRAWS = 100
"""Chains with fewer draws are too short to judge."""

# Every element is screened, and the worst few of each variable are measured.
_MEASURED, _BATCHES, _SCREENED_VALUES = 16, 32, 1 << 22
_TAILS = (0.05, 0.95)
_ADVICE = "See https://arxiv.org/abs/1903.08008 for details."


def ess_and_rhat(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Effective sample size and split R-hat of each column of (chain, draw, column), both on ranks."""
    ranks = _ranks(_halves(draws))
    return _ess(ranks), _rhat(ranks)


def _halves(draws: np.ndarray) -> np.ndarray:
    """From (chain, draw, column) to (column, half of a chain, draw)."""
    half = draws.shape[1] // 2
    return np.ascontiguousarray(np.moveaxis(np.concatenate([draws[:, :half], draws[:, -half:]]), 2, 0))


def _ranks(halves: np.ndarray) -> np.ndarray:
    """How many draws of its column lie below each."""
    columns, ranks = halves.reshape(len(halves), -1), np.empty(halves.shape)
    for column, order, own in zip(columns, columns.argsort(axis=1), ranks.reshape(columns.shape), strict=True):
        own[order] = np.searchsorted(ordered := column[order], ordered)
    return ranks


def _variances(halves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """That within the chains, and the pooled one."""
    length, spread = halves.shape[2], halves.var(axis=2).mean(axis=1)
    return spread * length / (length - 1), spread + halves.mean(axis=2).var(axis=1, ddof=1)


@np.errstate(all="ignore")
def _rhat(halves: np.ndarray) -> np.ndarray:
    within, pooled = _variances(halves)
    return np.sqrt(pooled / within)


@np.errstate(all="ignore")
def _ess(halves: np.ndarray) -> np.ndarray:
    (within, pooled), length, size = _variances(halves), halves.shape[2], halves[0].size
    spectrum = np.fft.rfft(halves - halves.mean(axis=2, keepdims=True), 2 * length)
    covariances = np.fft.irfft(np.vecdot(spectrum.mT, spectrum.mT).real)[:, :length] / size
    correlations = 1 - (within[:, None] - covariances) / pooled[:, None]
    # Geyer's (1992) initial monotone sequence.
    pairs = np.minimum.accumulate(correlations[:, : length // 2 * 2].reshape(len(halves), -1, 2).sum(axis=2), axis=1)
    return size / np.maximum(2 * np.maximum(pairs, 0).sum(axis=1) - 1, 1 / np.log10(size))


def _slowness(draws: np.ndarray) -> np.ndarray:
    """Batch-means estimates of each column's autocorrelation time, in the bulk or a tail. They need no ranks."""
    chains, length, columns = draws.shape
    count = min(-(-_BATCHES // chains), length // 2)
    batches = draws[:, : length // count * count].reshape(chains * count, -1, columns)
    sample = np.sort(batches[:, :: max(batches.shape[1] // 4, 1)].reshape(-1, columns), axis=0)
    cuts = (sample[int(level * len(sample))] for level in (0.5, *_TAILS))
    half, low, high = ((batches <= cut).sum(axis=1, dtype=np.int32) for cut in cuts)
    # The share between the tails shows a chain that is too narrow or too wide.
    shares = np.array([half, low, high, high - low]) / batches.shape[1]
    mean = shares.mean(axis=1)
    return (shares.var(axis=1) / np.maximum(mean * (1 - mean), 1e-9)).max(axis=0)


def _slowest(draws: np.ndarray) -> np.ndarray:
    """The elements of an array that is (chain, draw, ...) that seem to mix worst, as (chain, draw, column)."""
    draws = draws.reshape(*draws.shape[:2], -1)
    if draws.shape[2] <= _MEASURED:
        return draws
    parts = slices(draws.shape[2], _SCREENED_VALUES / draws[..., 0].size)
    slowness = np.concatenate([_slowness(draws[..., part]) for part in parts])
    return draws[..., np.argpartition(-slowness, _MEASURED)[:_MEASURED]]


def autocorrelation_time(*arrays: np.ndarray) -> float:
    """The longest among the elements of arrays that are (chain, draw, ...). Chains that disagree make it long."""
    longest = 1.0
    for draws in map(_slowest, arrays):
        with np.errstate(all="ignore"):
            # An indicator that flipped a handful of times has no usable effective sample size.
            draws = draws[..., draws.std(axis=(0, 1)) > 0.25 * np.all(draws == np.round(draws), axis=(0, 1))]
        if draws.size:
            longest = max(longest, float(draws[..., 0].size / np.fmax(ess_and_rhat(draws)[0], 1).min()))
    return longest


def convergence_warnings(state: Mapping[str, np.ndarray], chains: int) -> list[str]:
    """PyMC's warnings about R-hat and effective sample size, in the bulk and the tails (Vehtari et al. 2021)."""
    disagreeing, sparse = [], []
    for name, values in state.items():
        draws = values.reshape(chains, len(values) // chains, -1)
        if draws.shape[1] < FEWEST_DRAWS:
            return ["The number of samples is too small to check convergence reliably."]
        # A name with a slash is none of the model's.
        if draws.size and "/" not in name:
            halves = _halves(_slowest(draws).astype(float))
            low, median, high = np.quantile(halves, [_TAILS[0], 0.5, _TAILS[1]], axis=(1, 2), keepdims=True)
            ranks = _ranks(halves)
            if any(np.any(_rhat(x) > 1.01) for x in (ranks, _ranks(np.abs(halves - median)))):
                disagreeing.append(name)
            if any(np.any(_ess(x) < 100 * chains) for x in (ranks, halves <= low, halves <= high)):
                sparse.append(name)
    found = []
    if disagreeing:
        found.append(f"The rhat statistic is larger than 1.01 for {listed(disagreeing)}. {_ADVICE}")
    if sparse:
        found.append(f"The effective sample size per chain is smaller than 100 for {listed(sparse)}. {_ADVICE}")
    return found


def nuts_warnings(stats: Mapping[str, np.ndarray], chains: int) -> list[str]:
    """PyMC's warnings about divergences and tree depth, which it does not give for nutpie."""
    found = []
    if divergences := int(np.sum(stats.get("diverging", 0))):
        found.append(f"There were {divergences} divergences after tuning. Increase `target_accept` or reparameterize.")
    for name in {"reached_max_treedepth", "maxdepth_reached"} & set(stats):
        found += [
            f"Chain {chain} reached the maximum tree depth. Increase `max_treedepth`, increase `target_accept` or"
            " reparameterize."
            for chain in np.flatnonzero(stats[name].reshape(chains, -1).mean(axis=1) > 0.05)
        ]
    return found
