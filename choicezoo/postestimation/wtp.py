"""Compute willingness to pay: each coefficient divided by the marginal utility of money."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from choicezoo.design.matrix_operations import to_dense
from choicezoo.postestimation.columns.derived import check_derived_columns_for_derivative
from choicezoo.postestimation.group_offsets import GroupOffsets
from choicezoo.postestimation.market import Market
from choicezoo.postestimation.population_summary import (
    PERSON_QUANTILE_LEVELS,
    PopulationSummarizer,
    compute_membership_probabilities,
    compute_weighted_mean,
)
from choicezoo.postestimation.price_derivatives import compute_price_derivatives, get_row_weights
from choicezoo.problem.parameter_draws import ParameterDraws, compute_weighted_quantiles
from choicezoo.problem.problem import Problem
from choicezoo.utils.numerics import TINY
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

_MAX_BLOCK_ELEMENTS = 5_000_000  # ratios that are sorted at once


def _compute_mean_derivatives(
    problem: Problem, price: str
) -> tuple[FloatArray, IntArray, IntArray, GroupOffsets]:
    """Return the mean price derivatives, the indices of the valued and price terms, and offsets.

    The valued terms are those whose WTP is reported. The derivatives of the price terms have shape
    (person, valued term, price term), and are averaged over the person's rows to which the valued
    term applies. Either of the first two axes has length 1 if the values are constant along it.

    The offsets add the group effects to the coefficients. They may append price terms, whose
    coefficients are the group effects' part of the derivative.
    """
    design = problem.design
    term_columns = problem.encoder.get_term_columns()
    if not design.terms:
        raise ValueError("This model has no terms, so it has no willingness to pay. See cz.curves.")

    reads_price = np.array([price in columns for columns in term_columns])
    is_named_price = np.array([term == price for term in design.terms])
    is_intercept = np.array([not columns for columns in term_columns])
    is_valued = (~is_intercept | design.has_zero_utility_option) & ~is_named_price & ~reads_price
    valued_terms = np.flatnonzero(is_valued)
    if not len(valued_terms):
        raise ValueError(
            f"Every term of the utility involves {price!r}, so none has a willingness to pay."
        )

    blocks = design.group_effects.blocks if design.group_effects else ()
    has_other_price_blocks = any(
        price in columns and block.term != price
        for block, columns in zip(blocks, problem.encoder.get_block_columns(), strict=True)
    )
    if is_named_price.any() and reads_price.sum() <= 1 and not has_other_price_blocks:
        # `price` may name a term rather than a column, as wtp_space= does.
        for name in term_columns[is_named_price.argmax()]:
            check_derived_columns_for_derivative(problem, name)
        offsets = GroupOffsets.from_problem(problem)
        return np.ones((1, 1, 1)), valued_terms, np.flatnonzero(is_named_price), offsets

    price_derivatives = compute_price_derivatives(Market.from_fitted_data(problem), price)
    rows = np.flatnonzero(price_derivatives.has_derivative)
    if not len(rows):
        raise ValueError(
            f"Column {price!r} describes persons, so utility has no derivative with respect to it."
        )
    row_derivatives = price_derivatives.values[rows]
    row_persons = design.person[offsets_to_group_indices(design.task_offsets)][rows]
    row_weights = get_row_weights(design)[rows]

    def build_weight_matrix(mask: BoolArray) -> csr_array:
        entries = (row_weights[mask], (row_persons[mask], np.flatnonzero(mask)))
        return csr_array(entries, shape=(len(design.persons), len(rows)))

    def average_by_person(weight_matrix: csr_array) -> FloatArray:
        """Average over the weighted rows. A person without any gets the mean of all persons."""
        total_weights = weight_matrix.sum(axis=1)
        sums = weight_matrix @ row_derivatives
        means = np.tile(sums.sum(axis=0) / total_weights.sum(), (len(total_weights), 1))
        return np.divide(sums, total_weights[:, None], out=means, where=total_weights[:, None] > 0)

    # Rows with the same active price terms form a regime, such as one alternative under alt:cost.
    # A term is valued in the regimes where it is nonzero.
    is_active = pd.DataFrame(
        np.column_stack([row_derivatives != 0, price_derivatives.has_effect_derivative[rows]])
    )
    row_regimes = is_active.groupby(list(is_active)).ngroup().to_numpy()
    is_applicable = np.ones((1, 1), bool)  # (valued term, regime)
    if row_regimes.any():
        is_nonzero = design.matrix[design.unique_row_index[rows]][:, valued_terms] != 0
        row_count = len(row_regimes)
        regime_indicator = csr_array((np.ones(row_count), (row_regimes, np.arange(row_count))))
        is_applicable = to_dense(regime_indicator @ is_nonzero).T > 0
        is_applicable[~is_applicable.any(axis=1)] = True

    patterns, term_patterns = np.unique(is_applicable, axis=0, return_inverse=True)
    weight_matrices = [build_weight_matrix(pattern[row_regimes]) for pattern in patterns]
    derivatives = np.stack(list(map(average_by_person, weight_matrices)), axis=1)

    price_terms = price_derivatives.term_indices
    offsets = GroupOffsets.from_problem(problem, excluded_terms=set(price_terms))
    if price_derivatives.effect_values is not None and price_derivatives.effect_values.nnz:
        # Each pattern has an appended term, whose derivative is 1 in that pattern alone.
        appended_terms = range(len(design.terms), len(design.terms) + len(patterns))
        effect_values = price_derivatives.effect_values[rows]
        mean_matrices = [
            csr_array(matrix / (matrix.sum(axis=1)[:, None] + TINY)) @ effect_values
            for matrix in weight_matrices
        ]
        offsets = offsets.append_maps(appended_terms, mean_matrices)
        price_terms = np.append(price_terms, appended_terms).astype(np.int64)
        indicators = np.tile(np.eye(len(patterns)), (len(derivatives), 1, 1))
        derivatives = np.concatenate([derivatives, indicators], axis=-1)

    if len(patterns) > 1:
        derivatives = derivatives[:, term_patterns]
    if np.allclose(derivatives, derivatives[0], rtol=1e-7, atol=0):
        derivatives = derivatives[:1]
    return derivatives, valued_terms, price_terms, offsets


def _compute_ratios(
    coef: FloatArray, derivatives: FloatArray, valued_terms: IntArray, price_terms: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Compute WTP and the marginal utility of money, each with shape (person, component, term)."""
    # Subtraction from 0.0 never gives -0.0, which would flip the sign of an infinite ratio.
    marginal_utility = 0.0 - np.matvec(derivatives[:, None], coef[..., price_terms])
    with np.errstate(all="ignore"):
        ratios = np.where(
            coef[..., valued_terms] == 0, 0.0, coef[..., valued_terms] / marginal_utility
        )
    return ratios, np.broadcast_to(marginal_utility, ratios.shape)


