"""The shared style of all figures. It is set on each artist, so `rcParams` stay unchanged."""

from collections import Counter
from collections.abc import Iterable
from io import BytesIO
from textwrap import wrap
from typing import Any
from unicodedata import east_asian_width

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

# The hues are from Okabe and Ito's colorblind-safe palette. No figure relies on color alone.
BLUE = "#0072B2"
ORANGE = "#D55E00"
FOREGROUND_COLOR = "#222222"
GRAY = "#777777"
LIGHT_BLUE = "#9CC8E4"
GRID_COLOR = "#E6E6E6"
STRIPE_COLOR = "#F4F4F4"
SERIES_STYLES = (  # the color and marker of each series
    (BLUE, "o"),
    (ORANGE, "s"),
    ("#009E73", "^"),
    (FOREGROUND_COLOR, "D"),
    ("#CC79A7", "v"),
    ("#E69F00", "P"),
)
FONT_SIZE = 9  # points
ROW_HEIGHT = 0.2  # height of a labeled row, in inches
_MAX_LABEL_CHARACTERS = 40
_TITLE_CHARACTERS_PER_INCH = 11
_POINTS_PER_INCH = 72
_MAX_ROWS_WITHOUT_TOP_AXIS = 30  # a taller panel repeats its tick labels at the top
_PLAIN_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}


