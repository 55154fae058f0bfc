"""Validate scalar arguments that many public functions take."""

from numbers import Integral, Real
from typing import Any


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> None:
    """Raise `ValueError` unless the argument `name` is an integer in [`minimum`, `maximum`]."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or value < minimum or (maximum is not None and value > maximum):
        bounds = f"of {minimum} or more" if maximum is None else f"from {minimum} to {maximum:,}"
        raise ValueError(f"{name}= must be an integer {bounds}, not {value!r}.")


def validate_probability(name: str, value: Any) -> float:
    """Return the argument `name` as a float, or raise `ValueError` unless it is in (0, 1)."""
    if not isinstance(value, Real) or not 0 < value < 1:  # type: ignore[operator]
        raise ValueError(f"{name}= must be a probability between 0 and 1, not {value!r}.")
    return float(value)
