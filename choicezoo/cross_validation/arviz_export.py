"""Add the log-likelihood, posterior predictive and observed data groups that ArviZ reads."""

import numpy as np
import xarray as xr

from choicezoo.cross_validation import pointwise_loglik
from choicezoo.cross_validation.loo import MAX_INTEGRATION_PAIRS, PsisResult
from choicezoo.cross_validation.pointwise_loglik import CrossValidationUnits
from choicezoo.problem.posterior_draws import PosteriorDraws, get_thinned_indices
from choicezoo.utils.ragged import concatenate_ranges
from choicezoo.utils.typing import FloatArray, IntArray

MAX_EXPORTED_ELEMENTS = 100_000_000  # tasks x draws
_MIN_EXPORTED_DRAWS = 100


def select_exported_draws(draws: PosteriorDraws, task_units: CrossValidationUnits) -> IntArray:
    """Return the indices (chain, draw) of as many evenly spaced draws as the size limit allows."""
    chain_count = draws.params.sizes["chain"]
    task_count = len(task_units.source_indices)
    max_draw_count = MAX_EXPORTED_ELEMENTS // task_count
    if max_draw_count < _MIN_EXPORTED_DRAWS:
        raise ValueError(
            f"{task_count:,} tasks and {_MIN_EXPORTED_DRAWS} draws exceed the limit of "
            f"{MAX_EXPORTED_ELEMENTS:,} stored values. Use loo(), ppc() and diagnose(), which "
            "store none."
        )
    draw_indices = np.arange(len(draws.complete_draw_indices)).reshape(chain_count, -1)
    max_draws_per_chain = -(-max_draw_count // chain_count)  # ceiling division
    return draw_indices[:, get_thinned_indices(draw_indices.shape[1], max_draws_per_chain)]


def build_arviz_tree(
    idata: xr.DataTree,
    draws: PosteriorDraws,
    draw_indices: IntArray,
    task_units: CrossValidationUnits,
    psis_result: PsisResult,
    seed: int,
) -> xr.DataTree:
    """Build a DataTree for ArviZ from the draws `draw_indices` (chain, draw).

    `psis_result` gives the unit of the log-likelihood, and the units that need integration.
    """
    problem = draws.problem
    design = problem.design
    rng = np.random.default_rng(seed)

    within_chain_indices = draws.complete_draw_indices[draw_indices[0]]
    groups = {"posterior": draws.params.isel(draw=within_chain_indices)}
    groups |= {
        name: idata[name].to_dataset().isel(draw=within_chain_indices)
        for name in ("sample_stats", "log_prior")
    }
    sample_coords = {dim: groups["posterior"][dim] for dim in ("chain", "draw")}

    def make_dataset(values: FloatArray | IntArray, units: CrossValidationUnits) -> xr.Dataset:
        values = values.reshape(*draw_indices.shape, -1)
        return xr.Dataset(
            {"choice": ((*sample_coords, units.by), values)},
            sample_coords | {units.by: units.labels},
        )

    groups["log_likelihood"] = make_dataset(
        _compute_pointwise_loglik(draws, draw_indices.ravel(), psis_result, rng), psis_result.units
    )

    # Each repeat of a task with a frequency weight is replicated independently.
    task_indices = task_units.source_indices
    expanded = design.select_tasks(
        task_indices, design.person[task_indices], np.ones(len(task_indices))
    )
    row_indices = concatenate_ranges(design.task_offsets, task_indices)[1]
    replicated = np.empty((draw_indices.size, len(task_indices)), np.int32)
    for i, population_index in enumerate(draws.complete_draw_indices[draw_indices.ravel()]):
        # Draw new persons. Conditional probabilities depend on the observed choices, so their
        # average would appear underconfident.
        draw = draws.populations[population_index].sample_parameters(problem.likelihood, rng)
        draw = problem.likelihood.resample_person_effects(draw, rng)
        choices = expanded.sample_choices(
            problem.likelihood.sample_component_probabilities(draw, rng)[row_indices], rng
        )
        replicated[i] = expanded.encode_choices(choices)
    groups["posterior_predictive"] = make_dataset(replicated, task_units)

    assert expanded.chosen is not None
    groups["observed_data"] = xr.Dataset(
        {"choice": ("task", expanded.encode_choices(expanded.chosen))}, {"task": task_units.labels}
    )
    return xr.DataTree.from_dict(groups)


def _compute_pointwise_loglik(
    draws: PosteriorDraws, draw_indices: IntArray, psis_result: PsisResult, rng: np.random.Generator
) -> FloatArray:
    """Return the weighted log-likelihood (draw, unit)."""
    units = psis_result.units
    pair_count = MAX_INTEGRATION_PAIRS // 4
    loglik = np.zeros((len(draw_indices), len(psis_result.representative_indices)))
    if units.by == "person":
        passes = [
            pointwise_loglik.iter_person_loglik(
                draws, draw_indices, psis_result.representative_indices, pair_count, rng
            )
        ]
    else:
        # The second pass overwrites the tasks for which PSIS needed integration.
        integrated_tasks = np.flatnonzero(psis_result.is_integrated)
        passes = [
            pointwise_loglik.iter_conditional_task_loglik(draws, draw_indices),
            pointwise_loglik.iter_marginal_task_loglik(
                draws, draw_indices, integrated_tasks, pair_count, rng
            ),
        ]
    for blocks in passes:
        for block in blocks:
            loglik[:, block.indices] = block.loglik.T

    loglik = loglik[:, psis_result.representative_indices[units.source_indices]]
    loglik *= units.unit_weight[units.source_indices]
    return loglik
