"""An encoder whose terms were identified on more data than it was fitted to."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder

FIXED_COLUMNS_KEY = "given_columns"  # the key of the column indices in saved files


class FixedColumnEncoder(FormulaEncoder):
    """A formula encoder whose `column_indices` are supplied, rather than found from its data."""

    @classmethod
    def from_columns(
        cls, utility: str, data: ChoiceData, base: Any, column_indices: Any
    ) -> tuple[Self, DesignMatrix]:
        """Fit an encoder that keeps the columns `column_indices` of the expanded formula.

        `data` must contain every factor level. Return the encoder and the design matrix of `data`.
        """
        encoder = cls.fit_transform_all_columns(utility, data, base)[0]
        encoder = replace(encoder, column_indices=np.array(column_indices, np.int64))
        return encoder, encoder.transform(data)

    def get_state(self) -> dict[str, Any]:
        return {FIXED_COLUMNS_KEY: self.column_indices.tolist()}
