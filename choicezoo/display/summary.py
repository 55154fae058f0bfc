"""Render a short summary of an object as plain text or HTML."""

from collections.abc import Sequence
from dataclasses import dataclass

from choicezoo.display.html import FormattedTable, get_template_environment

MAX_SUMMARY_ROWS = 12  # longer tables are truncated in a summary


@dataclass(frozen=True)
class DisplaySummary:
    """A summary for `__repr__` and `_repr_html_`. Its fields are rendered in this order."""

    title: str
    properties: Sequence[tuple[str, str]] = ()  # (name, value), one to a line
    table: FormattedTable | None = None
    notes: Sequence[str] = ()  # paragraphs below the table

    def to_html(self) -> str:
        """Render as an HTML fragment."""
        return get_template_environment().get_template("card.html").render(card=self)

    def to_text(self) -> str:
        """Render as plain text, with numeric columns right-aligned."""
        lines = [self.title, *(f"{name}: {value}" for name, value in self.properties)]
        if self.table is not None and self.table.rows:
            rows = [self.table.header, *self.table.rows]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            justifiers = [
                str.rjust if is_numeric else str.ljust
                for is_numeric in self.table.is_numeric_column
            ]
            for row in rows:
                cells = (
                    justify(cell, width)
                    for justify, cell, width in zip(justifiers, row, widths, strict=True)
                )
                lines.append("  ".join(cells).rstrip())
        return "\n".join([*lines, *self.notes])


def make_truncation_notes(
    row_count: int, row_noun: str, full_table_name: str, max_rows: int = MAX_SUMMARY_ROWS
) -> list[str]:
    """Return a note that points to the full table if `row_count` exceeds `max_rows`, or no note."""
    if row_count > max_rows:
        return [f"These are {max_rows} of {row_count:,} {row_noun}. See {full_table_name}."]
    return []
