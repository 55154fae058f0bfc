"""Mean-field variational inference for tastes that share each person's deviation.

The subsets of tastes are summed out exactly. Every other variable has an independent normal
approximation, which Adam fits with reparameterization gradients (Kucukelbir et al. 2017). A joint
mode would not serve, because a person has more coefficients than positive responses.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, log_softmax

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.scaling import PRIOR_SD
from choicezoo.likelihood.catalog.factored import FactoredLikelihood, FactoredParameters
from choicezoo.parameters import shared_deviations as prior
from choicezoo.parameters.group_effects import GROUP_SD_PRIOR_SCALE
from choicezoo.utils.ragged import sizes_to_offsets
from choicezoo.utils.typing import FloatArray

_INITIAL_SD = 0.25  # of the deviations and the group effects, in units of utility
_INITIAL_POPULATION_ERROR = 0.03  # the initial SD of a population variable's approximation
_INITIAL_PERSON_ERROR = 0.7  # and that of a person's standardized noise
_MEMBERSHIP_LOGIT_SD = 1.14  # that of a Beta(2, 2) variable's logit
_MOMENTUM_DECAY = 0.8
_SCALE_DECAY = 0.98


class Variables(NamedTuple):
    """Views of one flat vector of unconstrained variables, in units of utility."""

    common_effect: FloatArray  # (term,), the tastes' mean of the standardized coefficients
    contrast: FloatArray  # (taste, term), which is centered over the tastes before use
    log_coef_scale: FloatArray  # (1,)
    membership_logit: FloatArray  # (taste,)
    log_overall_sd: FloatArray  # (1,)
    log_sd: FloatArray  # (term,), of the standardized deviations
    log_taste_sd: FloatArray  # (1,)
    log_group_sd: FloatArray  # (block,)
    level_utility: FloatArray  # (effect,): each group effect plus its level's average utility
    taste_noise: FloatArray  # (person, taste), standard normal a priori
    person_noise: FloatArray  # (person, term), standard normal a priori


@dataclass(frozen=True, eq=False)
class Approximation:
    """Independent normals for the flat variables, and their evidence lower bound (ELBO)."""

    mean: FloatArray
    log_sd: FloatArray
    elbo: float = -np.inf


class SharedDeviationDensity:
    """The log joint density of the model, under nearly its default priors."""

    def __init__(self, factored: FactoredLikelihood, temperature: float) -> None:
        design = factored.likelihood.design
        self.factored = factored
        self.temperature = temperature
        self.subsets = factored.likelihood.subset_membership
        self.is_intercept = factored.is_intercept > 0
        self.basis = prior.compute_effect_basis(design)
        self.inverse_basis = np.linalg.inv(self.basis)
        self.deviation_unit = prior.get_deviation_mask(design) / np.diag(self.basis)

        effects = design.group_effects
        self.effect_blocks = np.zeros(0, int) if effects is None else effects.effect_blocks
        self.block_scale = np.zeros(0) if effects is None else effects.block_scale
        self.level_terms = _compute_level_terms(design) @ self.inverse_basis

        taste_count = self.subsets.shape[1]
        person_count = len(design.persons)
        term_count = len(design.terms)
        self.shapes = [
            *((term_count,), (taste_count, term_count), (1,), (taste_count,)),
            *((1,), (term_count,), (1,), self.block_scale.shape, self.effect_blocks.shape),
            *((person_count, taste_count), (person_count, term_count)),
        ]
        self.offsets = sizes_to_offsets(np.array([prod(shape) for shape in self.shapes]))

    def split_vector(self, vector: FloatArray) -> Variables:
        """Return named views of the flat `vector`."""
        blocks = np.split(vector, self.offsets[1:-1])
        return Variables._make(map(np.reshape, blocks, self.shapes, strict=True))

    def create_start(self, standardized_coef: FloatArray) -> Approximation:
        """Return an initial approximation with these standardized coefficients (taste, term)."""
        mean = np.zeros(self.offsets[-1])
        start = self.split_vector(mean)
        start.common_effect[:] = standardized_coef.mean(axis=0)
        start.contrast[:] = standardized_coef - start.common_effect
        start.log_coef_scale[:] = np.log(prior.COEF_SCALE_MEDIAN)
        start.level_utility[:] = self.level_terms @ start.common_effect
        for log_sd in (start.log_overall_sd, start.log_sd, start.log_taste_sd, start.log_group_sd):
            log_sd[:] = np.log(_INITIAL_SD)

        log_sd = np.full(len(mean), np.log(_INITIAL_POPULATION_ERROR))
        log_sd[self.offsets[-3] :] = np.log(_INITIAL_PERSON_ERROR)
        return Approximation(mean, log_sd)

    def to_parameters(self, variables: Variables) -> FactoredParameters:
        """Return the likelihood's parameters."""
        contrast = variables.contrast - variables.contrast.mean(axis=0)
        effects = variables.level_utility - self.level_terms @ variables.common_effect
        group_parameters = np.append(
            np.exp(variables.log_group_sd) / self.block_scale,
            effects / self.block_scale[self.effect_blocks],
        )
        return FactoredParameters(
            (variables.common_effect + contrast) @ self.inverse_basis.T,
            variables.person_noise * (np.exp(variables.log_sd) * self.deviation_unit),
            variables.taste_noise * (np.exp(variables.log_taste_sd) * self.has_taste_intercepts),
            log_softmax(self.subsets @ variables.membership_logit)[None],
            np.append(self.temperature, group_parameters),
        )

    @property
    def has_taste_intercepts(self) -> bool:
        """Whether a person has an intercept for each of several tastes."""
        return bool(self.is_intercept.any()) and self.subsets.shape[1] > 1

    def compute_log_density(self, vector: FloatArray) -> tuple[float, FloatArray]:
        """Return the log density at the flat `vector`, up to a constant, and its gradient."""
        x = self.split_vector(vector)
        parameters = self.to_parameters(x)
        d_parameters = self.factored.compute_gradient(parameters)
        gradient = np.zeros(len(vector))
        d = self.split_vector(gradient)
        log_density = float(d_parameters.loglik.sum())

        def add_normal(residual: FloatArray, log_sd: FloatArray | float) -> tuple[FloatArray, ...]:
            """Add normal log densities, and return their gradients in both arguments."""
            nonlocal log_density
            z = residual * np.exp(-log_sd)
            log_density -= (z**2 / 2 + log_sd).sum()
            return -z * np.exp(-log_sd), z**2 - 1

        def add_half_normal(log_sd: FloatArray, scale: float) -> FloatArray:
            """Add half-normal log densities on the log scale, and return their gradient."""
            nonlocal log_density
            square = (np.exp(log_sd) / scale) ** 2
            log_density += (log_sd - square / 2).sum()
            return 1 - square

        # The persons.
        noise = vector[self.offsets[-3] :]
        log_density -= float(noise @ noise) / 2
        d.person_noise[:] = d_parameters.person_coef * (np.exp(x.log_sd) * self.deviation_unit)
        d.taste_noise[:] = d_parameters.person_intercept * (
            np.exp(x.log_taste_sd) * self.has_taste_intercepts
        )
        d.log_sd[:] = np.einsum("pd,pd->d", d.person_noise, x.person_noise)
        d.log_taste_sd[:] = np.vdot(d.taste_noise, x.taste_noise)
        gradient[self.offsets[-3] :] -= noise

        # Their standard deviations.
        is_attribute = ~self.is_intercept
        d_log_sd = add_normal(x.log_sd[is_attribute] - x.log_overall_sd, np.log(prior.LOG_SD_SCALE))
        d.log_sd[is_attribute] += d_log_sd[0]
        d.log_sd[~is_attribute] += add_half_normal(x.log_sd[~is_attribute], prior.SD_PRIOR_SCALE)
        d.log_overall_sd[:] = add_half_normal(x.log_overall_sd, prior.SD_PRIOR_SCALE)
        d.log_overall_sd[:] -= d_log_sd[0].sum()
        d.log_taste_sd[:] += add_half_normal(x.log_taste_sd, prior.TASTE_SD_PRIOR_SCALE)

        # The memberships.
        subset_residual = (d_parameters.posterior - np.exp(parameters.log_weight)).sum(axis=0)
        d.membership_logit[:] = subset_residual @ self.subsets
        d.membership_logit[:] += add_normal(x.membership_logit, np.log(_MEMBERSHIP_LOGIT_SD))[0]

        # The group effects.
        effects = x.level_utility - self.level_terms @ x.common_effect
        d.level_utility[:], d_log_sd_by_effect = add_normal(
            effects, x.log_group_sd[self.effect_blocks]
        )
        d_effects = d_parameters.structural_parameters[1 + len(self.block_scale) :]
        d.level_utility[:] += d_effects / self.block_scale[self.effect_blocks]
        d.log_group_sd[:] = np.bincount(self.effect_blocks, d_log_sd_by_effect)
        d.log_group_sd[:] += add_half_normal(x.log_group_sd, GROUP_SD_PRIOR_SCALE)

        # The tastes. The mean of `contrast` is redundant, and has a standard normal prior.
        mean_contrast = x.contrast.mean(axis=0)
        contrast = x.contrast - mean_contrast
        d_coef = d_parameters.taste_coef @ self.inverse_basis
        d_attributes, d_log_scale = add_normal(
            (x.common_effect + contrast)[:, is_attribute], x.log_coef_scale
        )
        d_coef[:, is_attribute] += d_attributes
        d.log_coef_scale[:] = d_log_scale.sum()
        d.log_coef_scale[:] += add_normal(x.log_coef_scale - np.log(prior.COEF_SCALE_MEDIAN), 0.0)[
            0
        ]
        d_coef[:, ~is_attribute] += add_normal(contrast[:, ~is_attribute], np.log(prior.LEVEL_SD))[
            0
        ]
        d.common_effect[:] = d_coef.sum(axis=0) - d.level_utility @ self.level_terms
        d.common_effect[~is_attribute] += add_normal(
            x.common_effect[~is_attribute], np.log(PRIOR_SD)
        )[0]
        d_mean_contrast = add_normal(mean_contrast, 0.0)[0]
        d.contrast[:] = d_coef - d_coef.mean(axis=0) + d_mean_contrast / len(contrast)
        return log_density, gradient


