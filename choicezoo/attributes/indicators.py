"""Convert each item's tags or words to 0/1 indicator columns, and report those that get none."""

import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self
from unicodedata import normalize

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer

from choicezoo.data.read_table import TableLike, read_table
from choicezoo.data.validation import validate_role_columns
from choicezoo.design.model_matrix import MAX_TERMS
from choicezoo.utils.labels import format_values
from choicezoo.utils.validation import validate_integer

# Whitespace, underscores, and a hyphen between letters. "1-2" keeps its hyphen.
_WORD_SEPARATOR_PATTERN = re.compile(r"[\s_]+|(?<=[^\W\d])[-\u2010-\u2015](?=[^\W\d])")
# Straightens curly quotes and deletes zero-width characters. It also replaces backticks and
# backslashes, since a formula cannot quote a name with a backtick or a trailing backslash.
_CHARACTER_TRANSLATION = str.maketrans("\u2018\u2019`\u201c\u201d\\", "'''\"\"/", "\u200b\ufeff")


class AttributesWarning(UserWarning):
    """Warning that some tags, words or terms were merged or omitted."""


def normalize_tag(tag: str) -> str:
    """Return the column name of `tag`, without the prefix.

    It depends on no other tag, so new items get the same names.
    """
    text = normalize("NFKC", tag).casefold().translate(_CHARACTER_TRANSLATION).strip()
    return _WORD_SEPARATOR_PATTERN.sub("_", text)


