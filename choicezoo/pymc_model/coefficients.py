"""Declare the coefficients' means, standard deviations, correlations and covariate effects.

Each random coefficient is a transform of a latent normal. The default priors are stated in units of
utility for every transform, so they do not depend on the unit of money. User priors are stated on
the documented variables, such as `coef` and `coef_sd`.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from choicezoo.design.scaling import PRIOR_SD
from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.parameters.coefficient_transform import CoefficientTransform, replace_columns
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.pymc_model.context import (
    CORRELATION_CHOLESKY_NAME,
    ModelBuildContext,
    add_coordinate,
    get_dim_sizes,
)
from choicezoo.pymc_model.documented_variables import CONSTRAINT_TOLERANCE, InverseOp, raise_if
from choicezoo.pymc_model.factor_covariance import FactorStructure, declare_factor_structure
from choicezoo.pymc_model.person_coefficients import (
    PERSON_COEF_NAME,
    PERSON_NORMAL_NAME,
    declare_person_normals,
    simulate_normals,
)
from choicezoo.pymc_model.person_factors import declare_person_factor_normals
from choicezoo.pymc_model.survey_weights import SimulatedPersons
from choicezoo.pymc_model.transforms import declare_correlation_cholesky
from choicezoo.utils.typing import FloatArray, IntArray

# Scales of the default priors, in units of utility.
_SD_PRIOR_SCALE = 2.5  # of each standard deviation's half-normal prior
_COVARIATE_EFFECT_PRIOR_SD = 1.5  # of the effect of one standard deviation of a covariate
# The normal prior on the log of a lognormal term's median effect.
_LOG_MEDIAN_PRIOR_MEAN = -0.5
_LOG_MEDIAN_PRIOR_SD = 1.5
_MIN_INITIAL_STANDARDIZED_SD = 0.1

_SURVEY_DRAW_COUNT = 8  # importance draws per person, under survey weights


def declare_coefficients(context: ModelBuildContext, spec: RandomCoefficientSpec) -> Tensor:
    """Add the variables to the current model, and return coefficients (person, component, term).

    The person axis has length 1 if no coefficient is random.
    """
    transform = spec.transform
    declared_coef = (
        None if transform.is_identity else _declare_unwhitened_coefficients(context, spec)
    )
    central_coef = context.declare_whitened_coefficients(
        spec.component_dims, declared_coef=declared_coef
    )
    normal_mean = transform.to_latent_mean(central_coef, pt)

    if not len(spec.random_indices):
        coef = context.declare_documented_variable(
            "coef", normal_mean, (*spec.component_dims, "term")
        )
        return pt.atleast_3d(
            transform.to_central_coefficients(coef, pt) if context.is_public else central_coef
        )

    unit_scale = transform.compute_latent_unit(
        central_coef, context.as_data_tensor(context.design.term_scale)
    )
    factors = None if spec.rank is None else declare_factor_structure(context, spec)
    normal_sd = _declare_standard_deviations(context, spec, unit_scale, factors)
    return declare_person_coefficients(
        context, spec, normal_mean, normal_sd, unit_scale, factors=factors
    )


def declare_person_coefficients(
    context: ModelBuildContext,
    spec: RandomCoefficientSpec,
    normal_mean: Tensor,
    normal_sd: Tensor,
    unit_scale: Tensor,
    survey_draw_count: int = _SURVEY_DRAW_COUNT,
    *,
    factors: FactorStructure | None = None,
) -> Tensor:
    """Add the individual-level variables, and return the coefficients (person, component, term).

    `normal_mean` and `normal_sd` are the latent normals' moments. `unit_scale` is the change in
    each latent normal that corresponds to about one unit of utility. `survey_draw_count` is the
    number of importance draws per person under survey weights. `factors` give the correlations of a
    low-rank covariance.
    """
    transform = spec.transform
    terms = context.design.terms
    is_all_random = len(spec.random_indices) == len(terms)

    def select_random_terms(values: Tensor) -> Tensor:
        return values if is_all_random or values is None else values[..., spec.random_indices]

    prior_mean_derivative = transform.compute_mean_derivative(normal_mean, normal_sd, pt)
    normal_mean, normal_sd = _declare_moments(context, spec, normal_mean, normal_sd)
    if is_all_random:
        term_dim = "term"
    else:
        term_dim = add_coordinate("random_term", (terms[index] for index in spec.random_indices))
    correlation_cholesky = _declare_correlations(context, spec, factors)
    mean_derivative = transform.compute_mean_derivative(normal_mean, normal_sd, pt)
    mean_offset = _declare_covariate_effects(
        context, spec, unit_scale, prior_mean_derivative, mean_derivative
    )

    name = PERSON_COEF_NAME if transform.is_identity else PERSON_NORMAL_NAME
    if not context.choice_design.persons.equals(context.design.persons):
        name = f"new_{name}"  # PyMC would match a trace's persons by index, and not by id
    random_sd = select_random_terms(normal_sd)
    dims = ("person", *spec.component_dims, term_dim)
    if factors is not None and context.pilot is not None and context.pilot.projection is not None:
        random_normals = declare_person_factor_normals(
            name,
            select_random_terms(normal_mean if mean_offset is None else normal_mean + mean_offset),
            random_sd * factors.unique_sd,
            random_sd[:, None] * factors.loadings,
            dims,
            context.pilot,
        )
    else:
        is_correlated = correlation_cholesky is not None
        random_normals = declare_person_normals(
            name,
            select_random_terms(normal_mean),
            random_sd[..., None] * correlation_cholesky if is_correlated else random_sd,
            dims,
            mean_offset=select_random_terms(mean_offset),
            is_correlated=is_correlated,
            laplace_approximations=context.laplace_approximations,
        )

    if mean_offset is not None:
        normal_mean = normal_mean + (mean_offset if spec.component_dims else mean_offset[:, None])
    component_count = get_dim_sizes(spec.component_dims)[0] if spec.component_dims else 1

    def transform_normals(normals: Tensor, *batch_shape: int) -> Tensor:
        if not is_all_random:
            shape = (*batch_shape, len(context.choice_design.persons), component_count, len(terms))
            normals = pt.broadcast_to(normal_mean, shape)[..., spec.random_indices].set(normals)
        return transform.to_coefficients(normals, normal_mean, normal_sd, pt)

    if context.design.has_survey_weights and context.laplace_approximations is not None:
        simulated_normals, log_weight = simulate_normals(name, survey_draw_count)
        simulated_coef = transform_normals(simulated_normals, survey_draw_count)
        context.simulated_persons = SimulatedPersons(simulated_coef, log_weight, survey_draw_count)
    return transform_normals(random_normals)


def _declare_moments(
    context: ModelBuildContext, spec: RandomCoefficientSpec, normal_mean: Tensor, normal_sd: Tensor
) -> tuple[Tensor, Tensor]:
    """Add `coef` and `coef_sd`, then `normal_mean` and `normal_sd` as functions of them.

    Return the latent normals' means and standard deviations. In a public model, they are computed
    from the documented variables.
    """
    skewed_indices = spec.transform.skewed_indices
    moments = spec.compute_moment_params(normal_mean, normal_sd, pt)
    mean = context.declare_documented_variable(
        "coef", moments["coef"], (*spec.component_dims, "term")
    )
    sd = context.declare_documented_variable(
        "coef_sd", moments["coef_sd"], (*spec.component_dims, "term")
    )

    if len(skewed_indices):
        skewed_moments = (moments["normal_mean"], moments["normal_sd"])
        if context.is_public:
            inverse = _make_moments_inverse(context, spec.transform)
            skewed_moments = inverse(
                pt.stack((mean, sd))[..., skewed_indices],
                pt.stack((moments["coef"], moments["coef_sd"]))[..., skewed_indices],
                pt.stack((normal_mean, normal_sd))[..., skewed_indices],
            )
        dims = (*spec.component_dims, "skewed_term")
        skewed_mean = pm.Deterministic("normal_mean", skewed_moments[0], dims=dims)
        skewed_sd = pm.Deterministic("normal_sd", skewed_moments[1], dims=dims)
        mean = replace_columns(mean, skewed_indices, skewed_mean)
        sd = replace_columns(sd, skewed_indices, skewed_sd)
    if not context.is_public:
        return normal_mean, normal_sd

    is_fixed = ~np.isin(range(len(context.design.terms)), spec.random_indices)
    message = "coef_sd and normal_sd must be at least 0, and 0 for terms that are not in random=."
    return mean, raise_if((sd < 0) | (is_fixed & (sd > 0)), message, sd)


def _make_moments_inverse(context: ModelBuildContext, transform: CoefficientTransform) -> InverseOp:
    """Return the Op from the skewed terms' stacked (coef, coef_sd) to their normals' moments."""
    distributions = {
        context.design.terms[index]: transform.families[index] for index in transform.skewed_indices
    }
    skewed_transform = CoefficientTransform(tuple(distributions.values()))

    def compute_moments(normal_moments: FloatArray) -> FloatArray:
        return np.array(skewed_transform.to_natural_moments(*normal_moments))

    def invert_moments(moments: FloatArray) -> FloatArray:
        mean, sd = moments
        if (mean * skewed_transform.sign <= 0).any() or (sd < 0).any():
            raise ValueError(
                f"For the terms {distributions}, coef must have the family's sign and coef_sd must "
                f"be at least 0, but coef is {mean} and coef_sd is {sd}."
            )
        return np.array(skewed_transform.to_latent_moments(mean, sd))

    return InverseOp(compute_moments, invert_moments)


def _group_by_skewness(
    transform: CoefficientTransform, term_indices: IntArray
) -> dict[bool, IntArray]:
    """Split `term_indices` by whether the term's mixing distribution is skewed."""
    is_skewed = np.isin(term_indices, transform.skewed_indices)
    return {False: term_indices[~is_skewed], True: term_indices[is_skewed]}


