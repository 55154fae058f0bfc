"""Check which segments or tastes recur across the modes of a posterior."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.parameters.taste_contrasts import MIN_RECURRING_CORRELATION, correlate_contrasts
from choicezoo.utils.diagnostic import Diagnostic
from choicezoo.utils.typing import FloatArray

RECURRENCE_CHECK_NAME = "recurrence"


def correlate_matches(design: DesignMatrix, coef: FloatArray, other: FloatArray) -> FloatArray:
    """Return the correlation of each component's contrast with that of its match in `other`.

    Replacing one component moves the mean of `coef` (component, term), and so all of its contrasts.
    So the correlation is the larger of two: about each set's own mean, and about that of both.
    """
    pooled = np.vstack([coef, other])
    correlation = np.maximum(
        correlate_contrasts(design, coef, other),
        correlate_contrasts(design, pooled, pooled)[: len(coef), len(coef) :],
    )
    return np.asarray(correlation[linear_sum_assignment(correlation, maximize=True)])


def check_recurrence(
    design: DesignMatrix, coef_by_mode: dict[int, FloatArray], component_dim: str
) -> Diagnostic:
    """Report which components of the first mode have a match in each of the other modes."""
    (first_mode, first_coef), *other_modes = coef_by_mode.items()
    if not other_modes:
        finding = f"Only mode {first_mode} has weight, so no {component_dim} depends on the mode."
        return Diagnostic(RECURRENCE_CHECK_NAME, True, finding)

    mode_numbers = np.array([number for number, _ in other_modes])
    correlation = np.array([correlate_matches(design, first_coef, x) for _, x in other_modes])
    is_matched = correlation >= MIN_RECURRING_CORRELATION  # (mode, component)
    is_recurring = is_matched.all(axis=0)

    sentences = []
    if is_recurring.any():
        subject = _format_numbers(component_dim, list(np.flatnonzero(is_recurring) + 1))
        verb = "recur" if is_recurring.sum() > 1 else "recurs"
        sentences.append(
            f"{subject} of mode {first_mode} {verb} in {_format_numbers('mode', [*mode_numbers])}, "
            f"with a correlation of at least {correlation[:, is_recurring].min():.2f}."
        )
    for index in np.flatnonzero(~is_recurring):
        modes = _format_numbers("mode", [*mode_numbers[~is_matched[:, index]]])
        sentences.append(
            f"{component_dim} {index + 1} of mode {first_mode} does not recur in {modes}: the "
            f"correlation falls to {correlation[:, index].min():.2f}."
        )
    return Diagnostic(
        RECURRENCE_CHECK_NAME,
        bool(is_recurring.all()),
        " ".join(map(str.capitalize, sentences)),
        f"Interpret only the {component_dim}s that recur, or each mode with select_mode(). "
        "Predictions average over the modes, and remain valid.",
    )


def _format_numbers(noun: str, numbers: Sequence[int]) -> str:
    """Return "taste 1", or "tastes 1, 2 and 3"."""
    *leading, last = map(str, numbers)
    return f"{noun}s {', '.join(leading)} and {last}" if leading else f"{noun} {last}"