@dataclass(frozen=True, eq=False)
class IndicatorBuilder:
    """The validated options for converting one column of an item table to indicator columns.

    Attributes
    ----------
    table
        The item table.
    column
        The column that holds the tags or the text.
    prefix
        The start of each new column name.
    min_count
        The minimum number of items that must have a tag.
    max_column_count
        The maximum number of new columns, or None for no limit.
    fixed_names
        The names that `like=` requires, without the prefix, or None.
    """

    table: pd.DataFrame
    column: str
    prefix: str
    min_count: int
    max_column_count: int | None
    fixed_names: list[str] | None

    @classmethod
    def from_arguments(
        cls,
        items: TableLike,
        column: str,
        prefix: str | None,
        min_count: int,
        max_column_count: int | None,
        like: TableLike | None,
    ) -> Self:
        """Read `items`, and validate the arguments that `from_tags` and `from_text` share."""
        table = read_table(items)
        validate_role_columns(table, column=column)
        validate_integer("min_count", min_count, 1)
        if max_column_count is not None:
            validate_integer("most", max_column_count, 1)

        if prefix is None:
            prefix = re.sub(r"\W+", "_", str(column)).strip("_") + "_"
        if not isinstance(prefix, str) or not prefix or set(prefix) & set("*?[]"):
            raise ValueError(f"prefix= must be text such as 'g_', without *?[], not {prefix!r}.")
        conflicting_names = [name for name in table if str(name).startswith(prefix)]
        if conflicting_names:
            raise ValueError(
                f"The table already has {format_values(conflicting_names)}, which "
                f"columns('{prefix}*') would match along with the new columns. Pass another "
                "prefix=, or drop or rename those."
            )
        if like is None:
            return cls(table, column, prefix, min_count, max_column_count, None)

        like_columns = list(map(str, read_table(like)))
        fixed_names = [
            name.removeprefix(prefix) for name in like_columns if name.startswith(prefix)
        ]
        if not fixed_names:
            raise ValueError(
                f"like= has no column that starts with {prefix!r}, only "
                f"{format_values(like_columns, 10)}. Pass the table that the first call returned, "
                "and the same prefix=."
            )
        return cls(table, column, prefix, min_count, max_column_count, fixed_names)

    def add_indicator_columns(self, item_tags: list[list[str]], plural_noun: str) -> pd.DataFrame:
        """Return a copy of `table` with the indicator columns, and warn about omitted tags.

        `item_tags` has one list per row. `plural_noun` is "tags" or "words", for the messages.
        """
        distinct_tags = {tag for tags in item_tags for tag in tags}
        name_by_tag = {tag: normalize_tag(tag) for tag in distinct_tags}
        observed_names = sorted(set(name_by_tag.values()) - {""})
        if not observed_names and self.fixed_names is None:
            raise ValueError(
                f"Column {self.column!r} holds no {plural_noun}. Name the column that does."
            )

        names = list(dict.fromkeys([*(self.fixed_names or []), *observed_names]))
        vectorizer = CountVectorizer(
            analyzer=lambda tags: map(name_by_tag.get, tags),
            vocabulary=names,
            binary=True,
            dtype=np.int8,
        )
        indicators = vectorizer.transform(item_tags).tocsc()

        if self.fixed_names is None:
            rows_by_name = np.split(indicators.indices, indicators.indptr[1:-1])
            selected_indices, omitted_by_reason = self._select_names(names, rows_by_name)
        else:
            selected_indices = list(range(len(self.fixed_names)))
            new_names = names[len(selected_indices) :]
            omitted_by_reason = {"not in like=": [repr(name) for name in new_names]}
        message_lines = [
            f"Omitted {len(omitted_names):,}, {reason}: {_join_truncated(omitted_names)}."
            for reason, omitted_names in omitted_by_reason.items()
            if omitted_names
        ]

        if not selected_indices:
            raise ValueError(
                f"No {plural_noun} of column {self.column!r} remain. {' '.join(message_lines)}"
            )
        if len(selected_indices) >= MAX_TERMS:
            raise ValueError(
                f"Column {self.column!r} would generate {len(selected_indices):,} columns, and a "
                f"formula takes {MAX_TERMS - 1:,} besides its intercept. Pass most=, or a higher "
                "min_count=."
            )

        merged_spellings = _describe_merged_spellings(name_by_tag)
        if merged_spellings:
            message_lines.append(
                f"Merged: {_join_truncated(merged_spellings)}. Rename any that are distinct."
            )
        if message_lines:
            title = f"Not all {plural_noun} of column {self.column!r} have a separate column."
            warnings.warn("\n- ".join([title, *message_lines]), AttributesWarning, stacklevel=3)

        column_names = [self.prefix + names[index] for index in selected_indices]
        new_columns = pd.DataFrame(indicators[:, selected_indices].toarray(), columns=column_names)
        return pd.concat([self.table, new_columns], axis=1)

    def _select_names(
        self, names: list[str], rows_by_name: list[Any]
    ) -> tuple[list[int], dict[str, list[str]]]:
        """Return the sorted indices of the `names` that get a column, and the others by reason.

        `rows_by_name` has the row indices of the items with each name. The omitted names are in
        decreasing order of frequency.
        """
        selected_by_rows: dict[bytes, int] = {}  # keyed by the row indices, to detect duplicates
        omitted_by_reason = defaultdict[str, list[str]](list)
        for index in sorted(range(len(names)), key=lambda index: -len(rows_by_name[index])):
            name = names[index]
            rows = rows_by_name[index]
            rows_key = rows.tobytes()
            if len(rows) == len(self.table):
                omitted_by_reason["on every item, like the intercept"].append(repr(name))
            elif len(rows) < self.min_count:
                reason = f"on fewer than min_count={self.min_count} items"
                omitted_by_reason[reason].append(repr(name))
            elif rows_key in selected_by_rows:
                description = f"{name!r} (as {names[selected_by_rows[rows_key]]!r})"
                omitted_by_reason["on exactly the same items as another"].append(description)
            elif len(selected_by_rows) == self.max_column_count:
                omitted_by_reason[f"beyond the most={self.max_column_count} most frequent"].append(
                    repr(name)
                )
            else:
                selected_by_rows[rows_key] = index
        return sorted(selected_by_rows.values()), omitted_by_reason


def _describe_merged_spellings(name_by_tag: dict[str, str]) -> list[str]:
    """Describe each set of tags that share a name but differ by more than case and whitespace."""
    spellings_by_name = defaultdict[str, set[str]](set)
    for tag, name in name_by_tag.items():
        spellings_by_name[name].add(" ".join(normalize("NFC", tag).casefold().split()))
    return [
        " = ".join(map(repr, sorted(spellings)))
        for name, spellings in sorted(spellings_by_name.items())
        if name and len(spellings) > 1
    ]


def _join_truncated(texts: list[str], max_count: int = 10) -> str:
    """Join the first `max_count` of `texts` with commas, and count the remainder."""
    joined_text = ", ".join(texts[:max_count])
    if len(texts) > max_count:
        joined_text += f" and {len(texts) - max_count:,} more"
    return joined_text
