"""Append, stack and compare the unique rows of market designs, with their group effects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.group_effects import GroupEffectIndex
from choicezoo.design.matrix_operations import Matrix, stack_rows
from choicezoo.utils.typing import IntArray


def stack_unique_rows(designs: Sequence[DesignMatrix]) -> DesignMatrix:
    """Return the first of `designs`, with the unique rows of all of them in order."""
    indices = [design.group_effects for design in designs if design.group_effects]
    return replace(
        designs[0],
        matrix=stack_rows([design.matrix for design in designs]),
        group_effects=GroupEffectIndex.stack_rows(indices) if indices else None,
    )


def replace_rows(design: DesignMatrix, rows: IntArray, values: Matrix) -> DesignMatrix:
    """Return `design` with the terms of `rows` set to `values`. They keep their group effects."""
    source_rows = np.append(np.arange(design.unique_row_count), design.unique_row_index[rows])
    unique_row_index = design.unique_row_index.copy()
    unique_row_index[rows] = design.unique_row_count + np.arange(len(rows))
    return replace(
        design,
        matrix=stack_rows([design.matrix, values]),
        group_effects=design.group_effects and design.group_effects.select_rows(source_rows),
        unique_row_index=unique_row_index,
    )


def subtract_group_effects(
    new_design: DesignMatrix,
    old_design: DesignMatrix,
    new_rows: IntArray | slice = slice(None),
    old_rows: IntArray | slice = slice(None),
) -> GroupEffectIndex | None:
    """Return the map from effects to the change in utility from `old_rows` to `new_rows`."""
    if new_design.group_effects is None or old_design.group_effects is None:
        return None
    new_index = new_design.group_effects.select_rows(new_design.unique_row_index[new_rows])
    old_index = old_design.group_effects.select_rows(old_design.unique_row_index[old_rows])
    return new_index.subtract(old_index)
