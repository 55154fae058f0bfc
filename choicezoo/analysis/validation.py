"""Argument validation that the analyses share."""

from typing import Any

from choicezoo.results.result import Result


def validate_result(result: Any, function_name: str) -> None:
    """Raise TypeError, naming `function_name`, unless `result` is a Fit or an Estimate."""
    if not isinstance(result, Result):
        raise TypeError(
            f"{function_name} takes a Fit or an Estimate, not a {type(result).__name__}. Pass what "
            "a model's fit() or estimate() returns."
        )
