"""Numerical routines that several estimators share."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from choicezoo.utils.typing import FloatArray

TINY = 1e-300  # prevents log(0) and division by 0, and changes no value of ordinary magnitude


def compute_jacobians(
    function: Callable[[FloatArray], Iterable[Any]],
    point: FloatArray,
    step_size: float,
    *,
    central: bool = True,
) -> list[FloatArray]:
    """Return the Jacobian (..., parameter) of each array that `function` returns at `point`.

    Central differences take two evaluations per parameter. With `central=False`, forward
    differences take one per parameter and one at `point`.
    """
    if not len(point):
        return [np.zeros((*np.shape(value), 0)) for value in function(point)]

    values_at_point = [] if central else list(function(point))
    differences = []
    for step in step_size * np.eye(len(point)):
        upper_values = function(point + step)
        lower_values = function(point - step) if central else values_at_point
        differences.append(
            [upper - lower for upper, lower in zip(upper_values, lower_values, strict=True)]
        )
    width = 2 * step_size if central else step_size
    return [np.moveaxis(np.array(rows), 0, -1) / width for rows in zip(*differences, strict=True)]


def compute_jacobian(
    function: Callable[[FloatArray], FloatArray], point: FloatArray, step_size: float
) -> FloatArray:
    """Return the Jacobian (..., parameter) of one array at `point`, by central differences."""
    return compute_jacobians(lambda x: [function(x)], point, step_size)[0]


def backtrack_step[T](
    evaluate: Callable[[float], tuple[float, T]], min_objective: float, max_trial_count: int
) -> tuple[float, T]:
    """Try the step lengths 1, 1/2, 1/4, ... until the objective exceeds `min_objective`.

    `evaluate(length)` returns the objective and any state. The result is that of the accepted
    length, or of the last one if none of `max_trial_count` lengths is accepted.
    """
    for halving_count in range(max_trial_count):
        objective, state = evaluate(0.5**halving_count)
        if objective > min_objective:
            break
    return objective, state
