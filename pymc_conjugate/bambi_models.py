"""Lets `sample` and `explain` take a `bambi.Model`. Bambi itself is never imported here."""

import sys
from typing import Any

from pymc.model.core import BaseModel
from xarray import DataTree


def is_bambi(model: Any) -> bool:
    """Whether this is a `bambi.Model`."""
    return "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model)


def pymc_model(model: Any) -> BaseModel:
    """The PyMC model behind a Bambi model, built as `fit` would if it is not yet."""
    if not model.built:
        model.build()
    return model.backend.model


def sampled_names(model: Any) -> list[str]:
    """What `fit` samples: everything but the response's parameters, which have a value for each row."""
    inner, per_row = pymc_model(model), model.family.likelihood.params
    return [rv.name for rv in inner.free_RVs] + [var.name for var in inner.deterministics if var.name not in per_row]


def as_fitted(model: Any, tree: DataTree, *, omit_offsets: bool, include_response_params: bool) -> DataTree:
    """The tree as `fit` returns it. Bambi centres its predictors, and its own code shifts the intercept back."""
    return model.backend._clean_results(tree, omit_offsets, include_response_params)
