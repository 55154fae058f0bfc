"""The library's warning classes, and warnings that are attributed to the user's code."""

import warnings
from pathlib import Path

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


def issue_warning(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the innermost stack frame outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


class ConvergenceWarning(UserWarning):
    """Warning that a posterior, an estimate or a cross-validation result is unreliable."""


class IdentificationWarning(UserWarning):
    """Warning that terms from ``columns(...)`` are omitted, because the data cannot identify them.

    Predictions for new data treat their coefficients as 0.
    """


class ItemPopularityWarning(UserWarning):
    """Warning that the items differ in popularity beyond what their attributes explain.

    The remedy is a group term such as ``(1 | item)`` in the utility.
    """


class SeparationWarning(UserWarning):
    """Warning that some choices are predicted perfectly.

    The likelihood then has no finite maximum in some coefficients, so the prior determines their
    magnitude.
    """
