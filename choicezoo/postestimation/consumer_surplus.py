"""Compute the change in consumer surplus between two markets.

It is the change in each person's expected maximum utility (the log-sum), divided by their marginal
utility of money. The latter is minus the derivative of the log-sum as all prices increase, averaged
over the two markets. The result is exact if all alternatives share one linear price term, and is
otherwise accurate to second order. No payment compensates a person whose marginal utility of money
is not positive, so their change in surplus is infinite.
"""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.postestimation.design_rows import replace_rows
from choicezoo.postestimation.market import Market
from choicezoo.postestimation.market_simulator import MarketSimulator
from choicezoo.postestimation.price_derivatives import compute_price_derivatives, get_row_weights
from choicezoo.problem.parameter_draws import ParameterDraws, compute_weighted_quantiles
from choicezoo.utils.typing import FloatArray, IntArray

_UTILITY_TOLERANCE = 1e-12  # a smaller change in utility is rounding error


def are_markets_paired(first: Market, second: Market) -> bool:
    """Return whether two markets have the same persons, covariates, weights and tasks.

    For binary choices, the tasks may differ.
    """
    first_tasks = first.data.tasks
    second_tasks = second.data.tasks
    first_covariates = _flatten_covariates(first)
    second_covariates = _flatten_covariates(second)
    if not first_tasks.persons.equals(second_tasks.persons):
        return False
    if not np.array_equal(first_covariates, second_covariates):
        return False
    if first_tasks.is_binary:
        return _is_proportional(_get_units(first)[1], _get_units(second)[1])
    return (
        np.array_equal(first_tasks.person, second_tasks.person)
        and np.array_equal(_get_task_labels(first), _get_task_labels(second))
        and _is_proportional(first.task_weights, second.task_weights)
    )


def _flatten_covariates(market: Market) -> FloatArray:
    person_covariates = market.design.person_covariates
    return np.append(person_covariates.covariates, person_covariates.membership)


def _get_task_labels(market: Market) -> np.ndarray:
    tasks = market.data.tasks
    return np.asarray(
        market.data.table[tasks.roles.task].to_numpy()[tasks.rows[tasks.task_offsets[:-1]]]
    )


def _is_proportional(first: FloatArray, second: FloatArray) -> bool:
    return np.allclose(first / first.sum(), second / second.sum(), rtol=1e-9, atol=0)


def _get_units(market: Market) -> tuple[IntArray, FloatArray]:
    """Return each task's unit index, and each unit's weight.

    Surplus is reported per unit, which is a task, or all the binary choices of one person.
    """
    design = market.design
    unit_indices = design.person if design.is_binary else np.arange(len(design.person))
    return unit_indices, np.bincount(unit_indices, design.weight) / np.bincount(unit_indices)


def _build_priced_designs(market: Market, price: str) -> tuple[list[DesignMatrix], float]:
    """Return designs of the priced rows before and after a step in price, and that step.

    A task without a priced row, such as a season ticket holder's, keeps one row. That row gets the
    mean price derivative of the fitted rows, so the marginal utility of money does not depend on
    how the exemption was coded. That mean omits group effects, which are 0 in the population.
    """
    derivatives = compute_price_derivatives(market, price)
    row_mask = derivatives.has_derivative
    task_offsets = market.design.task_offsets[:-1]
    unpriced_rows = task_offsets[~np.logical_or.reduceat(row_mask, task_offsets)]

    perturbed_design = derivatives.perturbed_design
    if len(unpriced_rows):
        fitted_derivatives = compute_price_derivatives(
            Market.from_fitted_data(market.problem), price
        )
        is_priced = fitted_derivatives.has_derivative
        weights = get_row_weights(fitted_derivatives.perturbed_design)[is_priced]
        mean_derivative = np.average(fitted_derivatives.values[is_priced], 0, weights)

        new_rows = perturbed_design.get_rows(unpriced_rows)
        new_rows[:, derivatives.term_indices] += derivatives.step * mean_derivative
        perturbed_design = replace_rows(perturbed_design, unpriced_rows, new_rows)
        row_mask[unpriced_rows] = True

    designs = [
        replace(design.select_rows(row_mask), is_binary=False, has_outside_option=False)
        for design in (market.design, perturbed_design)
    ]
    return designs, derivatives.step


