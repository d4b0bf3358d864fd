"""Stand-ins for the curvature of rows that are not concave, and the units in which it is measured."""

import numpy as np

from pymc_conjugate.engines.laplace.formula_rows import FormulaResponse
from pymc_conjugate.numerics import TINY, eigh


def natural_units(slopes: np.ndarray, curvatures: np.ndarray, repeats: np.ndarray, before: np.ndarray) -> np.ndarray:
    """For each kind of predictor, the change that alters the log likelihood of an informative row by about one."""
    information = np.square(slopes / repeats[:, None]) + curvatures / repeats[:, None]
    found = np.sqrt((repeats @ information) / (repeats @ np.square(information)))
    return np.where(np.isfinite(found) & (found > 0), found, before)


def gauss_newton(response: FormulaResponse, beside: np.ndarray, dispersion: np.ndarray, half: np.ndarray) -> np.ndarray:
    """The curvature of rows in their link, carried to the predictors as if the link were linear in them.

    What that leaves out averages to zero, and made definite it would stiffen the directions that the data leave free.
    """
    shape = (*beside.shape[:-1], len(half))
    link, slope = (
        np.broadcast_to(x, shape)[:, :, 0]
        for x in response.function.link_and_slope(*response.arguments(beside, dispersion))
    )
    rise, fall = link[0] - link[1], slope[1] - slope[0]
    curvature = response.repeats * (rise * fall).sum(axis=0) / (np.square(rise).sum(axis=0) + TINY)
    gradient = rise.T / (2 * half)
    return np.nan_to_num(curvature[:, None, None] * gradient[:, :, None] * gradient[:, None], posinf=0, neginf=0)


def made_definite(curvature: np.ndarray) -> np.ndarray:
    """Matrices with no negative eigenvalue, whose diagonals add up over the rows to those of the curvature."""
    diagonal = np.diagonal(curvature, axis1=1, axis2=2)
    roots = np.sqrt(np.maximum(diagonal, 0))
    outer, identity = roots[:, :, None] * roots[:, None], np.eye(diagonal.shape[1])
    correlations = np.where(outer > 0, curvature / (outer + TINY**0.25), 0) * (1 - identity)
    correlations /= np.maximum(-eigh(correlations)[0][:, :1, None], 1)
    shares = np.sqrt(np.clip(diagonal.sum(axis=0) / (np.square(roots).sum(axis=0) + TINY), 0.1, 1))
    return (identity + correlations) * outer * np.outer(shares, shares)