def _compute_level_terms(design: DesignMatrix) -> FloatArray:
    """Return the regression (effect, term) of the terms on the block with the most levels.

    An item's effect and the coefficients of its attributes explain the same choices. Optimizing
    their sum lets a coefficient move without a change in any item's utility.
    """
    effects = design.group_effects
    if effects is None:
        return np.zeros((0, len(design.terms)))

    row_weight = np.bincount(design.unique_row_index, minlength=design.unique_row_count)
    matrix = effects.matrix[:, : effects.effect_count]
    weighted = csr_array(matrix.multiply(row_weight[:, None]))
    cross_products = csr_array(weighted.T @ design.matrix).toarray()
    square_sum = weighted.multiply(matrix).sum(axis=0)
    in_largest_block = effects.effect_blocks == np.diff(effects.block_offsets).argmax()
    factor = in_largest_block * effects.block_scale[effects.effect_blocks]
    return np.asarray(cross_products * (factor / np.where(square_sum > 0, square_sum, 1))[:, None])


def maximize_elbo(
    density: SharedDeviationDensity,
    start: Approximation,
    learning_rates: FloatArray,
    rng: np.random.Generator,
) -> Approximation:
    """Take an Adam step for each of `learning_rates`, and average the last third of the states."""
    state = np.stack([start.mean, start.log_sd]).astype(np.float32)
    momentum = np.zeros_like(state)
    square_mean = np.zeros_like(state)
    step = np.empty_like(state)
    state_sum = np.zeros_like(state)
    averaged_count = -(-len(learning_rates) // 3)
    elbo_sum = 0.0

    noise = np.zeros(state.shape[1], np.float32)
    for iteration, learning_rate in enumerate(learning_rates, 1):
        # Antithetic pairs of draws cancel most of the noise in the momentum.
        noise = rng.standard_normal(len(noise), np.float32) if iteration % 2 else -noise
        offset = np.exp(state[1]) * noise
        log_density, gradient = density.compute_log_density((state[0] + offset).astype(float))
        if iteration > len(learning_rates) - averaged_count:
            elbo_sum += log_density + float(state[1].sum(dtype=float) + noise @ noise / 2)
            state_sum += state

        step[0] = gradient
        step[1] = step[0] * offset + noise**2
        momentum += np.float32(1 - _MOMENTUM_DECAY) * (step - momentum)
        square_mean += np.float32(max(1 - _SCALE_DECAY, 1 / iteration)) * (step**2 - square_mean)
        state += np.float32(learning_rate) * momentum / np.sqrt(square_mean + np.float32(1e-12))

    mean, log_sd = state_sum.astype(float) / averaged_count
    return Approximation(mean, log_sd, elbo_sum / averaged_count)


def get_membership(variables: Variables) -> FloatArray:
    """Return each taste's membership probability."""
    return np.asarray(expit(variables.membership_logit))
