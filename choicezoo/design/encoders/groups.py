"""Encode the group terms of a utility, such as `(1 | item)`, as a `GroupEffectIndex`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csr_array

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.validation import validate_label_spelling
from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.formula_inputs import FormulaInputs, validate_formula_columns
from choicezoo.design.group_effects import INTERCEPT_TERM, EffectBlock, GroupEffectIndex
from choicezoo.design.group_terms import GroupTerm
from choicezoo.utils.labels import format_values, get_label_indices, normalize_label
from choicezoo.utils.typing import FloatArray, IntArray

MAX_GROUP_EFFECTS = 2_000_000
_ROUNDING_TOLERANCE = 1e-14  # relative; a term that varies less within a task is constant


class _TermValues(NamedTuple):
    """One group term on one data set.

    Attributes
    ----------
    design
        The values of the term's expression.
    level_codes : (row,)
        Each row's index into `levels`, or -1 for an outside option.
    levels
        The labels of the levels in these data.
    """

    design: DesignMatrix
    level_codes: IntArray
    levels: pd.Index


class _TermEncoder(NamedTuple):
    """A group term, with the encoder of its expression and a block for each encoded column."""

    term: GroupTerm
    encoder: FormulaEncoder
    blocks: tuple[EffectBlock, ...]


@dataclass(frozen=True, eq=False)
class GroupEncoder:
    """The terms and levels that a utility's group terms learn from training data."""

    term_encoders: tuple[_TermEncoder, ...]

    @classmethod
    def from_data(cls, terms: tuple[GroupTerm, ...], data: ChoiceData, base: Any) -> Self:
        """Fit an encoder of `terms` to `data`. `base` is the base alternative, or None."""
        encoder = cls(tuple(_fit_term(term, data, base) for term in terms))
        labels = pd.Index([block.label for block in encoder.blocks])
        if labels.has_duplicates:
            raise ValueError(
                f"The utility has the effects {format_values(labels[labels.duplicated()])} twice. "
                "A group term includes an intercept, so write (0 + x | g) for a slope alone."
            )
        effect_count = sum(len(block.levels) for block in encoder.blocks)
        if effect_count > MAX_GROUP_EFFECTS:
            raise ValueError(
                f"The group terms {', '.join(map(str, terms))} have {effect_count:,} effects, and "
                f"the limit is {MAX_GROUP_EFFECTS:,}. Use fewer terms or levels."
            )
        return encoder

    @property
    def blocks(self) -> tuple[EffectBlock, ...]:
        """The blocks of all terms."""
        return tuple(block for encoder in self.term_encoders for block in encoder.blocks)

    @property
    def factor_columns(self) -> list[str]:
        """The data columns that define the levels."""
        columns = (name for encoder in self.term_encoders for name in encoder.term.columns)
        return list(dict.fromkeys(columns))

    def get_block_columns(self) -> list[tuple[str, ...]]:
        """Return, for each block, the data columns from which its term is computed."""
        encoders = (term_encoder.encoder for term_encoder in self.term_encoders)
        return [columns for encoder in encoders for columns in encoder.get_term_columns()]

    @property
    def categorical_columns(self) -> list[str]:
        """The `factor_columns`, and the columns that the terms' expressions treat as factors."""
        encoders = (term_encoder.encoder for term_encoder in self.term_encoders)
        return [*self.factor_columns, *(name for part in encoders for name in part.factor_columns)]

    @property
    def expression_columns(self) -> list[str]:
        """The data columns that the terms' expressions read."""
        encoders = (term_encoder.encoder for term_encoder in self.term_encoders)
        return list(dict.fromkeys(name for part in encoders for name in part.required_columns))

    def add_effects(
        self, design: DesignMatrix, data: ChoiceData, level_data: ChoiceData | None = None
    ) -> DesignMatrix:
        """Return `design` with the `GroupEffectIndex` of `data`.

        If `level_data` is given, the levels are read from it. It must have the same rows.
        """
        level_data = data if level_data is None else level_data
        term_values = [
            _TermValues(encoder.transform(data), *_encode_levels(term, level_data, encoder.alts))
            for term, encoder, _ in self.term_encoders
        ]
        keys = [
            key
            for values in term_values
            for key in (values.design.unique_row_index, values.level_codes + 1)
        ]
        design, source_rows = _split_unique_rows(design, keys)

        fitted_count = sum(len(block.levels) for block in self.blocks)
        first_effect = 0
        first_block = 0
        new_level_blocks: list[IntArray] = []
        new_level_labels: list[str] = []
        entries = []
        for (_, _, blocks), values in zip(self.term_encoders, term_values, strict=True):
            # The effect of each of these data's levels in each block.
            level_indices = get_label_indices(values.levels, blocks[0].levels)
            block_starts = first_effect + len(blocks[0].levels) * np.arange(len(blocks))
            effects = block_starts[:, None] + level_indices
            is_new = np.broadcast_to(level_indices < 0, effects.shape)
            first_new_effect = fitted_count + sum(map(len, new_level_blocks))
            effects[is_new] = first_new_effect + np.arange(is_new.sum())
            new_level_blocks.append(first_block + np.nonzero(is_new)[0])
            for block in blocks:
                new_level_labels += block.format_effect_labels(values.levels[level_indices < 0])

            rows = coo_array(values.design.matrix[values.design.unique_row_index[source_rows]])
            level_codes = values.level_codes[source_rows[rows.row]]
            entries.append((rows.data, rows.row, effects[rows.col, level_codes]))
            first_effect += len(blocks) * len(blocks[0].levels)
            first_block += len(blocks)

        multipliers, row_indices, effect_indices = map(np.concatenate, zip(*entries, strict=True))
        new_blocks = np.concatenate(new_level_blocks)
        shape = (len(source_rows), fitted_count + len(new_blocks))
        matrix = csr_array((multipliers.astype(float), (row_indices, effect_indices)), shape)
        index = GroupEffectIndex(matrix, self.blocks, new_blocks, tuple(new_level_labels))
        return design.with_group_effects(index)