def _declare_user_means(
    context: ModelBuildContext, spec: RandomCoefficientSpec
) -> dict[int, Tensor]:
    """Add the latent normals' means that have a user prior, and return them by term index."""
    transform = spec.transform
    terms = context.design.terms
    pilot_coef = context.get_pilot_value("coef")
    standard_errors = context.pilot_standard_errors
    pilot_mean = None
    if pilot_coef is not None and standard_errors is not None:
        # Convert both to the scale of the latent normals, using the delta method.
        pilot_mean = transform.to_latent_mean(pilot_coef)
        standard_errors = replace_columns(
            standard_errors / abs(transform.get_utility_per_unit(pilot_coef)),
            transform.lognormal_indices,
            (standard_errors / abs(pilot_coef))[..., transform.lognormal_indices],
        )

    user_means: dict[int, Tensor] = {}
    for is_skewed, term_indices in _group_by_skewness(transform, np.arange(len(terms))).items():
        _, variables = context.declare_user_priors(
            "normal_mean" if is_skewed else "coef",
            [terms[index] for index in term_indices],
            spec.component_dims,
            None if pilot_mean is None else pilot_mean[..., term_indices],
            None if standard_errors is None else standard_errors[..., term_indices],
        )
        user_means |= {int(term_indices[index]): variable for index, variable in variables.items()}
    return user_means


