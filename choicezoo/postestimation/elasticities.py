"""Compute aggregate own and cross elasticities of market shares with respect to a column."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.matrix_operations import compute_column_magnitudes, to_dense
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.postestimation.columns.applicability import get_inside_mask
from choicezoo.postestimation.columns.metadata import is_chooser_level
from choicezoo.postestimation.design_rows import stack_unique_rows, subtract_group_effects
from choicezoo.postestimation.market import Market
from choicezoo.postestimation.market_data import get_alternative_mask
from choicezoo.postestimation.market_simulator import (
    MarketSimulator,
    build_share_weights,
    check_market_support,
    choose_replicate_count,
    compute_weighted_totals,
)
from choicezoo.problem.parameter_draws import ParameterDraws
from choicezoo.utils.ragged import offsets_to_group_indices, sizes_to_offsets
from choicezoo.utils.typing import FloatArray, IntArray

MAX_ELASTICITY_ELEMENTS = 50_000_000  # alternatives x varied alternatives x draws
_BLOCK_ELEMENTS = 100_000  # tasks x alternatives in one matrix product


def compute_elasticities(
    parameter_draws: ParameterDraws, market: Market, column: str, wrt: Any
) -> xr.DataArray:
    """Compute d log(share) / d log(column) by forward differences through the formula."""
    check_market_support(market.design)
    design = market.design
    perturbed_design, step = market.perturb_column(column, "elasticities", relative=True)
    offered_indices = np.flatnonzero(np.bincount(design.alt, market.row_share_weights))
    share_weights = build_share_weights(market)[offered_indices]
    replicate_count = choose_replicate_count(parameter_draws, design)

    # `shares` has shape (draw, variant, alternative), and variant 0 is the unperturbed market.
    is_chooser_column = is_chooser_level(market.problem.data, column)
    if design.is_binary or is_chooser_column:
        # Binary choices are independent, so one pass gives the own elasticity of every item.
        if wrt is not None:
            raise ValueError(f"Here {column!r} has no cross elasticities, so leave wrt= out.")
        labels: list[Any] = ["all" if is_chooser_column else "own"]
        shares = np.hstack(
            [
                compute_weighted_totals(
                    parameter_draws, market, [variant], [share_weights], replicate_count
                )
                for variant in (design, perturbed_design)
            ]
        )
    else:
        varied_indices = offered_indices[get_inside_mask(market.data)[offered_indices]]
        if wrt is not None:
            varied_indices = np.flatnonzero(get_alternative_mask(wrt, market.data, "wrt="))
        draw_count = len(parameter_draws.populations)
        element_count = len(offered_indices) * len(varied_indices) * draw_count
        if element_count > MAX_ELASTICITY_ELEMENTS:
            raise ValueError(
                f"{len(offered_indices):,} alternatives make {element_count:,} draws of "
                f"elasticities, and the limit is {MAX_ELASTICITY_ELEMENTS:,}. Name fewer in wrt=."
            )

        labels = [*design.alts[varied_indices]]
        if market.nesting is None and market.problem.likelihood.taste_count == 1:
            shares = _compute_perturbed_logit_shares(
                parameter_draws, market, perturbed_design, varied_indices, replicate_count
            )[..., offered_indices]
        else:
            stacked = stack_unique_rows([design, perturbed_design])
            perturbed_row_index = perturbed_design.unique_row_index + design.unique_row_count
            row_indices = (
                np.where(design.alt == j, perturbed_row_index, design.unique_row_index)
                for j in (-1, *varied_indices)
            )
            variants = [replace(stacked, unique_row_index=row_index) for row_index in row_indices]
            shares = compute_weighted_totals(
                parameter_draws, market, variants, [share_weights] * len(variants), replicate_count
            )

    with np.errstate(all="ignore"):  # the elasticity of a share of 0 is undefined
        values = (np.log(shares[:, 1:] / shares[:, :1]) / np.log1p(step)).mT

    dims = ("alt", "wrt")
    summary = {"median": parameter_draws.compute_median(values)} | parameter_draws.compute_interval(
        values
    )
    coords = {"alt": design.alts[offered_indices].rename(None), "wrt": pd.Index(labels)}
    coords |= {name: (dims, value) for name, value in summary.items()}
    attrs = {"column": column, "ci_prob": parameter_draws.ci_prob}
    if parameter_draws.has_point_estimate:
        return xr.DataArray(values[0], coords, dims, "elasticity", attrs)
    return xr.DataArray(values, coords, ("draw", *dims), "elasticity", attrs)


def _compute_perturbed_logit_shares(
    parameter_draws: ParameterDraws,
    market: Market,
    perturbed_design: DesignMatrix,
    varied_indices: IntArray,
    replicate_count: int,
) -> FloatArray:
    """Compute the shares of a logit mixture, then those with each varied alternative perturbed.

    In a logit, d p_i / d u_j = p_i ([i = j] - p_j), so one likelihood pass gives all variants to
    first order. The result has shape (draw, 1 + varied alternative, alternative).
    """
    design = market.design
    alt_count = len(design.alts)
    simulator = MarketSimulator(market, [design], replicate_count)
    difference = (
        perturbed_design.matrix[perturbed_design.unique_row_index]
        - design.matrix[design.unique_row_index]
    )
    changed_terms = np.flatnonzero(compute_column_magnitudes(difference))
    term_changes = np.tile(to_dense(difference[:, changed_terms]), (replicate_count, 1))
    effect_change = subtract_group_effects(perturbed_design, design)

    row_weights = np.tile(market.row_share_weights / replicate_count, replicate_count)
    row_alts = np.tile(design.alt, replicate_count)
    task_offsets = sizes_to_offsets(np.tile(np.diff(design.task_offsets), replicate_count))
    row_tasks = offsets_to_group_indices(task_offsets)
    row_persons = simulator.task_person_index[row_tasks]

    # The cross term is a product of dense (task, alternative) matrices, formed by block of tasks.
    tasks_per_block = min(_BLOCK_ELEMENTS // alt_count + 1, len(task_offsets))
    block_indices = row_tasks % tasks_per_block * alt_count + row_alts
    block_offsets = [*task_offsets[:-1:tasks_per_block], task_offsets[-1]]
    blocks = [slice(*bounds) for bounds in pairwise(block_offsets)]

    def scatter_block(rows: slice, values: FloatArray) -> FloatArray:
        flat_block = np.bincount(block_indices[rows], values, tasks_per_block * alt_count)
        return flat_block.reshape(tasks_per_block, alt_count)

    def compute_shares(parameters: LikelihoodParameters, level_draw: int) -> FloatArray:
        shares = np.zeros((1 + alt_count, alt_count))
        group_changes: Any = 0.0
        if effect_change:
            index = effect_change.with_new_level_draw(level_draw)
            changes = index.compute_utilities(parameters.structural_parameters)
            group_changes = np.tile(changes, replicate_count)

        components = simulator.iter_components(parameters, level_draw)
        for component_weights, coef, probabilities in components:
            utility_changes = np.vecdot(term_changes, coef[:, changed_terms][row_persons])
            utility_changes += group_changes
            row_shares = row_weights * component_weights[row_persons] * probabilities
            shares += np.bincount(row_alts, row_shares, alt_count)
            shares[1:] += np.diag(np.bincount(row_alts, row_shares * utility_changes, alt_count))
            for rows in blocks:
                change_block = scatter_block(rows, probabilities[rows] * utility_changes[rows])
                shares[1:] -= change_block.T @ scatter_block(rows, row_shares[rows])
        return shares[[0, *(1 + varied_indices)]]

    return parameter_draws.evaluate_over_new_levels(
        compute_shares,
        simulator.person_covariates,
        simulator.person_count,
        simulator.has_new_levels,
    )