def _fit_term(term: GroupTerm, data: ChoiceData, base: Any) -> _TermEncoder:
    """Encode the columns of `term` that can change a choice probability."""
    encoder, design = FormulaEncoder.fit_transform_all_columns(term.expression, data, base)
    level_codes, levels = _encode_levels(term, data, encoder.alts)

    # As in lme4, an intercept stands for the reference level of each factor.
    has_intercept = INTERCEPT in design.terms
    is_by_alternative = set(term.columns) <= {"alt", data.tasks.roles.alt}
    is_by_person = data.tasks.roles.person in term.columns
    column_indices = []
    blocks = []
    for column, name in enumerate(design.terms):
        values = design.get_columns(column)[design.unique_row_index]
        is_reference = has_intercept and encoder.reference_ranks[column] > 0
        contrasts = _compute_contrasts(design, values, level_codes)
        if not is_reference and contrasts.any():
            scale = float(np.median(contrasts[contrasts > 0]))
            term_name = INTERCEPT_TERM if name == INTERCEPT else name
            blocks.append(
                EffectBlock(
                    term_name, term.factor_name, levels, scale, is_by_alternative, is_by_person
                )
            )
            column_indices.append(column)

    if not blocks:
        raise ValueError(
            f"The group term {term} adds the same utility to all alternatives of a task, so it "
            f"cannot be identified. Let it vary by alternative, as in (alt | {term.factor_name})."
        )
    encoder = replace(encoder, column_indices=np.array(column_indices))
    return _TermEncoder(term, encoder, tuple(blocks))


def _compute_contrasts(
    design: DesignMatrix, values: FloatArray, level_codes: IntArray
) -> FloatArray:
    """Return how far an effect of 1 moves each row's utility from that of its task's first row.

    `values` (row,) is the term that the effects multiply. A binary choice is compared with 0.
    """
    if design.is_binary:
        return abs(values)
    first_rows = np.repeat(design.task_offsets[:-1], np.diff(design.task_offsets))
    magnitudes = np.maximum(abs(values), abs(values[first_rows]))
    differences = abs(values - values[first_rows])
    differences[differences < _ROUNDING_TOLERANCE * magnitudes] = 0
    return np.where(level_codes == level_codes[first_rows], differences, magnitudes)


def _encode_levels(term: GroupTerm, data: ChoiceData, alts: pd.Index) -> tuple[IntArray, pd.Index]:
    """Return each row's level code, which is -1 for an outside option, and the sorted levels."""
    columns = list(term.columns)
    validate_formula_columns(columns, data)
    inputs = FormulaInputs.from_data(columns, data, alts)
    # The frame of a catalog may have items that no task offers.
    is_inside = inputs.frame_row_index < len(inputs.frame)
    frame_rows, inverse = np.unique(inputs.frame_row_index[is_inside], return_inverse=True)
    frame = inputs.frame.iloc[frame_rows]
    for name in columns:
        validate_label_spelling(frame[name], pd.Index(frame[name].unique().tolist()))

    frame_codes, keys = pd.MultiIndex.from_frame(frame).factorize(sort=True)
    labels = [key[0] if len(key) == 1 else ":".join(map(normalize_label, key)) for key in keys]
    level_codes = np.full(len(is_inside), -1)
    level_codes[is_inside] = frame_codes[inverse]
    levels = pd.Index(labels)
    if levels.dtype.kind == "f" and not (levels % 1).any():  # `frame` holds integer ids as floats
        levels = pd.Index([int(label) for label in labels])
    return level_codes, levels


def _split_unique_rows(design: DesignMatrix, keys: list[IntArray]) -> tuple[DesignMatrix, IntArray]:
    """Give rows that differ in any of `keys` (row,) separate unique rows.

    Return the new design, and a row for each of its unique rows.
    """
    if np.array_equal(design.unique_row_index, np.arange(design.unique_row_count)):
        return design, design.unique_row_index

    unique_row_index: IntArray = design.unique_row_index.astype(np.int64)
    for key in keys:
        unique_row_index = pd.factorize(unique_row_index * (key.max() + 1) + key, sort=True)[0]
    source_rows = np.empty(unique_row_index.max() + 1, np.int64)
    source_rows[unique_row_index] = np.arange(len(unique_row_index))
    old_rows = design.unique_row_index[source_rows]
    design = replace(
        design,
        matrix=design.matrix[old_rows],
        offset=None if design.offset is None else design.offset[old_rows],
        lookups=None if design.lookups is None else design.lookups.select_rows(old_rows),
        unique_row_index=unique_row_index,
    )
    return design, source_rows
