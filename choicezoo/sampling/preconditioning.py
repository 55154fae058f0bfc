"""Fit a preconditioner for NUTS from a short warm-up run.

nutpie adapts a diagonal mass matrix. With thousands of persons, a dense one would cost more than it
saves. The few population parameters are strongly correlated, however, so they are preconditioned by
the inverse square root of their average negative Hessian. The run's draws also refit each person's
Laplace approximation to their entire posterior, and not only to its mode. Neither step changes the
posterior.
"""

from collections.abc import Callable

import numpy as np
import xarray as xr

from choicezoo.likelihood.numba.person_whitening import pack_quadratics
from choicezoo.parameters.group_effects import GROUP_EFFECT
from choicezoo.pymc_model.person_coefficients import (
    LAPLACE_APPROXIMATIONS_NAME,
    PERSON_NOISE_NAME,
    get_person_variable_name,
)
from choicezoo.sampling.compilation import IDENTITY_PRECONDITIONER, Preconditioner
from choicezoo.sampling.marginal_preconditioning import fit_marginal_preconditioner
from choicezoo.sampling.nutpie_adapter import POSITION_NAME, CompiledModel
from choicezoo.sampling.trace_storage import make_labeled_dataset
from choicezoo.utils.threads import map_in_threads
from choicezoo.utils.typing import FloatArray, IntArray

# From posterior draws to the precision and linear term of each person's Laplace approximation.
type ApproximationRefiner = Callable[[xr.DataTree], tuple[FloatArray, FloatArray]]

_MAX_PRECONDITIONED_PARAMETERS = 1000
_MIN_TUNE_STEPS = 100  # a fit with fewer tuning steps is a trial run, and is not preconditioned
_WARMUP_CHAIN_COUNT = 2
_WARMUP_TUNE_STEPS = 60
_WARMUP_DRAWS_PER_CHAIN = 16
_WARMUP_DRAW_COUNT = _WARMUP_CHAIN_COUNT * _WARMUP_DRAWS_PER_CHAIN
_WARMUP_MAX_TREEDEPTH = 5
_HESSIAN_POSITION_COUNT = 8  # draws over which the Hessian is averaged
_MIN_EIGENVALUE = 0.01  # of the negative Hessian, scaled to a unit diagonal
_FINITE_DIFFERENCE_STEPS = {"float64": 1e-6, "float32": 1e-3}  # by the variables' dtype


def fit_preconditioner(
    compiled: CompiledModel,
    refine_approximations: ApproximationRefiner,
    rng: np.random.Generator,
    tune_steps: int,
    core_count: int,
) -> tuple[CompiledModel, Preconditioner]:
    """Run short chains, and return the model to sample and its preconditioner.

    `tune_steps` is the length of the main run's tuning.
    """
    if tune_steps < _MIN_TUNE_STEPS:
        return compiled, IDENTITY_PRECONDITIONER
    if PERSON_NOISE_NAME in compiled.model.named_vars:
        return fit_marginal_preconditioner(compiled, rng, core_count)
    return compiled, _fit_conditional_preconditioner(
        compiled, refine_approximations, rng, core_count
    )


def _fit_conditional_preconditioner(
    compiled: CompiledModel,
    refine_approximations: ApproximationRefiner,
    rng: np.random.Generator,
    core_count: int,
) -> Preconditioner:
    """Return a preconditioner for the population parameters, given the persons' coordinates.

    If the model has individual-level Laplace approximations, this also updates them in place.
    """
    indices = _get_population_indices(compiled)
    if not 0 < len(indices) <= _MAX_PRECONDITIONED_PARAMETERS:
        return IDENTITY_PRECONDITIONER

    names = [name for name in compiled.output_shapes if name in compiled.model.named_vars]
    trace = compiled.run_chains(
        IDENTITY_PRECONDITIONER,
        names,
        store_position=True,
        seed=int(rng.integers(2**32)),
        chains=_WARMUP_CHAIN_COUNT,
        tune=_WARMUP_TUNE_STEPS,
        draws=_WARMUP_DRAWS_PER_CHAIN,
        maxdepth=_WARMUP_MAX_TREEDEPTH,
        cores=core_count,
        save_warmup=False,
        progress_bar=False,
    )
    step_counts = trace["sample_stats"]["n_steps"]
    if step_counts.size < _WARMUP_DRAW_COUNT or not step_counts.all():
        raise KeyboardInterrupt  # nutpie caught it, and returned an incomplete trace
    draws = trace["posterior"].to_dataset()
    positions = draws[POSITION_NAME].to_numpy().reshape(_WARMUP_DRAW_COUNT, -1)

    last_input = compiled.model[get_person_variable_name(compiled.model.named_vars)].owner.inputs[
        -1
    ]
    if last_input.name == LAPLACE_APPROXIMATIONS_NAME:
        posterior = make_labeled_dataset(
            compiled.model, compiled.split_outputs(draws, names), "chain", "draw"
        )
        approximations = refine_approximations(xr.DataTree.from_dict({"posterior": posterior}))
        last_input.set_value(pack_quadratics(*approximations))
        # Under the new approximations, the persons' coordinates are close to standard normal.
        population_values = positions[:, indices]
        positions = rng.standard_normal(positions.shape)
        positions[:, indices] = population_values

    hessians = map_in_threads(
        lambda position: _compute_negative_hessian(compiled, position, indices),
        positions[:: _WARMUP_DRAW_COUNT // _HESSIAN_POSITION_COUNT],
    )
    hessian = np.mean(hessians, axis=0)
    if not (np.isfinite(hessian).all() and np.diag(hessian).all()):
        return IDENTITY_PRECONDITIONER

    scale = abs(np.diag(hessian)) ** -0.5
    scaled_hessian = (hessian + hessian.T) / 2 * np.outer(scale, scale)
    eigenvalues, eigenvectors = np.linalg.eigh(scaled_hessian)
    inverse_sqrt = (eigenvectors / np.sqrt(abs(eigenvalues).clip(_MIN_EIGENVALUE))) @ eigenvectors.T
    return Preconditioner(indices, scale[:, None] * inverse_sqrt)


def _get_population_indices(compiled: CompiledModel) -> IntArray:
    """Return the indices of the population parameters in the sampler's position.

    For a model without individual-level variables the result is empty, since the pilot estimate
    already preconditions it.
    """
    model = compiled.model
    person_name = get_person_variable_name(model.named_vars)
    if person_name is None:
        return IDENTITY_PRECONDITIONER.indices

    names = compiled.coordinate_names
    is_population = names != person_name
    if is_population.sum() > _MAX_PRECONDITIONED_PARAMETERS:  # the pilot has whitened the effects
        is_population &= names != GROUP_EFFECT.name
    return np.flatnonzero(is_population)


def _compute_negative_hessian(
    compiled: CompiledModel, position: FloatArray, indices: IntArray
) -> FloatArray:
    """Return the log density's negative Hessian in the coordinates `indices`, with the rest fixed.

    It is computed by forward differences of the gradient.
    """
    compute_log_density = compiled.bind_log_density(IDENTITY_PRECONDITIONER)
    step = max(_FINITE_DIFFERENCE_STEPS[variable.dtype] for variable in compiled.model.value_vars)
    gradient = compute_log_density(position)[1][indices]

    rows = []
    for index in indices:
        perturbed_position = position.copy()
        perturbed_position[index] += step
        rows.append(gradient - compute_log_density(perturbed_position)[1][indices])
    return np.array(rows) / step
