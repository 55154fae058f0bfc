"""Plotting functions. Each returns a Matplotlib ``Figure``, and changes no global state."""

from choicezoo.plot.coefficients import coefficients
from choicezoo.plot.curves import curves, quality
from choicezoo.plot.diagnostics import cross_check, ppc, ranking
from choicezoo.plot.markets import demand, elasticities, scenario
from choicezoo.plot.model_selection import count, trace
from choicezoo.plot.part_worths import importance, part_worths, spread, wtp
from choicezoo.plot.taste_effects import attributes, contrasts, effects, items, signs
from choicezoo.plot.taste_membership import holders, pairs, per_person, triples
from choicezoo.plot.tree import tree

__all__ = [
    "attributes",
    "coefficients",
    "contrasts",
    "count",
    "cross_check",
    "curves",
    "demand",
    "effects",
    "elasticities",
    "holders",
    "importance",
    "items",
    "pairs",
    "part_worths",
    "per_person",
    "ppc",
    "quality",
    "ranking",
    "scenario",
    "signs",
    "spread",
    "trace",
    "tree",
    "triples",
    "wtp",
]