def _declare_unwhitened_coefficients(
    context: ModelBuildContext, spec: RandomCoefficientSpec
) -> dict[int, Tensor]:
    """Add the central coefficients that are excluded from whitening, and return them by term index.

    Those are the coefficients with a user prior, the lognormal ones and, in WTP space, the price
    coefficient, since the others are stated in its units.
    """
    transform = spec.transform
    design = context.design
    price_index = transform.price_index
    user_means = _declare_user_means(context, spec)

    pilot_coef = context.get_pilot_value("coef")
    scaled_pilot_coef = None if pilot_coef is None else pilot_coef * design.term_scale
    term_scale = context.as_data_tensor(design.term_scale)
    coef_by_index = {}

    lognormal_indices = np.setdiff1d(transform.lognormal_indices, list(user_means)).astype(int)
    if len(lognormal_indices):
        dim = add_coordinate("lognormal_term", (design.terms[index] for index in lognormal_indices))
        log_median = pm.Normal(
            "normal_mean_standard",
            _LOG_MEDIAN_PRIOR_MEAN,
            _LOG_MEDIAN_PRIOR_SD,
            dims=(*spec.component_dims, dim),
        )
        if scaled_pilot_coef is not None:
            context.set_initial_value(
                log_median, np.log(abs(scaled_pilot_coef[..., lognormal_indices]))
            )
        context.unjittered_variables.append(log_median.name)
        coef_by_index = {
            int(index): transform.sign[index] * pt.exp(log_median[..., j]) / term_scale[index]
            for j, index in enumerate(lognormal_indices)
        }

    if price_index is not None and price_index not in coef_by_index | user_means:
        scaled_price_coef = pm.Normal(
            "coef_price_standard", 0, PRIOR_SD, dims=spec.component_dims or None
        )
        context.unjittered_variables.append(scaled_price_coef.name)
        if scaled_pilot_coef is not None:
            context.set_initial_value(scaled_price_coef, scaled_pilot_coef[..., price_index])
        coef_by_index[price_index] = scaled_price_coef / term_scale[price_index]

    # The price comes first, since its coefficient converts the others from WTP to utility.
    for index in sorted(user_means, key=lambda index: index != price_index):
        coef = user_means[index]
        if index in transform.lognormal_indices:
            coef = transform.sign[index] * pt.exp(coef)
        if price_index is not None and index != price_index:
            coef = -coef_by_index[price_index] * coef
        coef_by_index[index] = coef
    return coef_by_index


