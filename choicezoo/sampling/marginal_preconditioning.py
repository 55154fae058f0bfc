"""Precondition a model with non-centered persons by the marginal covariance of its population.

Given the population parameters the persons are independent, so the Hessian has the shape of an
arrow: a dense block for the population, a small block for each person, and their cross terms. Its
Schur complement is the marginal precision. Two rounds of short chains and Hessians first reach the
bulk of the posterior, which may be far from the pilot, and then fit the preconditioner there.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from choicezoo.parameters.group_effects import GROUP_EFFECT
from choicezoo.pymc_model.person_coefficients import PERSON_NOISE_NAME, TASTE_NOISE_NAME
from choicezoo.sampling.compilation import IDENTITY_PRECONDITIONER, Preconditioner
from choicezoo.sampling.nutpie_adapter import POSITION_NAME, CompiledModel
from choicezoo.sampling.person_shear import Float32Array, PersonShear
from choicezoo.utils.threads import map_in_threads
from choicezoo.utils.typing import FloatArray, IntArray

_CHAIN_COUNT = 4
# The tuning steps of each round, and the number of its final positions that its Hessian averages.
_ROUNDS = ((50, 2), (80, 4))
_MAX_TREEDEPTH = 4
_FINITE_DIFFERENCE_STEP = 1e-6

_MAX_DENSE_SIZE = 1600  # of the population block. Above it, the group effects are left out.
_MAX_CROSS_ELEMENTS = 200_000_000  # above it, there is no shear
_RIDGE_COUNT = 16
_MAX_WHITENED_DIRECTIONS = 6
# A person's direction is whitened if its precision exceeds this, for a tenth of the persons.
_MIN_WHITENED_PRECISION = 2.5
# A Hessian at a few draws is noisy, so its eigenvalues are clipped. The prior's are 1.
_MIN_PERSON_PRECISION = 0.7
_MIN_POPULATION_EIGENVALUE = 0.01  # scaled to a unit diagonal
_MIN_MARGINAL_FRACTION = 0.05  # of the conditional precision


class _ArrowHessian(NamedTuple):
    """The negative Hessian of the log density."""

    population: FloatArray  # (parameter, parameter)
    persons: FloatArray  # (person, coordinate, coordinate)
    cross: Float32Array  # (parameter, person, coordinate)


def fit_marginal_preconditioner(
    compiled: CompiledModel, rng: np.random.Generator, core_count: int
) -> tuple[CompiledModel, Preconditioner]:
    """Return the model with the warm-up's end points as initial positions, and a preconditioner."""
    indices, person_indices = _get_indices(compiled)
    preconditioner = IDENTITY_PRECONDITIONER
    if len(indices) > _MAX_DENSE_SIZE or len(indices) * person_indices.size > _MAX_CROSS_ELEMENTS:
        return compiled, preconditioner

    for tune_steps, hessian_count in _ROUNDS:
        trace = compiled.run_chains(
            preconditioner,
            ["coef"],
            store_position=True,
            seed=int(rng.integers(2**32)),
            chains=_CHAIN_COUNT,
            tune=tune_steps,
            draws=_CHAIN_COUNT,  # ArviZ warns of fewer draws than chains
            maxdepth=_MAX_TREEDEPTH,
            cores=core_count,
            save_warmup=False,
            progress_bar=False,
        )
        step_counts = trace["sample_stats"]["n_steps"]
        if step_counts.size < _CHAIN_COUNT**2 or not step_counts.all():
            raise KeyboardInterrupt  # nutpie caught it, and returned an incomplete trace

        final_draws = trace["posterior"][POSITION_NAME].to_numpy()[:, -1]
        positions = np.array([preconditioner.apply(draw) for draw in final_draws])
        compiled = _start_at(compiled, positions)
        hessian = _compute_hessian(compiled, positions[:hessian_count], indices, person_indices)
        if all(np.isfinite(block).all() for block in hessian):
            preconditioner = _factorize_hessian(
                hessian, indices, person_indices, positions.mean(axis=0)
            )
    return compiled, preconditioner


def _start_at(compiled: CompiledModel, positions: FloatArray) -> CompiledModel:
    """Return `compiled` with a random row of `positions` as each chain's initial position."""
    return replace(compiled, draw_initial_position=lambda seed: positions[seed % len(positions)])