class _LogSumEvaluator:
    """One market's log-sums and their price derivatives, with shape (component, replicate, unit).

    Attributes
    ----------
    simulator
        The market, replicated over simulated persons.
    task_counts
        The number of tasks in each unit.
    """

    def __init__(self, market: Market, price: str | None, replicate_count: int) -> None:
        unit_indices, _ = _get_units(market)
        task_count = len(unit_indices)
        self.simulator = MarketSimulator(
            market, [market.design], replicate_count, keeps_utility_levels=True
        )
        self._task_to_unit = csr_array((np.ones(task_count), (np.arange(task_count), unit_indices)))
        self.task_counts = np.bincount(unit_indices)
        if price is not None:
            designs, self._price_step = _build_priced_designs(market, price)
            self._price_simulator = MarketSimulator(
                market, designs, replicate_count, keeps_utility_levels=True
            )

    def _sum_by_unit(self, values: FloatArray) -> FloatArray:
        if self._task_to_unit.shape[0] == self._task_to_unit.shape[1]:
            return values
        sums = np.asarray(values.reshape(-1, values.shape[-1]) @ self._task_to_unit)
        return sums.reshape(*values.shape[:2], -1)

    def compute_log_sums(self, parameters: LikelihoodParameters, level_draw: int) -> FloatArray:
        return self._sum_by_unit(self.simulator.compute_log_sums(parameters, level_draw))

    def compute_marginal_utility(
        self, parameters: LikelihoodParameters, level_draw: int
    ) -> FloatArray:
        """Compute minus the price derivative of the log-sum, summed over each unit's tasks."""
        original, perturbed = np.split(
            self._price_simulator.compute_log_sums(parameters, level_draw), 2, axis=-1
        )
        return self._sum_by_unit(original - perturbed) / self._price_step


def compute_consumer_surplus(
    parameter_draws: ParameterDraws,
    baseline: Market,
    market: Market,
    price: str | None,
    replicate_count: int,
) -> FloatArray:
    """Compute the change in consumer surplus from `baseline` to `market`, with shape (draw, 3).

    The columns are the mean in utility, and the mean and the median in money. The mean in money is
    NaN if the distribution of the price coefficient reaches 0, since it then does not exist.
    """
    baseline_evaluator = _LogSumEvaluator(baseline, price, replicate_count)
    market_evaluator = _LogSumEvaluator(market, price, replicate_count)
    unit_indices, unit_weights = _get_units(baseline)
    unit_persons = baseline.design.person[np.unique(unit_indices, return_index=True)[1]]
    simulated_persons = unit_persons * replicate_count + np.arange(replicate_count)[:, None]

    def compute_measures(parameters: LikelihoodParameters, level_draw: int) -> list[float]:
        utility_change = market_evaluator.compute_log_sums(parameters, level_draw)
        utility_change = utility_change - baseline_evaluator.compute_log_sums(
            parameters, level_draw
        )
        # `log_weight` has one row for each simulated person, or one row for all.
        person_rows = simulated_persons % len(parameters.log_weight)
        component_weights = np.exp(parameters.log_weight).T[:, person_rows]
        weights = np.broadcast_to(component_weights * unit_weights, utility_change.shape)
        mean_utility_change = np.average(utility_change, weights=weights)
        if price is None:
            return [mean_utility_change, np.nan, np.nan]

        marginal_utility = (
            baseline_evaluator.compute_marginal_utility(parameters, level_draw)
            + market_evaluator.compute_marginal_utility(parameters, level_draw)
        ) / (baseline_evaluator.task_counts + market_evaluator.task_counts)
        is_affected = (abs(utility_change) > _UTILITY_TOLERANCE) & (weights > 0)
        money_change = np.where(
            is_affected, utility_change / np.where(marginal_utility > 0, marginal_utility, 0.0), 0
        )
        has_mean = (marginal_utility[is_affected] > 0).all()
        mean_money_change = np.average(money_change, weights=weights) if has_mean else np.nan
        (median_money_change,) = compute_weighted_quantiles(
            money_change.ravel(), weights.ravel(), [0.5]
        )
        return [mean_utility_change, mean_money_change, median_money_change]

    simulator = baseline_evaluator.simulator
    has_new_levels = simulator.has_new_levels or market_evaluator.simulator.has_new_levels
    return parameter_draws.evaluate_over_new_levels(
        compute_measures, simulator.person_covariates, simulator.person_count, has_new_levels
    )
