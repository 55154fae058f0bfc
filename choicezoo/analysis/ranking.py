"""Classify the rows of a `compare` table as ranked, tied with the best, or unreliable."""

from typing import Any

import pandas as pd

from choicezoo.results.reliability import ConvergenceGrade

_MIN_ELPD_DIFFERENCE = 4.0  # a smaller difference is no evidence, whatever its standard error
_REQUIRED_COLUMNS = {"elpd", "se", "elpd_diff", "dse", "diag_elpd"}


def validate_ranking(table: Any) -> None:
    """Raise unless `table` is a `compare` table whose first row is the best model."""
    if (
        not isinstance(table, pd.DataFrame)
        or table.empty
        or not set(table.columns) >= _REQUIRED_COLUMNS
    ):
        raise TypeError("Pass the table that cz.compare() returns.")
    differences = table["elpd_diff"]
    if is_ranked(table).any() and (differences.iloc[0] != 0 or (differences > 0).any()):
        raise ValueError(
            "The ranking must start with its best model, and elpd_diff must be relative to it. "
            "Pass the table of cz.compare() unsorted, and leave reference= out."
        )


def is_ranked(table: pd.DataFrame) -> pd.Series:
    """Return whether each model has an elpd. An unconverged fit has none."""
    return table["elpd"].notna()


def has_unreliable_elpd(table: pd.DataFrame) -> pd.Series:
    """Return whether each model is ranked on an unreliable elpd."""
    return is_ranked(table) & ~table["diag_elpd"].isin(["", ConvergenceGrade.MINOR_WARNINGS])


def compute_tie_margin(table: pd.DataFrame) -> pd.Series:
    """Return the elpd difference from the best model above which each model counts as worse."""
    return (2 * table["dse"].astype(float)).clip(lower=_MIN_ELPD_DIFFERENCE)


def is_tied_with_best(table: pd.DataFrame) -> pd.Series:
    """Return whether each model is the best, or is indistinguishable from it."""
    return -table["elpd_diff"] <= compute_tie_margin(table)
