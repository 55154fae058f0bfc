"""Declare the curves of a weight table, and the hierarchical item effects `quality`."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.parameters.curves import WeightTable
from choicezoo.pymc_model.context import ModelBuildContext, add_coordinate
from choicezoo.pymc_model.transforms import (
    CholeskyAffineTransform,
    ScalarLaplaceWhiteningTransform,
    declare_standard_deviation,
)


def declare_table_weights(
    context: ModelBuildContext, table: WeightTable, dims: dict[str, tuple[str, ...]]
) -> Tensor:
    """Add the curves' variables to the current model, and return the table's flattened weights.

    `dims` has the dimensions of each documented variable.
    """
    if not table.parameter_count:
        return pt.as_tensor(table.compute_weights({}))

    pilot_value = context.get_pilot_value("curves")
    pilot_cholesky = context.get_pilot_value("curves_root")
    keywords = {}
    if pilot_value is not None and pilot_cholesky is not None:
        # A jitter of 1 in the sampler's coordinates is then 2 standard errors.
        keywords["default_transform"] = CholeskyAffineTransform(pilot_value, 2 * pilot_cholesky)
    dim = add_coordinate("curve", range(table.parameter_count))
    standardized = pm.Normal("curves_standard", dims=dim, **keywords)
    context.set_initial_value(standardized, pilot_value)

    params = {
        name: context.declare_documented_variable(name, value, dims[name])
        for name, value in table.to_params(standardized, pt).items()
    }
    return table.compute_weights(params, pt)


def declare_item_effects(context: ModelBuildContext) -> Tensor:
    """Add `quality` and `quality_sd`, and return the effect of each item and then of a new item.

    A new item's effect is log E[exp(quality)] = quality_sd**2 / 2.
    """
    pilot_sd = context.get_pilot_value("quality_sd")
    if "quality_sd" in context.priors:
        sd = context.declare_user_prior("quality_sd", context.priors["quality_sd"], (), pilot_sd)
    else:
        sd = context.set_initial_value(
            declare_standard_deviation("quality_sd", 1, linear_threshold=0.1), pilot_sd
        )

    negative_hessian, linear_term = context.laplace_approximations or np.zeros((2, 1))
    transform = ScalarLaplaceWhiteningTransform(negative_hessian, linear_term)
    quality = pm.Normal("quality", 0, sd, dims="item", default_transform=transform)
    context.hierarchical_variables.append(quality.name)
    return pt.concatenate([quality, sd[None] ** 2 / 2])
