"""The index of the group effects that each row of a design matrix adds to its utility."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, vstack

from choicezoo.design.group_noise import NewLevelNoise
from choicezoo.utils.labels import normalize_label
from choicezoo.utils.ragged import offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

INTERCEPT_TERM = "1"  # the name of an intercept in a block's label, as in "1|item"


class EffectBlock(NamedTuple):
    """The effects of one term at each level of one factor, which share a standard deviation.

    Attributes
    ----------
    term
        The term that the effects multiply, such as "price", "alt[bus]" or `INTERCEPT_TERM`.
    factor
        The name of the grouping factor.
    levels
        The labels of its levels in the fitted data.
    scale
        The typical change in utility from an effect of 1, which scales the prior.
    is_by_alternative
        Whether the levels are the alternatives, which on binary choices are the items.
    is_by_person
        Whether the factor includes the person column, so that a new person has new levels.
    """

    term: str
    factor: str
    levels: pd.Index
    scale: float
    is_by_alternative: bool
    is_by_person: bool = False

    @property
    def label(self) -> str:
        """The label along the dimension `group_term`, such as "price|store"."""
        return f"{self.term}|{self.factor}"

    def format_effect_labels(self, levels: pd.Index) -> list[str]:
        """Return the labels of the effects at `levels`, such as "price|store[north]"."""
        return [f"{self.label}[{normalize_label(level)}]" for level in levels]


@dataclass(frozen=True, eq=False)
class GroupEffectIndex:
    """The linear map from group effects to utilities.

    The *group parameters* are the standard deviation of each block, followed by the effects of each
    block's fitted levels. They end a likelihood's `structural_parameters`.

    Attributes
    ----------
    matrix : (unique row, effect)
        The multiplier of each effect. Its columns are the fitted levels of each block, and then the
        *new levels*, which the fitted data lack.
    blocks
        The blocks of effects.
    new_level_blocks : (new level,)
        The index into `blocks` of each new level.
    new_level_labels
        The label of each new level's effect, which determines its random draws.
    new_level_noise : (new level,) or None
        The effect of each new level, in standard deviations. None means 0.
    fixed_parameters : (group parameter,) or None
        If given, the likelihood appends these constants to `structural_parameters` itself, so that
        code without a notion of group effects can use it.
    """

    matrix: csr_array
    blocks: tuple[EffectBlock, ...]
    new_level_blocks: IntArray
    new_level_labels: tuple[str, ...] = ()
    new_level_noise: FloatArray | None = None
    fixed_parameters: FloatArray | None = None

    @cached_property
    def block_offsets(self) -> IntArray:
        """The index of each block's first effect, followed by the number of fitted effects."""
        return sizes_to_offsets(np.array([len(block.levels) for block in self.blocks]))

    @cached_property
    def effect_blocks(self) -> IntArray:
        """The index into `blocks` of each fitted effect."""
        return offsets_to_group_indices(self.block_offsets)

    @property
    def effect_count(self) -> int:
        """The number of fitted effects."""
        return int(self.block_offsets[-1])

    @property
    def parameter_count(self) -> int:
        """The number of group parameters."""
        return len(self.blocks) + self.effect_count

    @property
    def has_item_effects(self) -> bool:
        """Whether a block has an intercept for each alternative, as (1 | item) does."""
        return any(
            block.is_by_alternative and block.term == INTERCEPT_TERM for block in self.blocks
        )

    @property
    def block_scale(self) -> FloatArray:
        """The `scale` of each block."""
        return np.array([block.scale for block in self.blocks])

    @property
    def effect_labels(self) -> list[str]:
        """The label of each fitted effect, such as "price|store[north]"."""
        return [
            label for block in self.blocks for label in block.format_effect_labels(block.levels)
        ]

    @property
    def is_person_effect(self) -> BoolArray:
        """Whether each fitted effect is in a block that `is_by_person`."""
        return np.array([block.is_by_person for block in self.blocks])[self.effect_blocks]

    @property
    def has_person_effects(self) -> bool:
        """Whether any block `is_by_person`."""
        return any(block.is_by_person for block in self.blocks)

    @cached_property
    def noise_source(self) -> NewLevelNoise:
        """The generator of values for `new_level_noise`."""
        return NewLevelNoise(self.new_level_labels)

    @property
    def block_values(self) -> csr_array:
        """The value of each block's term, with shape (unique row, block)."""
        column_blocks = np.append(self.effect_blocks, self.new_level_blocks)
        return self._map_columns(column_blocks, len(self.blocks))

    def _map_columns(self, new_columns: IntArray, column_count: int) -> csr_array:
        """Return `matrix` with each column moved to its index in `new_columns`."""
        matrix = self.matrix
        entries = (matrix.data.copy(), new_columns[matrix.indices], matrix.indptr.copy())
        return csr_array(entries, (matrix.shape[0], column_count))

    def with_new_persons(self) -> Self:
        """Return the index in which each effect of a block that `is_by_person` is a new level."""
        effects = np.flatnonzero(self.is_person_effect)
        column_count = self.matrix.shape[1]
        new_columns = np.arange(column_count)
        new_columns[effects] = column_count + np.arange(len(effects))
        return replace(
            self,
            matrix=self._map_columns(new_columns, column_count + len(effects)),
            new_level_blocks=np.append(self.new_level_blocks, self.effect_blocks[effects]),
            new_level_labels=(*self.new_level_labels, *np.array(self.effect_labels)[effects]),
        )

    def with_free_new_levels(self) -> Self:
        """Return the index whose parameters include the new levels' effects, as a last block.

        That block's standard deviation is not read.
        """
        new_block = EffectBlock("", "", pd.Index(self.new_level_labels), 1.0, False)
        return type(self)(self.matrix, (*self.blocks, new_block), self.new_level_blocks[:0])

    @classmethod
    def stack_rows(cls, indices: Sequence[Self]) -> Self:
        """Concatenate the rows of `indices`, which share `blocks`, matching new levels by label."""
        block_by_label = {
            label: block
            for index in indices
            for label, block in zip(index.new_level_labels, index.new_level_blocks, strict=True)
        }
        labels = pd.Index(block_by_label, object)
        fitted_columns = np.arange(indices[0].effect_count)
        matrices = []
        for index in indices:
            new_columns = labels.get_indexer(pd.Index(index.new_level_labels, object))
            columns = np.append(fitted_columns, len(fitted_columns) + new_columns)
            matrices.append(index._map_columns(columns, len(fitted_columns) + len(labels)))
        new_level_blocks = np.array(list(block_by_label.values()), np.int64)
        return cls(vstack(matrices, "csr"), indices[0].blocks, new_level_blocks, tuple(labels))

    def select_rows(self, unique_rows: IntArray) -> Self:
        """Return the index of the rows in `unique_rows`."""
        return replace(self, matrix=self.matrix[unique_rows])

    def subtract(self, other: Self) -> Self:
        """Return the map to the difference in utility from `other`, which has as many rows."""
        stacked = self.stack_rows([self, other])
        row_count = self.matrix.shape[0]
        return replace(stacked, matrix=stacked.matrix[:row_count] - stacked.matrix[row_count:])

    def with_new_level_draw(self, draw_index: int) -> Self:
        """Return the index with the new levels' effects at one point of a Latin hypercube."""
        return replace(self, new_level_noise=self.noise_source.get_stratified_draw(draw_index))

    def split_parameters(self, structural_parameters: FloatArray) -> tuple[FloatArray, ...]:
        """Return the model's other structural parameters, the blocks' SDs and the effects."""
        end = len(structural_parameters)
        return tuple(
            np.split(structural_parameters, [end - self.parameter_count, end - self.effect_count])
        )

    def compute_utilities(self, structural_parameters: FloatArray) -> FloatArray:
        """Return the sum of the effects in each row of `matrix`."""
        effects = self.append_new_levels(structural_parameters)[-self.matrix.shape[1] :]
        return np.asarray(self.matrix @ effects)

    def resample_person_effects(
        self, structural_parameters: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Return the parameters with new population draws in the blocks that are by person."""
        if not self.has_person_effects:
            return structural_parameters
        other_parameters, sd, effects = self.split_parameters(structural_parameters)
        draws = rng.normal(0, sd[self.effect_blocks])
        return np.concatenate(
            [other_parameters, sd, np.where(self.is_person_effect, draws, effects)]
        )

    def append_new_levels(self, structural_parameters: FloatArray) -> FloatArray:
        """Return the parameters followed by the new levels' effects, as the kernels read them."""
        if not len(self.new_level_blocks):
            return structural_parameters
        sd = self.split_parameters(structural_parameters)[1]
        noise = 0.0 if self.new_level_noise is None else self.new_level_noise
        return np.append(structural_parameters, sd[self.new_level_blocks] * noise)
