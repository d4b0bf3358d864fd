"""Looks for what one approximation would miss where rows are Student-t: other modes, and heavy tails."""

import numpy as np

from pymc_conjugate.engines.laplace.newton import SiteFit
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.numerics import State, slices
from pymc_conjugate.planning.glm.sites import HeavySites, SiteBlock, SiteConditional

# A predictor that could owe this share of its precision to one row inherits that row's tails.
_MOST_LEVERAGE = 0.35
_LEVERAGE_DRAWS = 128
_MOST_PROBES, _PROBE_ELEMENTS = 1000, 1 << 20
# In log density: how far below the mode a place still matters, and a dip on the way there that chains seldom cross.
_NEGLIGIBLE, _VALLEY = 7.0, 1.5
# The other rows pull a mode short of its outlier, so the way to any probe that is within this depth is scanned.
_PROMISING, _LINE_POINTS = 30.0, 21
_RIVALS = "the posterior may have separate modes, in which different rows are the outliers"


def has_heavy_tails(block: SiteBlock, fit: SiteFit, state: State, rng: np.random.Generator) -> bool:
    """Whether some of the block's mass lies where independent proposals would not go.

    Raises `NotConjugateError` if no chain would go there either. The sites must have been fitted at the state.
    """
    if not (heavy := [sites for sites in block.sites if isinstance(sites, HeavySites)]):
        return False
    with np.errstate(all="ignore"):
        conditional = block.condition(state)
        shoulders = [_has_shoulders(conditional, sites, _MOST_PROBES // len(heavy) + 1, rng) for sites in heavy]
        draws = conditional.coloured(rng.standard_normal((block.basis.size - 1, _LEVERAGE_DRAWS)))
        features = conditional.features
        leverages = [sites.predictors(features, draws).var(axis=0) * sites.peak_curvature(features) for sites in heavy]
    _require_same_fit_from_prior(block, fit, state, heavy)
    return any(shoulders) or not np.all(np.concatenate(leverages) < _MOST_LEVERAGE)


def _has_shoulders(conditional: SiteConditional, sites: HeavySites, probes: int, rng: np.random.Generator) -> bool:
    """Whether the density is still high where the block has moved, as little as it can, to fit some outlier."""

    def height(white: np.ndarray) -> np.ndarray:
        return conditional.remainder(conditional.coloured(white)) - np.square(white).sum(axis=0) / 2

    origin, features, found = np.zeros((conditional.block.basis.size - 1, 1)), conditional.features, False
    eta, peak = sites.predictors(features, conditional.coloured(origin))[0], height(origin)
    outliers = rng.permutation(sites.outliers(eta, features))[:probes]
    for part in slices(len(outliers), _PROBE_ELEMENTS / (len(origin) + 1)):
        directions = conditional.whitened_gradient(sites.forms(features, outliers[part]))
        white = -eta[outliers[part]] * directions / np.square(directions).sum(axis=0)
        if (is_promising := height(white) > peak - _PROMISING).any():
            heights = np.array([height(share * white[:, is_promising]) for share in np.linspace(0, 1, _LINE_POINTS)])
            rises = heights - np.minimum.accumulate(heights)
            if np.any((heights > peak - _NEGLIGIBLE) & (rises > _VALLEY)):
                raise NotConjugateError(_RIVALS)
            found |= bool(np.any(heights[-1] > peak - _NEGLIGIBLE))
    return found


def _require_same_fit_from_prior(block: SiteBlock, fit: SiteFit, state: State, heavy: list[HeavySites]) -> None:
    """The first fit began at least squares, and so finds no mode in which the prior overrules a group's rows."""
    before = [sites.centre for sites in heavy]
    for sites in heavy:
        sites.weaken()
    block.refresh()
    fit.run(state)
    if not all(np.all(np.abs(x.centre - old) < 2 * x.unit) for x, old in zip(heavy, before, strict=True)):
        raise NotConjugateError(_RIVALS)