def compute_wtp(
    parameter_draws: ParameterDraws, price: str, by: str, population_weight: str | None
) -> pd.DataFrame:
    """Compute quantiles of each term's willingness to pay, in the units of `price`."""
    problem = parameter_draws.problem
    derivatives, valued_terms, price_terms, group_offsets = _compute_mean_derivatives(
        problem, price
    )
    term_names = pd.Index([problem.design.terms[index] for index in valued_terms], name="term")
    if by == "person":
        return _compute_individual_wtp(
            parameter_draws, derivatives, valued_terms, price_terms, group_offsets, term_names
        )

    varies_by_person = len(derivatives) > 1
    summarizer = PopulationSummarizer(
        parameter_draws,
        by,
        population_weight,
        distinguish_persons=varies_by_person,
        group_offsets=group_offsets,
    )
    if varies_by_person:
        derivatives = derivatives[summarizer.fitted_person_indices]

    def compute_person_values(coef: FloatArray) -> FloatArray:
        return np.concatenate(
            _compute_ratios(coef, derivatives, valued_terms, price_terms), axis=-1
        )

    def summarize_persons(values: FloatArray, weights: FloatArray) -> FloatArray:
        ratios, marginal_utility = np.split(values, 2)
        quantile_values = compute_weighted_quantiles(
            ratios, weights, [0.5, *PERSON_QUANTILE_LEVELS.values()]
        )
        return np.vstack(
            [quantile_values, compute_weighted_mean(1.0 * (marginal_utility <= 0), weights)]
        )

    statistics = summarizer.summarize_function(compute_person_values, summarize_persons)
    median, *other_quantiles, wrong_sign_fraction = np.moveaxis(statistics, 2, 0)

    columns = {
        "median": parameter_draws.compute_median(median),
        **parameter_draws.compute_interval(median),
    }
    if not np.array_equal(other_quantiles[0], other_quantiles[-1]):
        columns |= dict(
            zip(
                PERSON_QUANTILE_LEVELS,
                map(parameter_draws.compute_median, other_quantiles),
                strict=True,
            )
        )
    columns["wrong_sign"] = parameter_draws.compute_mean(wrong_sign_fraction)
    table = summarizer.build_table(columns, term_names)
    table.attrs["price"] = price
    return table


