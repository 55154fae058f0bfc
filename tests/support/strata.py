"""Stratified samples of logit choices, with coefficients that differ between strata."""

import numpy as np
import pandas as pd


def simulate_strata(sizes, shares, coefs, task_count=6, seed=0, coef_sd=0.0):
    """Return a long table of `sizes` persons from strata with the population shares `shares`."""
    rng = np.random.default_rng(seed)
    stratum = np.repeat(np.arange(len(sizes)), sizes)
    person, task, alt = np.indices((len(stratum), task_count, 3))
    x = rng.standard_normal((*person.shape, 2))
    coef = np.array(coefs)[stratum] + coef_sd * rng.standard_normal((len(stratum), 2))
    utility = (x * coef[person]).sum(axis=3) + rng.gumbel(size=person.shape)

    columns = {"person": person, "task": task, "brand": alt, "a": x[..., 0], "b": x[..., 1]}
    columns["chosen"] = utility == utility.max(axis=2, keepdims=True)
    columns["weight"] = (np.array(shares) / sizes)[stratum][person]
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})
