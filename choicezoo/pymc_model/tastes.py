"""Declare the tastes' mean coefficients, and the persons' deviations from them."""

from collections.abc import Mapping

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from choicezoo.design.design_matrix import INTERCEPT
from choicezoo.design.scaling import PRIOR_SD, compute_standardization_matrix
from choicezoo.likelihood.numba.ops import Tensor
from choicezoo.parameters import shared_deviations as shared
from choicezoo.pymc_model.context import ModelBuildContext, add_coordinate
from choicezoo.pymc_model.person_coefficients import PERSON_NOISE_NAME, TASTE_NOISE_NAME
from choicezoo.pymc_model.transforms import LocationScaleTransform, declare_standard_deviation
from choicezoo.utils.typing import FloatArray, IntArray

_MIN_INITIAL_SD = 0.02  # in units of utility, and the point below which NUTS samples a log SD


def declare_taste_means(context: ModelBuildContext, has_shared_deviations: bool) -> Tensor:
    """Declare the mean coefficients of the tastes, with shape (taste, term).

    The default prior is Student-t with a learned scale, since a taste has large coefficients on a
    few terms and small ones on most. With shared deviations it is normal, and the tastes'
    average utilities are pooled: the data do not say how far a taste is below the maximum.
    """
    design = context.design
    pilot_coef = context.get_pilot_value("coef")
    intercept_index = design.terms.index(INTERCEPT) if INTERCEPT in design.terms else -1
    if has_shared_deviations:
        basis = shared.compute_effect_basis(design)
        level_sd = shared.LEVEL_SD
    else:
        basis = compute_standardization_matrix(design)
        level_sd = PRIOR_SD

    def create_default_prior(term_indices: IntArray, shape: tuple[int, ...]) -> Tensor:
        scale = pm.LogNormal("coef_scale", np.log(shared.COEF_SCALE_MEDIAN), 1)
        context.hierarchical_variables.append("coef_standard")
        if pilot_coef is not None:
            initial_scale = np.median(abs(pilot_coef @ basis[term_indices].T)) + 0.01
            context.set_initial_value(scale, context.get_pilot_value("coef_scale") or initial_scale)

        is_level = term_indices == intercept_index
        sigma = pt.where(is_level, level_sd, scale)
        if not has_shared_deviations:
            return pm.StudentT.dist(3, sigma=sigma, shape=shape)
        if not is_level.any():
            return pm.Normal.dist(0, sigma, shape=shape)

        mean_level = pm.Normal("coef_level_mean", 0, PRIOR_SD)
        if pilot_coef is not None:
            context.set_initial_value(mean_level, pilot_coef.mean(axis=0) @ basis[intercept_index])
        return pm.Normal.dist(is_level * mean_level, sigma, shape=shape)

    if intercept_index < 0 or design.has_zero_utility_option:
        return context.declare_whitened_coefficients(
            ("taste",), basis=basis, make_prior=create_default_prior
        )

    # Without a zero-utility option, a shift common to all tastes' intercepts cancels.
    user_priors = context.priors.get("coef", {})
    if not isinstance(user_priors, Mapping) or INTERCEPT in user_priors:
        raise ValueError(
            "On choice sets the tastes' intercepts add up to 0, so they take no custom prior. "
            "Give priors['coef'] as a dict by term, without 'Intercept'."
        )

    mean_utility = pm.ZeroSumNormal("coef_level", level_sd, dims="taste")
    context.unjittered_variables.append(mean_utility.name)
    if pilot_coef is not None:
        centered_coef = pilot_coef - pilot_coef.mean(axis=0)
        context.set_initial_value(mean_utility, centered_coef @ basis[intercept_index])
    coef = context.declare_whitened_coefficients(
        ("taste",),
        basis=basis,
        make_prior=create_default_prior,
        declared_standardized={intercept_index: mean_utility},
    )
    return coef[:, intercept_index].inc(-coef[:, intercept_index].mean())


def declare_taste_sds(context: ModelBuildContext) -> Tensor:
    """Declare the standard deviations of deviations by taste, with shape (taste, term)."""
    design = context.design
    pilot_sd = context.get_pilot_value("coef_sd")

    def declare_default_prior(term_indices: IntArray) -> Tensor:
        return _declare_pooled_sds(context, term_indices, design.term_scale, ("taste",))

    return context.declare_vector(
        "coef_sd", design.terms, pilot_sd, declare_default_prior, ("taste",)
    )


