"""Declare the group effects and their standard deviations."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from choicezoo.design.group_effects import GroupEffectIndex
from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.parameters.group_effects import GROUP_EFFECT, GROUP_SD, GROUP_SD_PRIOR_SCALE
from choicezoo.pymc_model.context import ModelBuildContext, add_coordinate
from choicezoo.pymc_model.transforms import (
    ScalarLaplaceWhiteningTransform,
    declare_standard_deviation,
)
from choicezoo.utils.typing import IntArray

_SD_LINEAR_THRESHOLD = 0.1  # in units of utility


def declare_group_effects(context: ModelBuildContext, index: GroupEffectIndex) -> Tensor:
    """Add `group_sd` and `group_effect`, and return them as the likelihood's group parameters."""
    labels = [block.label for block in index.blocks]
    pilot_sd = context.get_pilot_value(GROUP_SD.name)

    def declare_default_sd(block_indices: IntArray) -> Tensor:
        dim = add_coordinate("default_group_term", (labels[i] for i in block_indices))
        scale = index.block_scale[block_indices]
        standardized = declare_standard_deviation(
            "group_sd_standard", GROUP_SD_PRIOR_SCALE, _SD_LINEAR_THRESHOLD, dims=dim
        )
        if pilot_sd is not None:
            context.set_initial_value(standardized, pilot_sd[block_indices] * scale)
        return standardized / context.as_data_tensor(scale)

    sd = context.declare_vector(GROUP_SD.name, labels, pilot_sd, declare_default_sd)
    sd = context.declare_documented_variable(GROUP_SD.name, sd, GROUP_SD.dims)
    effect_sd = sd[context.as_data_tensor(index.effect_blocks)]
    effects = _declare_effects(context, effect_sd)
    context.set_initial_value(effects, context.get_pilot_value(GROUP_EFFECT.name))
    context.hierarchical_variables.append(GROUP_EFFECT.name)
    if not len(index.new_level_blocks):
        return pt.concatenate([sd, effects])

    # The layout is that of `index.with_free_new_levels()`.
    dim = add_coordinate("new_group_level", index.new_level_labels)
    new_sd = sd[context.as_data_tensor(index.new_level_blocks)]
    return pt.concatenate([sd, [0.0], effects, pm.Normal("new_group_effect", 0, new_sd, dims=dim)])


def _declare_effects(context: ModelBuildContext, sd: Tensor) -> Tensor:
    """Add the normal effects, each standardized by its approximate posterior given `coef`.

    An effect and the coefficients of its level's attributes explain the same choices. The sampler's
    coordinate is the residual, so that a coefficient can move while the level's utility stays.
    """
    quadratic = None if context.pilot is None else context.pilot.group_quadratic
    if quadratic is None:
        transform = ScalarLaplaceWhiteningTransform(np.zeros(1), np.zeros(1))
        return pm.Normal(
            GROUP_EFFECT.name, 0, sd, dims=GROUP_EFFECT.dims, default_transform=transform
        )

    linear_term = context.as_data_tensor(quadratic.linear_term)
    if quadratic.coupling is not None:
        coupling = context.as_data_tensor(quadratic.coupling)
        linear_term = linear_term - coupling @ context.central_coef.ravel()
    # A transform may depend on other tensors only through the parameters of its distribution.
    return pm.CustomDist(
        GROUP_EFFECT.name,
        context.as_data_tensor(quadratic.precision),
        linear_term,
        sd,
        logp=_compute_effect_log_density,
        dims=GROUP_EFFECT.dims,
        default_transform=_ParameterWhiteningTransform(),
    )


def _compute_effect_log_density(value: Tensor, *parameters: Tensor) -> Tensor:
    return pm.logp(pm.Normal.dist(0, parameters[-1]), value, warn_rvs=False)


class _ParameterWhiteningTransform(Transform):
    """Whitens a variable whose parameters are the precision, the linear term and the prior SD."""

    name = ScalarLaplaceWhiteningTransform.name

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return ScalarLaplaceWhiteningTransform(*inputs[-3:-1]).forward(value, *inputs)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return ScalarLaplaceWhiteningTransform(*inputs[-3:-1]).backward(value, *inputs)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        return ScalarLaplaceWhiteningTransform(*inputs[-3:-1]).log_jac_det(value, *inputs)
