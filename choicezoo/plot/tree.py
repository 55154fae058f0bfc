"""Plot a nesting structure as a tree."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from choicezoo.iia.nests.tree import NestTree
from choicezoo.likelihood.nest_tree import normalize_nests
from choicezoo.plot import style

MAX_ALTERNATIVE_COUNT = 300


def tree(nests: NestTree | Mapping[Any, Any]) -> Figure:
    """Plot a tree of nests, with the root at the left and the alternatives at the right.

    Parameters
    ----------
    nests : NestTree or mapping
        The tree that ``learn_tree`` or ``recover_tree`` returns, or a dict of nests.

    Returns
    -------
    matplotlib.figure.Figure
        The figure.

    Raises
    ------
    ValueError
        If the tree has no alternatives, or more than 300.

    Examples
    --------
    >>> import choicezoo as cz
    >>> figure = cz.plot.tree({"public": ["bus", "rail"], "private": ["car", "bike"]})
    >>> [label.get_text() for label in figure.axes[0].get_yticklabels()]
    ['bus', 'rail', 'car', 'bike']
    """
    if isinstance(nests, Mapping):
        nests = NestTree([normalize_nests(nests)])
    if not isinstance(nests, NestTree):
        raise TypeError(
            f"Pass what learn_tree returns or a dict of nests, not a {type(nests).__name__}."
        )
    nodes = list(nests.walk())
    leaves = [label for _, label, is_nest in nodes if not is_nest]
    if not 0 < len(leaves) <= MAX_ALTERNATIVE_COUNT:
        raise ValueError(
            f"A figure holds 1 to {MAX_ALTERNATIVE_COUNT} alternatives, not {len(leaves):,}. Print "
            "the tree instead."
        )

    max_depth = max(len(ancestors) for ancestors, *_ in nodes)
    level_width = max(
        style.estimate_label_width(nests.format_nest_label(name) for name in nests.members) + 0.25,
        0.8,
    )
    width = max(level_width * (max_depth + 0.7) + style.estimate_label_width(leaves) + 0.4, 3)
    figure, (axes,) = style.create_panels(1, width, 1.4 * style.ROW_HEIGHT * len(leaves) + 0.2)

    def connect_children(x: float, child_rows: list[float]) -> float:
        """Draw the vertical line that joins a node's children, and return its midpoint."""
        axes.vlines(x, min(child_rows), max(child_rows), style.GRAY, linewidth=1.2)
        return (min(child_rows) + max(child_rows)) / 2

    # Visit the nodes in reverse pre-order, so that a nest's children are positioned before it.
    leaf_row = len(leaves)
    pending_rows: dict[int, list[float]] = {}  # by depth, of nodes whose parent is not yet drawn
    for ancestors, label, is_nest in reversed(nodes):
        depth = len(ancestors)
        if not is_nest:
            leaf_row -= 1
            y: float = leaf_row
            axes.hlines(y, depth, max_depth + 0.5, style.GRAY, linewidth=1.2)
        elif depth + 1 in pending_rows:
            y = connect_children(depth + 1, pending_rows.pop(depth + 1))
            axes.plot([depth, depth + 1], [y, y], "o-", color=style.BLUE, lw=2, ms=5, markevery=[1])
            (caption,) = style.abbreviate_labels([nests.format_nest_label(label)])
            axes.annotate(
                caption,
                (depth + 0.5, y),
                ha="center",
                parse_math=False,
                usetex=False,
                xytext=(0, 4),
                textcoords="offset points",
            )
        else:
            continue
        pending_rows.setdefault(depth, []).append(y)
    axes.plot(0, connect_children(0, pending_rows[0]), "o", color=style.FOREGROUND_COLOR, ms=5)

    style.label_rows(axes, leaves)
    axes.yaxis.tick_right()
    axes.tick_params(length=0, labelsize=style.FONT_SIZE, labelcolor=style.FOREGROUND_COLOR)
    axes.set(xticks=np.zeros(0), xlim=(-0.1, max_depth + 0.5))
    axes.spines[:].set_visible(False)
    return style.finalize_figure(figure, "No nests" if nests.flat else "Nests")
