"""Compute one alternative's share and profit over a range of prices, and its optimal price."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.interpolate import CubicSpline
from scipy.sparse import csr_array

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.postestimation.columns.applicability import read_numeric_column
from choicezoo.postestimation.columns.derived import check_derived_columns_for_change
from choicezoo.postestimation.columns.levels import get_level_mask, get_outlier_mask
from choicezoo.postestimation.market import Market
from choicezoo.postestimation.market_data import get_alternative_mask, with_column_values
from choicezoo.postestimation.market_simulator import (
    choose_replicate_count,
    compute_weighted_totals,
)
from choicezoo.problem.parameter_draws import ParameterDraws
from choicezoo.problem.posterior_draws import get_thinned_indices
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values, get_label_indices
from choicezoo.utils.typing import FloatArray

MAX_PRICE_COUNT = 1000
_INITIAL_GRID_SIZE = 17  # prices at which the model is first evaluated over a range
_INTERPOLATION_GRID_SIZE = 1001
_STEP_GRID_SIZE = 101  # prices that are evaluated if utility has steps in price
_MAX_RELATIVE_PROFIT_DROP = 0.03  # from the maximum to an adjacent grid point
_MAX_REFINEMENT_COUNT = 6
_DEFAULT_MULTIPLIER_RANGE = (0.5, 2.0)


@dataclass(frozen=True, eq=False, repr=False)
class Demand:
    """The demand and profit curves of one alternative, as returned by a result's ``demand``.

    Attributes
    ----------
    alt : label
        The alternative whose price varies.
    table : pandas.DataFrame
        One row per price, with the columns ``share``, ``lower``, ``upper``, ``profit``,
        ``profit_lower`` and ``profit_upper``.
    best : pandas.Series
        The ``price`` that maximizes expected profit, with its ``share`` and ``profit``. ``lower``
        and ``upper`` bound the interval of the per-draw optimal price. ``p_edge`` is the fraction
        of draws whose optimal price is an end of the range.
    draws : xarray.Dataset
        ``share`` and ``profit`` by draw and price, and ``best``, the optimal price of each draw.
    ci_prob : float
        The probability of the equal-tailed intervals.
    """

    alt: Any
    table: pd.DataFrame
    best: pd.Series
    draws: xr.Dataset
    ci_prob: float

    def __repr__(self) -> str:
        best = self.best
        interval = ""
        if np.isfinite(best["lower"]):
            bounds = f"{best['lower']:.4g} to {best['upper']:.4g}"
            interval = f" ({self.ci_prob * 100:g}% interval {bounds})"
        return (
            f"The best {self.table.index.name} for {format_values([self.alt])} is "
            f"{best['price']:.4g}{interval}, with a share of {best['share']:.1%} and a profit of "
            f"{best['profit']:.4g}."
        )


def _build_price_grid(
    market: Market, price: str, prices: Sequence[float] | None, relative: bool
) -> tuple[FloatArray, bool]:
    """Return the initial prices to evaluate, and whether to interpolate between them."""
    problem = market.problem
    if prices is None and relative:
        prices = _DEFAULT_MULTIPLIER_RANGE
    elif prices is None:
        levels = _get_price_levels(problem, price)
        prices = (float(levels[0]), float(levels[-1]))

    grid = np.unique(np.asarray(prices, float))
    if not 2 <= len(grid) <= MAX_PRICE_COUNT or not np.isfinite(grid).all():
        raise ValueError(
            f"prices= must be (lowest, highest), or a list of 3 to {MAX_PRICE_COUNT:,} prices."
        )
    if len(grid) > 2:
        return grid, False

    has_derivative, has_step = _classify_price(problem, price)
    if relative or not has_step:
        return np.linspace(grid[0], grid[1], _INITIAL_GRID_SIZE), True

    # Profit is discontinuous at each step, so it cannot be interpolated.
    candidates = np.unique(read_numeric_column(problem.data, price)[get_level_mask(problem, price)])
    candidates = candidates[(candidates >= grid[0]) & (candidates <= grid[1])]
    if price in problem.encoder.factor_columns and len(candidates) > 1:
        return candidates, False
    candidates = candidates[get_thinned_indices(len(candidates), _STEP_GRID_SIZE)]
    regular_grid = np.linspace(grid[0], grid[1], _STEP_GRID_SIZE) if has_derivative else grid
    return np.union1d(candidates, regular_grid), False


def _get_price_levels(problem: Problem, price: str) -> FloatArray:
    """Return the sorted fitted prices, without structural zeros and outliers."""
    is_level = get_level_mask(problem, price) & ~get_outlier_mask(problem, price)
    return np.unique(read_numeric_column(problem.data, price)[is_level])


def _classify_price(problem: Problem, price: str) -> tuple[bool, bool]:
    """Return whether any term has a nonzero derivative in `price`, and whether any has steps."""
    if price in problem.encoder.factor_columns:
        return False, True
    inputs = problem.encoder.get_term_columns() + problem.encoder.get_block_columns()
    is_price_term = np.array([price in columns for columns in inputs])
    if price in problem.design.terms and is_price_term.sum() == 1:
        return True, False
    has_derivative = Market.from_fitted_data(problem).classify_terms(price, "price=")[0]
    return bool(has_derivative.any()), bool((is_price_term & ~has_derivative).any())


def _refine_price_grid(
    parameter_draws: ParameterDraws,
    evaluate_prices: Callable[[FloatArray], FloatArray],
    grid: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Add prices around the maximum of expected profit until the curve is smooth there.

    Return the refined grid and its values, then a fine grid that covers the maxima of all draws and
    its interpolated values. Values have shape (draw, price, 2), for share and profit.
    """
    values = evaluate_prices(grid)
    for remaining_refinements in range(_MAX_REFINEMENT_COUNT, -1, -1):
        expected_profit = parameter_draws.compute_mean(values)[:, 1]
        best_index = int(expected_profit.argmax())
        bracket = _get_padded_slice(best_index, best_index, len(grid))
        tolerance = _MAX_RELATIVE_PROFIT_DROP * abs(expected_profit.max())
        is_smooth = np.ptp(expected_profit[bracket]) <= tolerance
        if not remaining_refinements or is_smooth:
            break

        point_count = _INITIAL_GRID_SIZE // 2 + 2
        new_prices = np.linspace(grid[bracket][0], grid[bracket][-1], point_count)[1:-1]
        grid, order = np.unique(np.append(grid, new_prices), return_index=True)
        values = np.hstack([values, evaluate_prices(new_prices)])[:, order]
    if not is_smooth:  # a spline would overshoot at the discontinuity
        return grid, values, grid, values

    best_indices = values[..., 1].argmax(axis=1)
    bracket = _get_padded_slice(int(best_indices.min()), int(best_indices.max()), len(grid))
    knots = grid[_get_padded_slice(bracket.start, bracket.stop - 1, len(grid))]
    fractional_indices = np.linspace(bracket.start, bracket.stop - 1, _INTERPOLATION_GRID_SIZE)
    fine_grid = np.interp(fractional_indices, range(len(grid)), grid)
    spline = CubicSpline(knots, values[:, np.isin(grid, knots)], axis=1)
    return grid, values, fine_grid, spline(fine_grid)