def _get_indices(compiled: CompiledModel) -> tuple[IntArray, IntArray]:
    """Return the indices in the position of the population (parameter,) and of each person."""
    names = compiled.coordinate_names
    person_names = (PERSON_NOISE_NAME, TASTE_NOISE_NAME)
    person_count = len(compiled.model.coords["person"])
    blocks = [np.flatnonzero(names == name).reshape(person_count, -1) for name in person_names]

    is_population = ~np.isin(names, person_names)
    if is_population.sum() > _MAX_DENSE_SIZE:  # the pilot has whitened the effects
        is_population &= names != GROUP_EFFECT.name
    return np.flatnonzero(is_population), np.hstack(blocks)


def _compute_hessian(
    compiled: CompiledModel, positions: FloatArray, indices: IntArray, person_indices: IntArray
) -> _ArrowHessian:
    """Average the negative Hessian over `positions`, by forward differences of the gradient."""
    compute_log_density = compiled.bind_log_density(IDENTITY_PRECONDITIONER)
    gradients = [compute_log_density(position)[1] for position in positions]
    population = np.empty((len(indices), len(indices)))
    persons = np.empty((*person_indices.shape, person_indices.shape[1]))
    cross = np.empty((len(indices), *person_indices.shape), np.float32)

    def differentiate(perturbed_indices: IntArray) -> FloatArray:
        differences = []
        for position, gradient in zip(positions, gradients, strict=True):
            perturbed = position.copy()
            perturbed[perturbed_indices] += _FINITE_DIFFERENCE_STEP
            differences.append(gradient - compute_log_density(perturbed)[1])
        return np.asarray(np.mean(differences, axis=0) / _FINITE_DIFFERENCE_STEP)

    def fill_population_row(row: int) -> None:
        derivative = differentiate(indices[row])
        population[row] = derivative[indices]
        cross[row] = derivative[person_indices]

    def fill_person_rows(row: int) -> None:  # one difference serves all persons
        persons[:, row] = differentiate(person_indices[:, row])[person_indices]

    map_in_threads(fill_population_row, range(len(indices)))
    map_in_threads(fill_person_rows, range(person_indices.shape[1]))
    return _ArrowHessian((population + population.T) / 2, (persons + persons.mT) / 2, cross)


def _factorize_hessian(
    hessian: _ArrowHessian, indices: IntArray, person_indices: IntArray, center: FloatArray
) -> Preconditioner:
    """Return a preconditioner whose first coordinates are the longest ridges.

    It overwrites `hessian.cross`. The persons' displacement is 0 at the position `center`.
    """
    precision, eigenvectors = np.linalg.eigh(hessian.persons)
    precision = precision.clip(_MIN_PERSON_PRECISION)
    person_factor = (eigenvectors / np.sqrt(precision)[:, None]).astype(np.float32)
    for person, factor in enumerate(person_factor):
        hessian.cross[:, person] = hessian.cross[:, person] @ factor
    whitened_cross = hessian.cross.reshape(len(indices), -1)

    # Whiten by the conditional precision, and find the fraction that the persons explain.
    scale = abs(np.diag(hessian.population)) ** -0.5
    eigenvalues, basis = np.linalg.eigh(hessian.population * np.outer(scale, scale))
    basis = scale[:, None] * basis / np.sqrt(abs(eigenvalues).clip(_MIN_POPULATION_EIGENVALUE))
    explained = basis.T @ (whitened_cross @ whitened_cross.T) @ basis
    fraction, rotation = np.linalg.eigh(np.eye(len(indices)) - explained)

    # Without a shear, the best scale is between the conditional and the marginal one.
    ridge_count = min(_RIDGE_COUNT, len(indices))
    exponent = np.where(np.arange(len(indices)) < ridge_count, -0.5, -0.25)
    matrix = basis @ rotation * fraction.clip(_MIN_MARGINAL_FRACTION) ** exponent
    ridge_cross = matrix[:, :ridge_count].T.astype(np.float32) @ whitened_cross
    ridge_cross = ridge_cross.reshape(ridge_count, *person_indices.shape).swapaxes(0, 1)

    is_stiff = np.quantile(precision, 0.9, axis=0) > _MIN_WHITENED_PRECISION
    stiff = np.flatnonzero(is_stiff)[-_MAX_WHITENED_DIRECTIONS:]
    lengths = np.sqrt((1 - precision[:, stiff] ** -0.5).clip(0))
    shear = PersonShear(
        person_indices,
        indices[:ridge_count],
        np.linalg.solve(matrix, center[indices])[:ridge_count],
        np.ascontiguousarray((eigenvectors[..., stiff] * lengths[:, None]).mT, np.float32),
        np.ascontiguousarray(-ridge_cross @ person_factor.mT),
    )
    return Preconditioner(indices, np.ascontiguousarray(matrix), shear)