def _declare_standard_deviations(
    context: ModelBuildContext,
    spec: RandomCoefficientSpec,
    unit_scale: Tensor,
    factors: FactorStructure | None,
) -> Tensor:
    """Add and return the latent normals' standard deviations, which are 0 for the fixed terms.

    `factors` determine those that have no user prior.
    """
    design = context.design
    initial_sd = context.get_pilot_value("coef_sd")
    initial_standardized_sd = None
    if initial_sd is not None:
        pilot_unit_scale = spec.transform.compute_latent_unit(
            context.get_pilot_value("coef"), design.term_scale
        )
        initial_standardized_sd = np.maximum(
            initial_sd / pilot_unit_scale, _MIN_INITIAL_STANDARDIZED_SD
        )
        initial_sd = initial_standardized_sd * pilot_unit_scale

    def declare_group(is_skewed: bool, term_indices: IntArray) -> Tensor:
        name = "normal_sd" if is_skewed else "coef_sd"
        labels = [design.terms[index] for index in term_indices]

        def declare_default(label_indices: IntArray) -> Tensor:
            default_indices = term_indices[label_indices]
            if factors is not None:
                total_sd = factors.total_sd[np.searchsorted(spec.random_indices, default_indices)]
                return total_sd * unit_scale[default_indices]

            dim = add_coordinate(
                "normal_spread" if is_skewed else "spread",
                (labels[index] for index in label_indices),
            )
            variable = pm.HalfNormal(
                f"{name}_standard", _SD_PRIOR_SCALE, dims=(*spec.component_dims, dim)
            )
            if initial_standardized_sd is not None:
                context.set_initial_value(variable, initial_standardized_sd[..., default_indices])
            if len(default_indices) == len(design.terms):
                return variable * unit_scale
            return variable * unit_scale[..., default_indices]

        initial_values = None if initial_sd is None else initial_sd[..., term_indices]
        return context.declare_vector(
            name, labels, initial_values, declare_default, spec.component_dims
        )

    normal_sd = pt.zeros((*get_dim_sizes(spec.component_dims), len(design.terms)))
    for is_skewed, term_indices in _group_by_skewness(spec.transform, spec.random_indices).items():
        if not len(term_indices):
            continue
        group_sd = declare_group(is_skewed, term_indices)
        if len(term_indices) == len(design.terms):
            normal_sd = group_sd
        else:
            normal_sd = replace_columns(normal_sd, term_indices, group_sd)
    return normal_sd


