"""Detect that one array was computed from another, and express the relation as a formula term.

The caller decides whether a relation over few distinct values is a coincidence.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

_RELATIVE_TOLERANCE = 1e-5  # of a column's scale; float32 rounding is well within it
_MAX_DECIMALS = 6  # to which a column is recognized as rounded
_MAX_EXP_ARGUMENT = 50
_MIN_EIGENVALUE = 1e-9  # of a correlation matrix with full rank
_MIN_NONZERO_PAIRS = 10
_MIN_STEPS_PER_REVERSAL = 6  # of a smooth function
_MAX_BIN_COUNT = 20
_MIN_SEPARATED_LEVELS = 12
_MIN_SEPARATION_RATIO = 3  # of the gaps between bins to the gaps within them


@dataclass(frozen=True, eq=False)
class Relation:
    """How a derived column depends on its source column.

    Attributes
    ----------
    expression
        The derived column as a formula term.
    boundaries
        For a step function, the observed source values on each side of each threshold, with shape
        (threshold, 2).
    exempt_alternatives
        The alternatives for which a dummy makes the derived column 0.
    """

    expression: str
    boundaries: FloatArray | None = None
    exempt_alternatives: pd.Index | None = None


def compute_tolerance(values: FloatArray) -> float:
    """Compute the root mean square error that storing or rounding `values` can explain."""
    levels = np.unique(values)
    scale = float(np.median(abs(levels - np.median(levels))))  # median absolute deviation
    for decimals in range(_MAX_DECIMALS + 1):
        if np.allclose(levels, levels.round(decimals), rtol=1e-12, atol=0):
            rounding_unit = 10.0**-decimals
            if decimals and rounding_unit < 0.05 * scale:
                return max(0.4 * rounding_unit, _RELATIVE_TOLERANCE * scale)
            break
    return _RELATIVE_TOLERANCE * scale


def transform_column(name: str, values: FloatArray) -> dict[str, FloatArray]:
    """Return the common transformations that are finite on `values`, by formula expression."""
    with np.errstate(all="ignore"):
        transforms = {
            name: values,
            f"{name} ** 2": values**2,
            f"np.log({name})": np.log(values),
            f"np.log1p({name})": np.log1p(values),
            f"np.sqrt({name})": np.sqrt(values),
            f"{name} ** 3": values**3,
            f"{name} ** -1": 1 / values,
            f"np.exp({name})": np.exp(np.where(abs(values) < _MAX_EXP_ARGUMENT, values, np.inf)),
        }
    return {
        expression: column for expression, column in transforms.items() if np.isfinite(column).all()
    }


def fit_exact_regression(
    target: FloatArray, regressors: dict[str, FloatArray], tolerance: float
) -> tuple[pd.Series, int] | None:
    """Regress `target` on `regressors`, and return the nonzero coefficients and residual df.

    The intercept has the label "". Return None unless the regressors are linearly independent and
    the root mean square error is within `tolerance`.
    """
    matrix = np.column_stack([*regressors.values(), np.ones(len(target))])
    scale = np.maximum(abs(matrix).max(axis=0), TINY)
    coef, _, rank, _ = np.linalg.lstsq(matrix / scale, target, rcond=1e-12)
    if rank < matrix.shape[1]:
        return None
    residuals = matrix / scale @ coef - target
    if np.sqrt(np.mean(residuals**2)) > tolerance:
        return None

    degrees_of_freedom = len(np.unique(matrix, axis=0)) - int(rank)
    is_nonzero = abs(coef) > 10 * tolerance
    return pd.Series(coef / scale, [*regressors, ""])[is_nonzero], degrees_of_freedom


def format_sum(coef: pd.Series) -> str:
    """Format the coefficients from `fit_exact_regression` as a formula expression."""
    summands = []
    for expression, value in coef.items():
        magnitude = f"{abs(value):.6g}"
        if expression and magnitude != "1":
            product = f"{magnitude} * {expression}"
        else:
            product = str(expression) or magnitude
        summands.append(f"{'-' if value < 0 else '+'} {product}")
    return " ".join(summands).removeprefix("+ ")


def may_be_function(sorted_source: FloatArray, target: FloatArray) -> bool:
    """Screen quickly for a function: the nonzero values of `target` rarely reverse direction."""
    steps = np.diff(target[target != 0])
    directions = np.sign(steps[steps != 0])
    level_count = len(np.flatnonzero(np.diff(sorted_source))) + 1
    reversal_count = len(np.flatnonzero(np.diff(directions)))
    return reversal_count <= max(
        level_count // _MIN_STEPS_PER_REVERSAL, min(level_count, _MAX_BIN_COUNT)
    )


def iter_transform_fits(
    name: str, source: FloatArray, target: FloatArray, tolerance: float
) -> Iterator[tuple[pd.Series, int]]:
    """Yield exact fits of `target` to each transformation of `source`, then to a quadratic."""
    steps = np.diff(target[np.argsort(source)])
    directions = np.sign(steps[abs(steps) > 1e-9 * abs(target).max(initial=0)])
    if not len(directions) or np.count_nonzero(np.diff(directions)) > 1:
        return  # no candidate is constant, or reverses direction twice

    transforms = transform_column(name, source)
    candidates = [{expression: column} for expression, column in transforms.items()]
    candidates.append({f"{name} ** 2": source**2, name: source})
    for regressors in candidates:
        fit = fit_exact_regression(target, regressors, tolerance)
        if fit is not None and any(fit[0].index):
            yield fit


def screen_fits(regressors: FloatArray, targets: FloatArray, tolerances: FloatArray) -> BoolArray:
    """Return whether each set of regressors explains each target, with shape (candidate, target).

    `regressors` has shape (candidate, row, regressor), and `targets` has shape (row, target).
    """
    basis = np.linalg.qr(regressors - regressors.mean(axis=1, keepdims=True))[0]
    centered_targets = targets - targets.mean(axis=0)
    total_squares = (centered_targets**2).sum(axis=0)
    residual_squares = total_squares - ((basis.mT @ centered_targets) ** 2).sum(axis=1)
    max_residual_squares = 4 * len(targets) * tolerances**2 + 1e-12 * total_squares
    return np.asarray((residual_squares < max_residual_squares) & (total_squares > 0))


def has_full_rank(columns: list[FloatArray]) -> bool:
    """Return whether `columns` and an intercept are linearly independent."""
    if not all(np.ptp(column) for column in columns):
        return False
    return bool(np.linalg.eigvalsh(np.corrcoef(columns))[0] > _MIN_EIGENVALUE)


def is_determined(values: IntArray | FloatArray, keys: IntArray | FloatArray) -> bool:
    """Return whether `values` is a function of `keys`."""
    return tabulate_function(keys.astype(float), values.astype(float)) is not None


def compute_absolute_correlation(first: FloatArray, second: FloatArray) -> float:
    return float(abs(np.corrcoef(first, second)[0, 1]))


def has_ratios(numerators: FloatArray, denominators: FloatArray, ratios: FloatArray) -> bool:
    """Return whether all pairs have these `ratios`, and enough of them are not 0 / 0."""
    is_equal = abs(numerators - ratios * denominators) <= _RELATIVE_TOLERANCE * abs(numerators)
    return bool(is_equal.all() and np.count_nonzero(numerators) >= _MIN_NONZERO_PAIRS)


def tabulate_function(
    source: FloatArray, target: FloatArray
) -> tuple[FloatArray, FloatArray] | None:
    """Return the sorted levels of `source` and `target` at each, or None if it is no function."""
    levels, first_rows, codes = np.unique(source, return_index=True, return_inverse=True)
    if not np.allclose(target, target[first_rows][codes], rtol=1e-9, atol=0):
        return None
    return levels, target[first_rows]


def format_threshold(name: str, low: float, high: float) -> str:
    """Format a comparison of `name` with the shortest number strictly between `low` and `high`."""
    midpoint = (low + high) / 2
    candidates = (float(f"{midpoint:.{digits}g}") for digits in range(1, 16))
    threshold = next((value for value in candidates if low < value < high), low)
    return f"{name} > {threshold:.15g}"


def find_step_function(
    name: str, levels: FloatArray, values: FloatArray, *, is_categorical: bool
) -> Relation | None:
    """Return the step function that maps the sorted `levels` to `values`, if these are bins."""
    bin_count = len(np.unique(values))
    step_indices = np.flatnonzero(np.diff(values))
    if len(step_indices) > bin_count or bin_count >= len(levels):
        return None
    if not is_categorical and bin_count > max(2, min(len(levels) // 2, _MAX_BIN_COUNT)):
        return None

    boundaries = np.column_stack([levels[step_indices], levels[step_indices + 1]])
    thresholds = [format_threshold(name, low, high) for low, high in boundaries]
    if len(step_indices) == bin_count == 2:
        expression = f"I(({thresholds[0]}) != ({thresholds[1]}))"
    else:
        expression = " + ".join(f"I({threshold})" for threshold in thresholds)
    return Relation(expression, boundaries=boundaries)


def has_separated_bins(levels: FloatArray, values: FloatArray) -> bool:
    """Return whether wide gaps separate the bins, as with economy and business fares."""
    gaps = np.diff(levels)
    is_boundary = np.diff(values) != 0
    return (
        len(levels) >= _MIN_SEPARATED_LEVELS
        and gaps[is_boundary].min() > _MIN_SEPARATION_RATIO * gaps[~is_boundary].max()
    )


def is_smooth(values: FloatArray) -> bool:
    """Return whether `values` reverse direction much less often than independent values would."""
    steps = np.diff(values)
    directions = np.sign(steps[steps != 0])
    reversal_count = len(np.flatnonzero(np.diff(directions)))
    return len(directions) > 1 and reversal_count <= len(directions) // _MIN_STEPS_PER_REVERSAL