def _get_padded_slice(first_index: int, last_index: int, length: int) -> slice:
    """Return the inclusive index range, extended by 1 on each side within `range(length)`."""
    return slice(max(first_index - 1, 0), min(last_index + 2, length))


def compute_demand(
    parameter_draws: ParameterDraws,
    market: Market,
    alt: Any,
    price: str,
    prices: Sequence[float] | None,
    relative: bool,
    cost: float | Mapping[Any, float],
    size: float,
) -> Demand:
    """Compute the share and profit of `alt` by price. The arguments are those of `demand`."""
    data = market.data
    design = market.design
    current_prices = market.read_column(price, "price=")
    is_target = get_alternative_mask([alt], data, "demand")
    grid, should_interpolate = _build_price_grid(market, price, prices, relative)

    costs = dict(cost) if isinstance(cost, Mapping) else {alt: cost}
    is_finite = all(
        isinstance(value, Real) and np.isfinite(value) for value in (*costs.values(), size)
    )
    if not is_finite or size <= 0:
        raise ValueError(
            "cost= must be a number or a dict of numbers by alternative, and size= must be above 0."
        )
    is_in_portfolio = get_alternative_mask(costs, data, "cost=")
    if not is_in_portfolio[is_target].all():
        raise ValueError(f"cost= lacks {format_values([alt])}, whose price is being set. Add it.")
    unit_costs = np.zeros(len(is_in_portfolio))
    unit_costs[get_label_indices(costs, design.alts)] = list(costs.values())

    def build_row_weights(grid_value: float) -> csr_array:
        """Build the weights (2, row) that sum probabilities to the share and the profit."""
        target_prices = grid_value * (current_prices if relative else 1)
        row_prices = np.where(is_target[design.alt], target_prices, current_prices)
        margins = size * is_in_portfolio[design.alt] * (row_prices - unit_costs[design.alt])
        return csr_array(market.row_share_weights * [is_target[design.alt], margins])

    def build_design(grid_value: float) -> DesignMatrix:
        new_value = (lambda old_prices: old_prices * grid_value) if relative else grid_value
        repriced_data = with_column_values(data, price, new_value, is_target)
        check_derived_columns_for_change(market.problem, data, repriced_data, price)
        return replace(market, data=repriced_data).design

    def evaluate_prices(grid_values: FloatArray) -> FloatArray:
        replicate_count = choose_replicate_count(parameter_draws, design)
        variants = [*map(build_design, grid_values)]
        row_weights = [*map(build_row_weights, grid_values)]
        return compute_weighted_totals(
            parameter_draws, market, variants, row_weights, replicate_count
        )

    if should_interpolate:
        grid, values, fine_grid, fine_values = _refine_price_grid(
            parameter_draws, evaluate_prices, grid
        )
    else:
        values = evaluate_prices(grid)
        fine_grid = grid
        fine_values = values

    share = values[..., 0]
    profit = values[..., 1]
    columns = {
        "share": parameter_draws.compute_mean(share),
        **parameter_draws.compute_interval(share),
    }
    columns |= {
        "profit": parameter_draws.compute_mean(profit),
        **parameter_draws.compute_interval(profit, "profit_"),
    }

    expected_values = parameter_draws.compute_mean(fine_values)
    best_index = int(expected_values[:, 1].argmax())
    best_price = fine_grid[best_index]
    draw_best_prices = fine_grid[fine_values[..., 1].argmax(axis=1)]
    price_bounds = grid[[0, -1]]
    best = {"price": best_price, **parameter_draws.compute_interval(draw_best_prices)}
    best |= {"share": expected_values[best_index, 0], "profit": expected_values[best_index, 1]}
    best["p_edge"] = np.isin(
        parameter_draws.select_random_draws(draw_best_prices), price_bounds
    ).mean()
    if best_price in price_bounds:
        warnings.warn(
            f"Profit is highest at {best_price:g}, an end of the range, so the best price may lie "
            "beyond it. Widen prices=, though prices outside the fitted range are extrapolated. If "
            "some persons' price coefficients are near 0 or above, profit may be unbounded.",
            stacklevel=3,
        )

    draws = xr.Dataset(
        {
            "share": (("draw", "price"), parameter_draws.select_random_draws(share)),
            "profit": (("draw", "price"), parameter_draws.select_random_draws(profit)),
            "best": ("draw", parameter_draws.select_random_draws(draw_best_prices)),
        },
        {"price": grid},
    )
    index = pd.Index(grid, name=f"multiple of {price}" if relative else price)
    table = pd.DataFrame(columns, index)
    return Demand(alt, table, pd.Series(best, dtype=float), draws, parameter_draws.ci_prob)
