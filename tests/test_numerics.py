"""The faster stand-ins for NumPy's and SciPy's functions agree with them."""

import numpy as np
import pytest
from scipy import special

from pymc_conjugate.numerics import eigh, gammaln, sigmoid, softplus

EXTREMES = np.array([-np.inf, -800, -40, -1e-9, 0, 3, 39.9, 40.1, 800, np.inf, np.nan])


@pytest.mark.parametrize("x", [EXTREMES, 0.3, np.arange(-3, 4), np.broadcast_to(2.0, (2, 3))])
def test_softplus_and_sigmoid_are_scipys(x):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(softplus(x), special.softplus(x), rtol=1e-14)
        np.testing.assert_allclose(sigmoid(x), special.expit(x), rtol=1e-14)


@pytest.mark.parametrize("size", [6, 1000, 5000])
@pytest.mark.parametrize(("low", "high"), [(1e-300, 1e29), (0.01, 30), (1, 1e300)])
def test_gammaln_is_scipys(low, high, size):
    x = np.geomspace(low, high, size).reshape(2, -1)
    np.testing.assert_allclose(gammaln(x), special.gammaln(x), rtol=1e-14, atol=2e-14)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_eigh_is_numpys(order):
    rng = np.random.default_rng(0)
    entries = rng.choice([0, 1, -1, 1e-12, 1e9, 0.37], (500, order, order))
    matrices = entries + entries.mT
    (values, axes), scale = eigh(matrices), np.abs(matrices).max(axis=(1, 2))[:, None] + 1e-300
    np.testing.assert_allclose(values / scale, np.linalg.eigvalsh(matrices) / scale, atol=1e-14)
    np.testing.assert_allclose((axes * values[:, None] @ axes.mT - matrices) / scale[..., None], 0, atol=1e-14)
    np.testing.assert_allclose(axes @ axes.mT - np.eye(order), 0, atol=1e-14)
