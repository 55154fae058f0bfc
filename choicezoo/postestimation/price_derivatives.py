"""Differentiate the design's terms with respect to price, for WTP and consumer surplus."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.postestimation.design_rows import subtract_group_effects
from choicezoo.postestimation.market import Market
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

_MIN_RELATIVE_WEIGHT = 1e-100


class PriceDerivatives(NamedTuple):
    """Finite-difference derivatives of the terms that depend on price.

    Attributes
    ----------
    term_indices
        The indices of the terms that read the price column.
    values
        The derivatives, with shape (row, price term).
    perturbed_design
        The design after the price has increased by `step`.
    step
        The finite-difference step, in the units of price.
    effect_values
        The derivatives of the group effects' multipliers, with shape (row, effect), or None.
    """

    term_indices: IntArray
    values: FloatArray
    perturbed_design: DesignMatrix
    step: float
    effect_values: csr_array | None

    @property
    def has_derivative(self) -> BoolArray:
        """Whether each row has a nonzero derivative.

        A fare-exempt or unpriced row is uninformative about the marginal utility of money.
        """
        return np.asarray(self.values.any(axis=1) | self.has_effect_derivative)

    @property
    def has_effect_derivative(self) -> BoolArray:
        """Whether the multiplier of a group effect depends on price, in each row."""
        if self.effect_values is None:
            return np.zeros(len(self.values), bool)
        return np.asarray(self.effect_values.count_nonzero(axis=1) > 0)


def compute_price_derivatives(market: Market, price: str) -> PriceDerivatives:
    """Differentiate the market's terms with respect to column `price`, by forward differences."""
    design = market.design
    perturbed_design, step = market.perturb_column(price, "price=", relative=False)
    term_columns = market.problem.encoder.get_term_columns()
    term_indices = np.flatnonzero([price in columns for columns in term_columns])
    change = (
        perturbed_design.get_columns(term_indices)[perturbed_design.unique_row_index]
        - design.get_columns(term_indices)[design.unique_row_index]
    )
    effect_change = subtract_group_effects(perturbed_design, design)
    effect_values = None if effect_change is None else effect_change.matrix / step
    return PriceDerivatives(term_indices, change / step, perturbed_design, step, effect_values)


def get_row_weights(design: DesignMatrix) -> FloatArray:
    """Return each row's task weight, relative to the largest.

    Weights of 0 are raised to a tiny floor, so that an average over only such rows is defined.
    """
    relative_weights = np.maximum(design.weight / design.weight.max(), _MIN_RELATIVE_WEIGHT)
    return relative_weights[offsets_to_group_indices(design.task_offsets)]
