"""Tabulate group effects by term and level. Item qualities are the intercepts of the items."""

from collections.abc import Callable

import pandas as pd

from choicezoo.design.group_effects import INTERCEPT_TERM, EffectBlock
from choicezoo.parameters.group_effects import GROUP_EFFECT
from choicezoo.problem.problem import Problem
from choicezoo.utils.typing import FloatArray


def tabulate_group_effects(
    problem: Problem, summarize_variable: Callable[[str], dict[str, FloatArray]]
) -> pd.DataFrame:
    """Return a row for each effect. `summarize_variable` maps a variable's name to its columns."""
    design = problem.design
    blocks_by_variable: dict[str, tuple[EffectBlock, ...]] = {}
    if design.lookups and len(items := design.lookups.axes.items):
        item_column = problem.data.tasks.roles.alt
        blocks_by_variable["quality"] = (
            EffectBlock(INTERCEPT_TERM, item_column, items, 1.0, True),
        )
    if design.group_effects:
        blocks_by_variable[GROUP_EFFECT.name] = design.group_effects.blocks
    if not blocks_by_variable:
        raise ValueError(
            "The utility has no group term. Add one, such as (1 | item) or (price | store)."
        )

    blocks = [block for part in blocks_by_variable.values() for block in part]
    rows = [(block.label, level) for block in blocks for level in block.levels]
    # Codes in order of appearance keep the terms sorted, so that `.loc` issues no warning.
    factorized = [pd.Index(values).factorize() for values in zip(*rows, strict=True)]
    codes, labels = zip(*factorized, strict=True)
    table = pd.concat(pd.DataFrame(summarize_variable(name)) for name in blocks_by_variable)
    return table.set_axis(pd.MultiIndex(labels, codes, names=["term", "level"]))