def _declare_correlations(
    context: ModelBuildContext, spec: RandomCoefficientSpec, factors: FactorStructure | None
) -> Tensor | None:
    """Add `coef_corr`, and return the Cholesky factor of the random terms' latent correlation.

    None means that the latent normals are independent.
    """
    correlated_indices = spec.correlated_indices
    if correlated_indices is None:
        return None

    terms = context.design.terms
    correlated_count = len(correlated_indices)
    indices_in_random = np.searchsorted(spec.random_indices, correlated_indices)
    component_shape = get_dim_sizes(spec.component_dims)

    def make_identity(size: int) -> FloatArray:
        return np.tile(np.eye(size), (*component_shape, 1, 1))

    def embed_in_identity(size: int, indices: IntArray, block: Tensor) -> Tensor:
        if len(indices) == size:
            return block
        return pt.as_tensor(make_identity(size))[..., indices[:, None], indices].set(block)

    random_cholesky = None
    correlation = pt.as_tensor(make_identity(len(terms)))
    if factors is not None:
        random_correlation = factors.compute_correlation()
        correlation = embed_in_identity(len(terms), spec.random_indices, random_correlation)
        random_cholesky = pt.linalg.cholesky(random_correlation)
    elif correlated_count > 1:
        if correlated_count == len(terms):
            term_dim = "term"
        else:
            term_dim = add_coordinate("joint", (terms[index] for index in correlated_indices))
        cholesky = declare_correlation_cholesky(
            CORRELATION_CHOLESKY_NAME,
            correlated_count,
            context.correlation_eta,
            dims=(
                *spec.component_dims,
                term_dim,
                add_coordinate("factor", range(correlated_count)),
            ),
            # Without an initial value, PyMC compiles LKJ's random sampler to infer its shape.
            initval=make_identity(correlated_count) if context.pilot else None,
        )
        correlated_block = (cholesky[..., None, :] * cholesky[..., None, :, :]).sum(axis=-1)
        correlation = embed_in_identity(len(terms), correlated_indices, correlated_block)
        random_cholesky = embed_in_identity(len(spec.random_indices), indices_in_random, cholesky)

    signs = spec.transform.correlation_signs
    coef_corr = context.declare_documented_variable(
        "coef_corr", signs * correlation, (*spec.component_dims, "term", "term_2")
    )
    if not context.is_public:
        return random_cholesky

    # The user may replace `coef_corr`, so factorize it and validate it.
    cholesky = pt.linalg.cholesky(
        (signs * coef_corr)[..., correlated_indices[:, None], correlated_indices]
    )
    identity = np.eye(len(terms))
    is_correlated = np.isin(range(len(terms)), correlated_indices)
    is_free = np.outer(is_correlated, is_correlated) & (identity == 0)
    expected = pt.where(is_free, coef_corr.mT, identity)
    is_replaced = (abs(signs * coef_corr - correlation) > CONSTRAINT_TOLERANCE).any()
    is_invalid = (abs(coef_corr - expected) > CONSTRAINT_TOLERANCE) | (
        is_replaced & pt.isnan(cholesky).any()
    )
    message = (
        "coef_corr must be a positive definite correlation matrix, with correlations of 0 for "
        "fixed, uniform and triangular terms."
    )
    random_cholesky = embed_in_identity(len(spec.random_indices), indices_in_random, cholesky)
    return raise_if(is_invalid, message, random_cholesky)


def _declare_covariate_effects(
    context: ModelBuildContext,
    spec: RandomCoefficientSpec,
    unit_scale: Tensor,
    prior_mean_derivative: Tensor,
    mean_derivative: Tensor,
) -> Tensor | None:
    """Add `coef_shift`, and return the offset that person covariates add to the normals' means.

    The offset has shape (person, *component_dims, term), or is None without covariates. Both
    derivatives are of a coefficient's mean with respect to its latent normal's mean.
    `prior_mean_derivative` depends on the standardized variables, and `mean_derivative` on the
    documented ones.
    """
    if not spec.covariate_mask.any():
        return None

    design = context.design
    term_indices, covariate_indices = np.nonzero(spec.covariate_mask)
    covariate_sd = design.person_covariates.covariate_sd[covariate_indices]
    dims = (*spec.component_dims, add_coordinate("shift", range(len(term_indices))))
    prior_sd = context.priors.get("coef_shift", _COVARIATE_EFFECT_PRIOR_SD)
    standardized = pm.Normal("coef_shift_standard", 0, prior_sd, dims=dims)

    pilot_effects = context.get_pilot_value("coef_shift")
    if pilot_effects is not None:
        pilot_unit_scale = spec.transform.compute_latent_unit(
            context.get_pilot_value("coef"), design.term_scale
        )
        effects_per_sd = pilot_effects[..., term_indices, covariate_indices] * covariate_sd
        context.set_initial_value(
            standardized, effects_per_sd / pilot_unit_scale[..., term_indices]
        )
        context.unjittered_variables.append(standardized.name)

    free_effects = (
        standardized * unit_scale[..., term_indices] / context.as_data_tensor(covariate_sd)
    )
    effects = pt.zeros((*get_dim_sizes(spec.component_dims), *spec.covariate_mask.shape))
    effects = effects[..., term_indices, covariate_indices].set(free_effects)
    coef_shift = context.declare_documented_variable(
        "coef_shift",
        prior_mean_derivative[..., None] * effects,
        (*spec.component_dims, "term", "covariate"),
    )
    if context.is_public:
        effects = coef_shift / mean_derivative[..., None]

    broadcast_axes = tuple(range(1, len(spec.component_dims) + 2))  # the component and term axes
    covariates = np.expand_dims(context.choice_design.person_covariates.covariates, broadcast_axes)
    return (context.as_data_tensor(covariates) * effects).sum(axis=-1)
