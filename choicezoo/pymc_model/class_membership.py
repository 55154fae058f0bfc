"""Declare the membership probabilities of segments and of subsets of tastes."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from choicezoo.estimation.multi_taste.subset_em import (
    compute_subset_weights,
    convert_share_to_membership,
)
from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.parameters.class_membership import MembershipModel
from choicezoo.pymc_model.context import ModelBuildContext
from choicezoo.pymc_model.documented_variables import (
    CONSTRAINT_TOLERANCE,
    InverseOp,
    declare_summary,
    raise_if,
)
from choicezoo.utils.typing import FloatArray

_MEMBERSHIP_COEF_PRIOR_SD = 1.5  # of each standardized coefficient, on the logit scale


def declare_membership_log_weights(
    context: ModelBuildContext, membership: MembershipModel, component_dim: str
) -> Tensor:
    """Add the membership regression to the current model.

    Return the log weights (person, component), where a component is a segment or a taste subset.
    """
    name = "membership_coef_standard"
    dims = ("membership_term", component_dim)
    prior_sd = context.priors.get("membership_coef", _MEMBERSHIP_COEF_PRIOR_SD)
    pilot_coef = context.get_pilot_value("logits")
    if membership.exclusive:  # an offset common to all segments cancels in the softmax
        variable = pm.ZeroSumNormal(name, prior_sd, dims=dims)
        if pilot_coef is not None:
            pilot_coef = pilot_coef - pilot_coef.mean(axis=0)
    else:
        variable = pm.Normal(name, 0, prior_sd, dims=dims)
    context.set_initial_value(variable, None if pilot_coef is None else pilot_coef.T)

    standardized_coef = variable.T
    standardized_covariates = context.as_data_tensor(membership.regressors)
    to_user_units = context.as_data_tensor(membership.unstandardization_matrix)
    params = membership.to_params(standardized_coef, pt, standardized_covariates, to_user_units)
    coef = context.declare_documented_variable(
        "membership_coef", params.pop("membership_coef"), dims[::-1]
    )

    covariates = context.choice_design.person_covariates.membership
    if context.is_public:
        log_weight = membership.compute_log_weights(coef, pt, covariates)
        summaries = membership.to_params(coef, pt, context.design.person_covariates.membership)
        remedy = "It is an average over persons. Set 'membership_coef'."
        for summary_name in params:
            log_weight = declare_summary(
                summary_name, summaries[summary_name], (component_dim,), log_weight, remedy
            )
    else:
        log_weight = membership.compute_log_weights(standardized_coef, pt, standardized_covariates)
        for summary_name, value in params.items():
            pm.Deterministic(summary_name, value, dims=component_dim)
    return pt.specify_shape(log_weight, (len(covariates), len(membership.component_indicators)))


def compute_segment_log_weights(context: ModelBuildContext, share: Tensor) -> Tensor:
    """Return the log weights (1, segment) from the variable `share`."""
    if context.is_public:
        is_invalid = (share < 0) | (abs(share.sum() - 1) > CONSTRAINT_TOLERANCE)
        share = raise_if(is_invalid, "share must be at least 0 and sum to 1.", share)
    return pt.log(share)[None]


def declare_taste_share(context: ModelBuildContext, membership: Tensor) -> Tensor:
    """Add `share` as a function of `membership`, and return the log weights (1, subset)."""
    if context.is_public:
        is_invalid = (membership < 0) | (membership > 1)
        membership = raise_if(is_invalid, "membership must lie between 0 and 1.", membership)

    log_weight, default_share = compute_subset_weights(membership, pt)
    share = pm.Deterministic("share", default_share, dims="taste")
    if context.is_public:  # the user may replace `share`, so the weights must depend on it
        inverse = InverseOp(lambda value: compute_subset_weights(value)[1], _invert_taste_share)
        log_weight = compute_subset_weights(inverse(share, default_share, membership), pt)[0]
    return log_weight[None]


def _invert_taste_share(share: FloatArray) -> FloatArray:
    """Return the `membership` probabilities that produce `share`."""
    if (
        (share < 0).any()
        or (share > 1 + CONSTRAINT_TOLERANCE).any()
        or share.sum() < 1 - CONSTRAINT_TOLERANCE
    ):
        raise ValueError(
            "Every person holds at least one taste, so share must lie between 0 and 1 and sum to "
            f"at least 1, but it is {share}."
        )
    return np.asarray(convert_share_to_membership(share))
