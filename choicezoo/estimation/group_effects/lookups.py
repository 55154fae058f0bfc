"""Estimate a logit with a weight table and group terms, with any qualities as one more block."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, hstack

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.scaling import PRIOR_SD
from choicezoo.estimation.group_effects.covariance import ParameterExpansion
from choicezoo.estimation.group_effects.estimator import GroupEffectEstimator
from choicezoo.estimation.group_effects.profile import ModelOptimum, to_model_optimum
from choicezoo.estimation.item_effects import ItemEffectObjective
from choicezoo.estimation.optimize import (
    OptimizationResult,
    compute_covariance_factor,
    compute_observed_information,
    run_lbfgs,
)
from choicezoo.estimation.point_estimate import PointEstimate
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.curves import WeightTable
from choicezoo.parameters.group_effects import GROUP_EFFECT, GROUP_SD
from choicezoo.parameters.spec import ParameterDict
from choicezoo.utils.typing import FloatArray

_THETA_NAME = "theta"  # a temporary variable, whose covariance factor gives the prior's information


class _TableObjective:
    """The penalized log-likelihood in the coefficients and curves, with qualities of 0."""

    def __init__(self, likelihood: Likelihood, table: WeightTable) -> None:
        self.likelihood = likelihood
        self.inner = ItemEffectObjective(likelihood, table)
        self.qualities = np.zeros(self.inner.item_count)

    def __call__(self, theta: FloatArray) -> tuple[float, FloatArray]:
        self.inner.likelihood = self.likelihood
        return self.inner(theta, self.qualities)[:2]

    def to_likelihood_parameters(self, theta: FloatArray) -> LikelihoodParameters:
        return self.inner.to_likelihood_parameters(theta, self.qualities)


def _append_quality_block(design: DesignMatrix) -> DesignMatrix:
    """Return `design` with the items of its lookups as the last block of group effects."""
    index, lookups = design.group_effects, design.lookups
    assert index is not None and lookups is not None
    items = lookups.axes.items
    rows = np.flatnonzero(lookups.item < len(items))
    shape = (design.unique_row_count, len(items))
    indicators = csr_array((np.ones(len(rows)), (rows, lookups.item[rows])), shape)
    block = index.blocks[0]._replace(levels=items, scale=1.0)  # the estimator reads only these
    matrix = hstack([index.matrix, indicators], format="csr")
    return design.with_group_effects(replace(index, matrix=matrix, blocks=(*index.blocks, block)))


def _split_quality_block(point: PointEstimate, item_count: int) -> PointEstimate:
    """Move the last block of group effects to `quality`, `quality_sd` and the lookup values."""
    assert point.se is not None and point.covariance_factor is not None

    def split_variables(arrays: ParameterDict) -> ParameterDict:
        sd, effects = arrays[GROUP_SD.name], arrays[GROUP_EFFECT.name]
        group_arrays = {GROUP_SD.name: sd[:-1], GROUP_EFFECT.name: effects[:-item_count]}
        quality_arrays = {"quality_sd": np.asarray(sd[-1]), "quality": effects[-item_count:]}
        return arrays | group_arrays | quality_arrays

    sd = point.params[GROUP_SD.name]
    values = point.conditional_parameters.structural_parameters
    effects_start = len(values) - len(point.params[GROUP_EFFECT.name])
    parts = [
        values[-item_count:],
        [sd[-1] ** 2 / 2],  # log E[exp(quality)], for a new item
        values[item_count + 1 : effects_start - 1],
        values[effects_start:-item_count],
    ]
    return replace(
        point,
        params=split_variables(point.params),
        se=split_variables(point.se),
        covariance_factor=split_variables(point.covariance_factor),
        conditional_parameters=point.conditional_parameters._replace(
            structural_parameters=np.hstack(parts)
        ),
    )


def estimate_with_lookups(likelihood: Likelihood, table: WeightTable) -> PointEstimate:
    """Return the mode under the default priors, with all effects and qualities integrated out."""
    design = likelihood.design
    assert design.lookups is not None
    item_count = len(design.lookups.axes.items)
    if item_count:  # the estimator repacks the likelihood
        likelihood = replace(likelihood, design=_append_quality_block(design))
    effects = GroupEffectEstimator(likelihood)
    objective = _TableObjective(effects.likelihood, table)
    prior_precision = objective.inner.prior_precision
    theta: FloatArray = np.zeros(len(prior_precision))

    def compute_factor() -> FloatArray:
        return compute_covariance_factor(
            compute_observed_information(objective, theta), PRIOR_SD**-2
        )

    def refit(likelihood: Likelihood) -> ModelOptimum:
        nonlocal theta
        objective.likelihood = likelihood
        if len(theta):
            theta = run_lbfgs(objective, theta, preconditioner=preconditioner, tolerance=1e-3)[0]
        return to_model_optimum(objective, theta)

    preconditioner = compute_factor()
    effects.alternate(refit)
    parameters = objective.to_likelihood_parameters(theta)
    loglik = float(effects.likelihood.compute_group_loglik(parameters).sum())
    result = OptimizationResult(theta, loglik, compute_factor(), None, ())
    point = result.to_point_estimate(
        "maximum likelihood, with weak priors",
        lambda theta: objective.inner.to_params(theta) | {_THETA_NAME: theta},
        parameters,
        (),
    )
    point = effects.complete(point, ParameterExpansion.from_objective(objective, result))

    # Without the prior's information, a parameter that only it determines would have no variance.
    assert point.se and point.covariance_factor and point.effect_score_products
    del point.params[_THETA_NAME], point.se[_THETA_NAME]
    theta_factor = point.covariance_factor.pop(_THETA_NAME)
    for products in point.effect_score_products.values():
        products += (theta_factor.T * prior_precision) @ theta_factor
    return _split_quality_block(point, item_count) if item_count else point