def _declare_pooled_sds(
    context: ModelBuildContext,
    term_indices: IntArray,
    term_scale: FloatArray,
    component_dims: tuple[str, ...],
) -> Tensor:
    """Declare one overall SD times lognormal deviations, for `term_indices`.

    Independent priors would inflate all of the standard deviations.
    """
    overall_sd = declare_standard_deviation(
        "coef_sd_overall", shared.SD_PRIOR_SCALE, linear_threshold=_MIN_INITIAL_SD
    )
    pilot_sd = context.get_pilot_value("coef_sd")
    if pilot_sd is not None:
        initial_sd = np.sqrt(np.mean((pilot_sd * term_scale)[..., term_indices] ** 2))
        context.set_initial_value(overall_sd, max(initial_sd, _MIN_INITIAL_SD))

    labels = (context.design.terms[index] for index in term_indices)
    deviation = pm.Normal(
        "coef_sd_deviation", dims=(*component_dims, add_coordinate("spread", labels))
    )
    context.hierarchical_variables.append(deviation.name)
    multiplier = pt.exp(shared.LOG_SD_SCALE * (deviation - deviation.mean()))
    return overall_sd * multiplier / context.as_data_tensor(term_scale[term_indices])


def declare_shared_deviations(context: ModelBuildContext) -> tuple[Tensor, Tensor]:
    """Declare each person's deviation (person, term) and their tastes' intercepts (person, taste).

    Both are non-centered, since a person's choices say little about most of them.
    """
    model = pm.modelcontext(None)
    design = context.design
    # PyMC would match a trace's persons by index, and not by id.
    prefix = "" if context.choice_design.persons.equals(design.persons) else "new_"
    sd = context.declare_documented_variable("coef_sd", _declare_shared_sds(context), ("term",))
    noise = _declare_noise(context, prefix + PERSON_NOISE_NAME, "term", sd)
    context.set_initial_value(noise, context.get_pilot_value("person_noise"))

    shape = (len(model.coords["person"]), len(model.coords["taste"]))
    if shape[1] == 1:
        return noise * sd, pt.zeros(shape)
    name = shared.TASTE_SD.name
    if INTERCEPT not in design.terms:
        if name in context.priors:
            raise ValueError(
                f"priors[{name!r}] has no effect, since the utility has no intercept. Omit it."
            )
        return noise * sd, pt.zeros(shape) * context.declare_documented_variable(
            name, pt.zeros(()), ()
        )

    taste_sd = _declare_scalar_sd(
        context, name, shared.TASTE_SD_PRIOR_SCALE, context.get_pilot_value(name)
    )
    taste_noise = _declare_noise(context, prefix + TASTE_NOISE_NAME, "taste", taste_sd)
    return noise * sd, taste_noise * taste_sd


def _declare_noise(context: ModelBuildContext, name: str, dim: str, sd: Tensor) -> Tensor:
    """Declare standard normal noise (person, `dim`), which the likelihood multiplies by `sd`.

    The posterior of the noise moves and narrows as `sd` grows. NUTS samples it standardized by the
    pilot's approximation to that, so that it can change `sd` without moving every person.
    """
    context.hierarchical_variables.append(name)
    precision = context.get_pilot_value(f"{name}_precision")
    linear_term = context.get_pilot_value(f"{name}_linear_term")
    if precision is None or linear_term is None:
        return pm.Normal(name, dims=("person", dim))

    variance = 1 / (1 + context.as_data_tensor(precision) * sd**2)
    return pm.CustomDist(
        name,
        context.as_data_tensor(linear_term) * (sd * variance),
        pt.sqrt(variance),
        logp=_compute_noise_log_density,
        dims=("person", dim),
        default_transform=LocationScaleTransform(),
    )


def _compute_noise_log_density(value: Tensor, *transform_parameters: Tensor) -> Tensor:
    return -(value**2 + np.log(2 * np.pi)) / 2


def _declare_shared_sds(context: ModelBuildContext) -> Tensor:
    """Declare the standard deviations (term,). That of the intercept is not pooled."""
    design = context.design
    pilot_sd = context.get_pilot_value("coef_sd")
    term_scale = np.diag(shared.compute_effect_basis(design))

    def declare_default_prior(term_indices: IntArray) -> Tensor:
        is_intercept = np.array(design.terms)[term_indices] == INTERCEPT
        sd = pt.zeros(len(term_indices))
        if not is_intercept.all():
            pooled_sd = _declare_pooled_sds(context, term_indices[~is_intercept], term_scale, ())
            sd = sd[np.flatnonzero(~is_intercept)].set(pooled_sd)
        if is_intercept.any() and design.has_zero_utility_option:
            initial_sd = None if pilot_sd is None else pilot_sd[term_indices[is_intercept][0]]
            intercept_sd = _declare_scalar_sd(
                context, "coef_sd_intercept", shared.SD_PRIOR_SCALE, initial_sd
            )
            sd = sd[int(is_intercept.argmax())].set(intercept_sd)
        return sd

    return context.declare_vector("coef_sd", design.terms, pilot_sd, declare_default_prior)


def _declare_scalar_sd(
    context: ModelBuildContext, name: str, scale: float, initial_value: FloatArray | None
) -> Tensor:
    """Declare a standard deviation, whose default prior is half-normal with this `scale`."""
    if name in context.priors:
        return context.declare_user_prior(name, context.priors[name], (), initial_value)
    variable = declare_standard_deviation(name, scale, linear_threshold=_MIN_INITIAL_SD)
    return context.set_initial_value(variable, initial_value)