def _compute_individual_wtp(
    parameter_draws: ParameterDraws,
    derivatives: FloatArray,
    valued_terms: IntArray,
    price_terms: IntArray,
    group_offsets: GroupOffsets,
    term_names: pd.Index,
) -> pd.DataFrame:
    """Compute the median and interval of each fitted person's WTP, conditional on their choices.

    Segments are mixed by their conditional probabilities. Tastes are reported separately.
    """
    problem = parameter_draws.problem
    design = problem.design
    roles = problem.data.tasks.roles
    if parameter_draws.has_person_coefficients:
        draws = list(parameter_draws.iter_conditional_parameters(len(parameter_draws.populations)))
    else:
        draws = [
            problem.likelihood.condition_on_choices(
                population.transform_noise(design.person_covariates)
            )
            for population in parameter_draws.populations
        ]
    draws = list(map(group_offsets.add_to, draws))

    # A person who holds several components has a value under each. Otherwise they are pooled.
    is_by_component = problem.has_component_subsets
    # Each of these arrays has one row per person, or one row for all.
    person_count = max(len(derivatives), len(draws[0].coef), len(draws[0].log_weight))
    block_size = max(_MAX_BLOCK_ELEMENTS // (len(draws) * draws[0].coef[0].size), 1)

    def summarize_block(persons: slice) -> FloatArray:
        block_draws = [draw.select_persons(persons) for draw in draws]
        block_derivatives = derivatives[persons] if len(derivatives) > 1 else derivatives
        values = np.stack(
            [
                _compute_ratios(draw.coef, block_derivatives, valued_terms, price_terms)[0]
                for draw in block_draws
            ],
            axis=-1,
        )
        weights = np.stack(
            [compute_membership_probabilities(problem, draw) for draw in block_draws], axis=-1
        )
        weights = weights[:, :, None] + TINY
        values, weights = np.broadcast_arrays(values, weights)  # (person, component, term, draw)
        if not is_by_component:
            pooled_shape = (len(values), 1, len(valued_terms), -1)
            values = values.swapaxes(1, 2).reshape(pooled_shape)
            weights = weights.swapaxes(1, 2).reshape(pooled_shape)
        return compute_weighted_quantiles(values, weights, [0.5, *parameter_draws.interval_levels])

    offsets = range(0, person_count, block_size)
    summary = np.hstack([summarize_block(slice(offset, offset + block_size)) for offset in offsets])
    summary_shape = (3, len(design.persons), *summary.shape[2:])
    summary = np.broadcast_to(summary, summary_shape).reshape(3, -1).copy()
    if len(draws) == 1 and (is_by_component or draws[0].coef.shape[1] == 1):
        summary[1:] = np.nan  # a single value has no interval

    index_levels = [design.persons.rename(roles.person or roles.task), term_names]
    if is_by_component:
        index_levels.insert(1, pd.Index(problem.component_labels, name=problem.component_dim))
    index = pd.MultiIndex.from_product(index_levels)
    table = pd.DataFrame(summary.T, index, ["median", "lower", "upper"])
    table.attrs["ci_prob"] = parameter_draws.ci_prob
    return table
