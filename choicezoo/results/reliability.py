"""Grade a fit's failed diagnostics, to distinguish marginal failures from severe ones."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from choicezoo.diagnostics.convergence import get_failed_checks
from choicezoo.results.fit import Fit

MAX_USABLE_R_HAT = 1.1  # Gelman and Rubin's threshold
MAX_USABLE_DIVERGENT_FRACTION = 0.1
MAX_MINOR_R_HAT = 1.05
MAX_MINOR_DIVERGENT_FRACTION = 0.01
MIN_MINOR_ESS = 100


class ConvergenceGrade(StrEnum):
    """The convergence grades of a fit, from best to worst.

    A fit that is `NOT_CONVERGED` is never scored, ranked or recommended.
    """

    CONVERGED = "converged"
    MINOR_WARNINGS = "minor warnings"
    FAILED_CHECKS = "failed checks"
    NOT_CONVERGED = "not converged"


class FitReliability(NamedTuple):
    """The convergence grade of a fit, and the evidence for it.

    Attributes
    ----------
    grade : ConvergenceGrade
        The worst grade among the failed checks.
    r_hat : float
        The maximum R-hat over the parameters, or NaN.
    details : str
        A comma-separated description of the failed checks.
    """

    grade: ConvergenceGrade
    r_hat: float
    details: str

    @property
    def is_usable(self) -> bool:
        """Whether the fit may be scored and ranked."""
        return self.grade != ConvergenceGrade.NOT_CONVERGED

    @property
    def is_trusted(self) -> bool:
        """Whether the fit has at most minor warnings."""
        return self.grade in (ConvergenceGrade.CONVERGED, ConvergenceGrade.MINOR_WARNINGS)

    def __str__(self) -> str:
        return f"{self.grade}: {self.details}" if self.details else str(self.grade)


def assess_reliability(fit: Fit) -> FitReliability:
    """Grade `fit` by the worst of the checks that `fit.converged` counts."""
    checks = fit.diagnose()
    r_hat = float(fit.summary()["r_hat"].max()) if "r_hat" in checks.index else np.nan
    if fit.converged:
        return FitReliability(ConvergenceGrade.CONVERGED, r_hat, "")

    findings = [_grade_check(fit, name, r_hat) for name in get_failed_checks(checks).index]
    grades = (grade for grade, _ in findings)
    grade = max(grades, key=list(ConvergenceGrade).index, default=ConvergenceGrade.FAILED_CHECKS)
    return FitReliability(grade, r_hat, ", ".join(description for _, description in findings))


def _grade_check(fit: Fit, name: str, r_hat: float) -> tuple[ConvergenceGrade, str]:
    """Return the grade and a short description of the failed check `name`."""
    match name:
        case "r_hat" if np.isnan(r_hat):
            return ConvergenceGrade.FAILED_CHECKS, "no R-hat"
        case "r_hat":
            grade = _grade_value(r_hat, MAX_MINOR_R_HAT, MAX_USABLE_R_HAT)
            decimal_count = 2 if r_hat > MAX_USABLE_R_HAT else 3
            return grade, f"R-hat {r_hat:.{decimal_count}f}"
        case "divergences":
            diverging = fit.idata["sample_stats"].to_dataset()["diverging"].to_numpy()
            grade = _grade_value(
                diverging.mean(), MAX_MINOR_DIVERGENT_FRACTION, MAX_USABLE_DIVERGENT_FRACTION
            )
            return grade, f"{diverging.sum():,} of {diverging.size:,} draws divergent"
        case "ess":
            ess = fit.summary()[["ess_bulk", "ess_tail"]].fillna(0).to_numpy().min()
            grade = (
                ConvergenceGrade.MINOR_WARNINGS
                if ess >= MIN_MINOR_ESS
                else ConvergenceGrade.FAILED_CHECKS
            )
            return grade, f"ESS {ess:.0f}"
        case "tree_depth":  # reduces efficiency, and does not bias the draws
            return ConvergenceGrade.MINOR_WARNINGS, "maximum tree depth reached"
        case "redundant_components":  # concerns the model, and does not bias the draws
            return ConvergenceGrade.MINOR_WARNINGS, f"a redundant {fit._problem.component_dim}"
        case _:
            return ConvergenceGrade.FAILED_CHECKS, f"the {name} check"


def _grade_value(value: float, max_minor: float, max_usable: float) -> ConvergenceGrade:
    if value > max_usable:
        return ConvergenceGrade.NOT_CONVERGED
    return ConvergenceGrade.FAILED_CHECKS if value > max_minor else ConvergenceGrade.MINOR_WARNINGS
