"""Convert posterior draws to the mixing distributions and parameters that the likelihood reads."""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr

from choicezoo.design.design_matrix import INTERCEPT
from choicezoo.estimation.laplace_em.person_modes import (
    compute_expected_quadratics,
    insert_fixed_terms,
)
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.shared_deviations import TASTE_SD
from choicezoo.parameters.spec import ParameterDict
from choicezoo.problem.problem import Problem
from choicezoo.pymc_model.person_coefficients import TASTE_NOISE_NAME, get_person_variable_name
from choicezoo.sampling.trace_storage import THINNED_GROUP_NAME
from choicezoo.utils.labels import get_label_indices
from choicezoo.utils.typing import FloatArray, IntArray

_MIN_RELATIVE_SD = 1e-12  # a parameter with a smaller sd, relative to its mean, is constant
_MIN_SINGULAR_VALUE = 1e-6


class PosteriorDraws:
    """The draws of a posterior, whose individual-level coefficients may be thinned.

    A draw is complete if its individual-level coefficients were stored too, or if the model has
    none. Every `draw_indices` argument indexes the complete draws.

    Attributes
    ----------
    problem : Problem
        The model and the data.
    params : xarray.Dataset
        The population parameters, with the leading dimensions (chain, draw).
    complete_draw_indices : IntArray
        The index of each complete draw in the concatenated chains.
    """

    def __init__(self, problem: Problem, idata: xr.DataTree) -> None:
        self.problem = problem
        posterior = idata["posterior"].to_dataset()
        person_group = (
            idata[THINNED_GROUP_NAME].to_dataset() if THINNED_GROUP_NAME in idata else posterior
        )
        self.params = posterior[list(problem.model.variable_dims)]
        self._person_coefficients = person_group.get(
            get_person_variable_name([*map(str, person_group)])
        )

        self._taste_noise = posterior.get(TASTE_NOISE_NAME)

        flat_indices = np.arange(posterior.sizes["chain"] * posterior.sizes["draw"])
        indices_by_chain = flat_indices.reshape(posterior.sizes["chain"], -1)
        self.complete_draw_indices = indices_by_chain[:, person_group["draw"]].ravel()

    @property
    def has_person_coefficients(self) -> bool:
        """Whether the model has individual-level coefficients."""
        return self._person_coefficients is not None

    @cached_property
    def populations(self) -> list[MixingDistribution]:
        """The mixing distribution of each draw in the concatenated chains."""
        arrays = {
            name: self._concatenated_arrays[name] for name in self.problem.model.variable_dims
        }
        draws = zip(*arrays.values(), strict=True)
        return [
            self.problem.distribution_factory(dict(zip(arrays, draw, strict=True)))
            for draw in draws
        ]

    def with_populations(self, populations: list[MixingDistribution]) -> Self:
        """Return a shallow copy with other `populations`."""
        draws = copy(self)
        draws.populations = populations
        return draws

    @cached_property
    def _whitening(self) -> tuple[FloatArray, FloatArray]:
        """The mean of the flattened draws, and the matrix that whitens deviations from it."""
        points = self._flatten_params(
            {str(name): _concatenate_chains(array) for name, array in self.params.items()}
        )
        mean = points.mean(axis=0)
        sd = points.std(axis=0)
        inverse_sd = 1 / np.where(sd > _MIN_RELATIVE_SD * abs(mean), sd, np.inf)
        standardized = (points - mean) * inverse_sd / np.sqrt(len(points))

        _, singular_values, right_vectors = np.linalg.svd(standardized, full_matrices=False)
        is_free = singular_values > _MIN_SINGULAR_VALUE  # shares, for example, sum to 1
        return mean, inverse_sd[:, None] * right_vectors[is_free].T / singular_values[is_free]

    def _flatten_params(self, params: ParameterDict) -> FloatArray:
        """Return (draw, parameter), without item-level variables or derived elements."""
        problem = self.problem
        blocks = []
        for name, array in params.items():
            spec = problem.parameter_specs[name]
            if derived_labels := problem.get_derived_labels(spec):
                array = array[..., ~np.isin(problem.get_labels(spec.dims[-1]), derived_labels)]
            if not (spec.is_item_level or spec.rank):
                blocks.append(array.reshape(len(array), -1))
        return np.hstack(blocks)

    def whiten_params(self, params: ParameterDict) -> FloatArray:
        """Map population parameters (draw, ...) to whitened coordinates (draw, direction).

        In these coordinates, this posterior has mean 0 and an identity covariance.
        """
        mean, matrix = self._whitening
        return np.asarray((self._flatten_params(params) - mean) @ matrix)

    @cached_property
    def whitened(self) -> FloatArray:
        """These draws in whitened coordinates, with a row for each of `populations`."""
        return self.whiten_params(
            {str(name): _concatenate_chains(array) for name, array in self.params.items()}
        )

    def get_thinned_indices(self, max_draw_count: int) -> IntArray:
        """Return at most `max_draw_count` evenly spaced indices into the complete draws."""
        return get_thinned_indices(len(self.complete_draw_indices), max_draw_count)

    def iter_person_parameters(
        self, person_indices: slice | IntArray, draw_indices: Any = slice(None)
    ) -> Iterator[LikelihoodParameters]:
        """Yield some persons' coefficients, with the population's component weights."""
        covariates = self.problem.design.person_covariates.select_persons(person_indices)
        for population_index, latent_normals in zip(
            self.complete_draw_indices[draw_indices],
            self.iter_latent_normals(person_indices, draw_indices),
            strict=True,
        ):
            yield self.populations[population_index].to_likelihood_parameters(
                covariates, latent_normals
            )

    def iter_latent_normals(
        self, person_indices: slice | IntArray, draw_indices: Any
    ) -> Iterator[FloatArray]:
        """Yield the latent normals (person, component, term) of some persons' coefficients."""
        indices = np.arange(len(self.complete_draw_indices))[draw_indices]
        design = self.problem.design
        covariates = design.person_covariates.select_persons(person_indices)
        if self._person_coefficients is None:
            yield from (
                self.populations[index].compute_person_means(covariates) for index in indices
            )
            return

        person_draws = _concatenate_chains(self._person_coefficients)
        if self.problem.model.has_shared_deviations:
            for index in indices:
                noise = person_draws[index, person_indices]
                yield self._add_deviations(self.complete_draw_indices[index], person_indices, noise)
            return

        random_terms = self._person_coefficients[self._person_coefficients.dims[-1]].to_numpy()
        random_indices = get_label_indices(random_terms, design.terms)
        for index in indices:
            means = self.populations[self.complete_draw_indices[index]].compute_person_means(
                covariates
            )
            random_values = person_draws[index, person_indices]
            random_values = random_values.reshape(len(random_values), -1, len(random_indices))
            yield insert_fixed_terms(means, random_indices, random_values)

    @cached_property
    def _concatenated_arrays(self) -> ParameterDict:
        """The population parameters and any tastes' noise, with the chains concatenated."""
        arrays = {str(name): _concatenate_chains(array) for name, array in self.params.items()}
        if self._taste_noise is not None:
            arrays[TASTE_NOISE_NAME] = _concatenate_chains(self._taste_noise)
        return arrays

    def _add_deviations(
        self, draw_index: int, person_indices: slice | IntArray, noise: FloatArray
    ) -> FloatArray:
        """Return the coefficients (person, taste, term) for the shared `noise` (person, term)."""
        draw = {name: array[draw_index] for name, array in self._concatenated_arrays.items()}
        coef = draw["coef"] + (noise * draw["coef_sd"])[:, None]
        if TASTE_NOISE_NAME in draw:
            intercepts = draw[TASTE_SD.name] * draw[TASTE_NOISE_NAME][person_indices]
            coef[..., self.problem.design.terms.index(INTERCEPT)] += intercepts
        return np.asarray(coef)

    def compute_quadratic_approximations(self) -> tuple[FloatArray, FloatArray]:
        """Return a quadratic approximation of each person's log-likelihood over their draws."""
        assert self._person_coefficients is not None
        random_terms = self._person_coefficients[self._person_coefficients.dims[-1]].to_numpy()
        random_indices = get_label_indices(random_terms, self.problem.design.terms)
        draws = zip(
            self.populations, self.iter_latent_normals(slice(None), slice(None)), strict=True
        )
        return compute_expected_quadratics(self.problem.likelihood, draws, random_indices)

    def iter_conditional_parameters(self, draw_indices: IntArray) -> Iterator[LikelihoodParameters]:
        """Return an iterator over all persons' parameters, conditional on their choices."""
        return map(
            self.problem.likelihood.condition_on_choices,
            self.iter_person_parameters(slice(None), draw_indices),
        )


def get_thinned_indices(length: int, max_index_count: int) -> IntArray:
    """Return at most `max_index_count` evenly spaced indices from 0 to `length - 1`."""
    return np.linspace(0, length - 1, min(length, max_index_count), dtype=int)


def _concatenate_chains(array: xr.DataArray) -> FloatArray:
    """Reshape (chain, draw, ...) to (chain * draw, ...)."""
    return array.to_numpy().reshape(-1, *array.shape[2:])