class _NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot has not started its backend."""

    def _repr_png_(self) -> bytes:
        buffer = BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def create_panels(
    panel_count: int, width: float, height: float, *, max_columns: int = 3, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of `panel_count` panels, each `width` by `height` inches."""
    row_count = -(-panel_count // max_columns)
    column_count = -(-panel_count // row_count)
    figure_size = (width * column_count, height * row_count + 0.4)
    figure = _NotebookFigure(figure_size, dpi=120, facecolor="white", layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False, **subplot_options)
    all_axes = list(grid.ravel())

    for axes in all_axes[panel_count:]:
        axes.remove()
    for axes in all_axes[:panel_count]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GRAY)
        axes.tick_params(
            labelsize=FONT_SIZE, color=GRAY, labelcolor=FOREGROUND_COLOR, labelbottom=True
        )
        axes.set(axisbelow=True, facecolor="white")  # the foreground is dark in any user theme
    return figure, all_axes[:panel_count]


def abbreviate_labels(labels: Iterable[Any], max_length: int = _MAX_LABEL_CHARACTERS) -> list[str]:
    """Replace the middle of long labels by an ellipsis, since factor levels differ at the end.

    Labels that would then collide keep the part in which they differ instead.
    """
    texts = [" ".join(str(label).split()) for label in labels]
    half_length = max_length // 2
    abbreviations = {
        text: text
        if len(text) <= max_length
        else f"{text[: half_length - 1]}…{text[-half_length:]}"
        for text in texts
    }

    collisions = [
        abbreviation
        for abbreviation, text_count in Counter(abbreviations.values()).items()
        if text_count > 1
    ]
    for collision in collisions:
        colliding_texts = [
            text for text, abbreviation in abbreviations.items() if abbreviation == collision
        ]
        first_text = min(colliding_texts)
        last_text = max(colliding_texts)
        common_prefix_length = next(
            (i for i, character in enumerate(first_text) if character != last_text[i]),
            len(first_text),
        )
        head_length = max_length // 4
        tail_start = max(common_prefix_length - head_length, head_length)
        separator = "…" if tail_start > head_length else ""
        for text in colliding_texts:
            tail = text[tail_start:]
            if len(tail) >= max_length - head_length:
                tail = f"{tail[: max_length - head_length - 2]}…"
            abbreviations[text] = text[:head_length] + separator + tail
    return [abbreviations[text] for text in texts]


def estimate_label_width(labels: Iterable[Any]) -> float:
    """Estimate the width of the longest abbreviated label, in inches."""
    return max(map(_estimate_text_width, abbreviate_labels(labels)), default=0)


def _estimate_text_width(text: str, font_size: float = FONT_SIZE) -> float:
    """Estimate a width in inches. Capitals are wider, and East Asian characters wider still."""

    def get_em_width(character: str) -> float:
        if east_asian_width(character) in "WF":
            return 1
        return 0.72 if character.isupper() else 0.6

    return sum(map(get_em_width, text)) * font_size / _POINTS_PER_INCH


def label_rows(axes: Axes, labels: Iterable[Any], row_count: int | None = None) -> None:
    """Label rows 0, 1, ... from the top. The user's labels are plain text, never mathtext."""
    texts = abbreviate_labels(labels)
    row_count = row_count or len(texts)
    axes.set_yticks(range(len(texts)), texts, **_PLAIN_TEXT_OPTIONS)
    axes.set_ylim(max(row_count, 1) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labeltop=row_count > _MAX_ROWS_WITHOUT_TOP_AXIS)
    axes.grid(axis="x", color=GRID_COLOR)


def shade_alternate_rows(axes: Axes, row_count: int) -> None:
    """Shade every other row."""
    for row in range(0, row_count, 2):
        axes.axhspan(row - 0.5, row + 0.5, color=STRIPE_COLOR, linewidth=0, zorder=0)


def annotate_rows(axes: Axes, texts: list[str]) -> Any:
    """Add a text to the right of each row, and return the secondary axis that holds them."""
    right_axis = axes.secondary_yaxis("right")
    right_axis.set_yticks(range(len(texts)), texts)
    right_axis.tick_params(length=0, labelsize=FONT_SIZE, labelcolor=FOREGROUND_COLOR)
    right_axis.spines["right"].set_visible(False)
    return right_axis


def get_sign_colors(values: Any) -> Any:
    """Return blue for each positive value, and orange for the others."""
    return np.where(values > 0, BLUE, ORANGE)


def draw_intervals(axes: Axes, table: Any, prefix: str = "") -> None:
    """Draw each row's interval, if `table` has any.

    They are lines rather than error bars, since a mean may lie outside its interval.
    """
    if f"{prefix}lower" in table:
        y = np.arange(len(table))
        axes.hlines(
            y, table[f"{prefix}lower"], table[f"{prefix}upper"], FOREGROUND_COLOR, linewidth=1.4
        )


def finalize_figure(
    figure: Figure, title: str, ci_prob: float | None = None, caveats: Iterable[str] = ()
) -> Figure:
    """Add the title, its `caveats` and one legend, style all text, and resize the figure to fit."""
    legend_handles: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        legend_handles |= dict(zip(labels, handles, strict=True))
        texts: list[Text] = [axes.xaxis.label, axes.yaxis.label, *axes.texts]
        for text in texts:
            text.set(fontsize=FONT_SIZE, color=FOREGROUND_COLOR, **_PLAIN_TEXT_OPTIONS)
        axes.title.set(fontsize=FONT_SIZE + 1, color=FOREGROUND_COLOR, **_PLAIN_TEXT_OPTIONS)

    width, height = figure.get_size_inches()
    if legend_handles:
        labels = abbreviate_labels(legend_handles)
        max_columns = max(int(width / (estimate_label_width(labels) + 0.45)), 1)
        legend_row_count = -(-len(labels) // max_columns)
        legend = figure.legend(
            list(legend_handles.values()),
            labels,
            loc="outside lower center",
            ncols=-(-len(labels) // legend_row_count),
            frameon=False,
            fontsize=FONT_SIZE,
            labelcolor=FOREGROUND_COLOR,
            handlelength=1.4,
            columnspacing=1.2,
        )
        for text in legend.get_texts():
            text.set(**_PLAIN_TEXT_OPTIONS)
        height += ROW_HEIGHT * (legend_row_count - 1)

    title_font_size = FONT_SIZE + 2
    if ci_prob:
        suffix = f"with {ci_prob * 100:g}% intervals"
        if _estimate_text_width(f"{title}, {suffix}", title_font_size) > width:
            title = f"{title},\n{suffix}"
            height += ROW_HEIGHT
        else:
            title = f"{title}, {suffix}"

    width = max(width, _estimate_text_width(title.partition("\n")[0], title_font_size))
    line_length = int(_TITLE_CHARACTERS_PER_INCH * width)
    caveat_lines = [line for caveat in caveats for line in wrap(caveat, line_length)]
    figure.set_size_inches(width, height + ROW_HEIGHT * len(caveat_lines))
    full_title = "\n".join([title, *caveat_lines])
    figure.suptitle(
        full_title, fontsize=title_font_size, color=FOREGROUND_COLOR, **_PLAIN_TEXT_OPTIONS
    )
    return figure
