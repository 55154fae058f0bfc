"""Match labels by their text, and format them for error messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

import numpy as np

from choicezoo.utils.typing import IntArray


def normalize_label(label: Any) -> str:
    """Convert a label to a canonical string, so that 1, 1.0 and "1" compare equal."""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return normalize("NFC", str(label).strip())


def get_label_indices(labels: Iterable[Any], reference_labels: Iterable[Any]) -> IntArray:
    """Return the index of each of `labels` in `reference_labels`, or -1 if it is absent."""
    index_by_label = {normalize_label(label): index for index, label in enumerate(reference_labels)}
    return np.array([index_by_label.get(normalize_label(label), -1) for label in labels], np.int64)


def format_values(values: Iterable[Any], max_count: int = 5) -> str:
    """Format the first `max_count` values for a message, as in "'a', 'b' and 3 more"."""
    values = list(values)
    formatted_values = [
        repr(str(value)) if isinstance(value, str) else normalize_label(value)
        for value in values[:max_count]
    ]
    suffix = f" and {len(values) - max_count} more" if len(values) > max_count else ""
    return ", ".join(formatted_values) + suffix


def make_unknown_name_error(
    kind: str, name: Any, valid_names: Iterable[Any], context: str
) -> ValueError:
    """Return the error for a `name` that is not in `valid_names`, with the closest match.

    `kind` is a noun such as "column", and `context` is where the name occurred, such as "alt=".
    """
    valid_names = list(valid_names)
    name_by_casefold = {str(valid_name).casefold(): valid_name for valid_name in valid_names}
    matches = get_close_matches(str(name).casefold(), name_by_casefold, n=1)
    hint = f"Did you mean {format_values([name_by_casefold[matches[0]]])}? " if matches else ""
    return ValueError(
        f"Unknown {kind} {name!r} in {context}. {hint}Use one of {format_values(valid_names, 20)}."
    )
