"""The table of means, standard deviations and intervals that `summary` returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.results.tree import Labels


def summarise(marginals: Mapping[str, Any], graph: ModelGraph, ci_prob: float = 0.89) -> pd.DataFrame:
    """A table like `az.summary(kind="stats")` from elementwise marginals with the interface of SciPy's."""
    labels, tables, percent = Labels(graph), [], f"{100 * ci_prob:g}"
    for name, marginal in marginals.items():
        columns = {"mean": marginal.mean(), "sd": marginal.std()}
        columns |= {
            f"eti{percent}_lb": marginal.ppf((1 - ci_prob) / 2),
            f"eti{percent}_ub": marginal.ppf((1 + ci_prob) / 2),
        }
        index = list(labels.elements(name, np.shape(columns["mean"])))
        tables.append(pd.DataFrame({key: np.ravel(values) for key, values in columns.items()}, index=index))
    return pd.concat(tables)
