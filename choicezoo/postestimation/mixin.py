"""The post-estimation methods that a posterior fit and a point estimate share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import xarray as xr

from choicezoo.data.choice_data import ChoiceData
from choicezoo.data.read_table import TableLike
from choicezoo.postestimation import market_data
from choicezoo.postestimation.columns.metadata import get_required_columns
from choicezoo.postestimation.consumer_surplus import are_markets_paired
from choicezoo.postestimation.demand import Demand, compute_demand
from choicezoo.postestimation.elasticities import compute_elasticities
from choicezoo.postestimation.market import Market
from choicezoo.postestimation.market_data import ColumnChanges
from choicezoo.postestimation.part_worths import (
    AttributeGroups,
    compute_importance,
    compute_part_worths,
    summarize_heterogeneity,
)
from choicezoo.postestimation.population_summary import PopulationSummarizer
from choicezoo.postestimation.scenario import Scenario
from choicezoo.postestimation.wtp import compute_wtp
from choicezoo.problem.parameter_draws import ParameterDraws
from choicezoo.problem.problem import Problem
from choicezoo.utils.labels import format_values, get_label_indices
from choicezoo.utils.validation import validate_integer, validate_probability

type MarketInput = ChoiceData | TableLike | None

DEFAULT_DRAW_COUNT = 400
MIN_DRAW_COUNT = 20
MAX_DRAW_COUNT = 1024


class PostEstimationMixin(ABC):
    """Willingness to pay, part-worths and market simulation for a fitted model.

    Each method integrates over the population distribution under `draws` parameter draws, and gives
    equal-tailed intervals of probability `ci_prob`. No method refits the model.
    """

    _problem: Problem

    @abstractmethod
    def _draw_parameters(self, draws: int) -> ParameterDraws:
        """Return at most `draws` posterior draws, or the estimate and its Krinsky-Robb draws."""

    def _get_parameter_draws(self, draws: int, ci_prob: float) -> ParameterDraws:
        """Validate the user's `draws` and `ci_prob`, and return the parameter draws."""
        validate_integer("draws", draws, MIN_DRAW_COUNT, MAX_DRAW_COUNT)
        return replace(
            self._draw_parameters(draws), ci_prob=validate_probability("ci_prob", ci_prob)
        )

    def _build_market(
        self, data: MarketInput, add: Mapping[Any, Any] | None, population_weight: str | None
    ) -> Market:
        """Build the market of `data`, with the alternatives in `add`."""
        problem = self._problem
        new_alternatives = market_data.parse_new_alternatives(add)
        fitted_labels = [
            label
            for label in new_alternatives
            if get_label_indices([label], problem.design.alts)[0] >= 0
        ]
        if fitted_labels:
            raise ValueError(
                f"add= names {format_values(fitted_labels)}, which the fitted data have. Rename it."
            )

        choice_data = market_data.build_market_data(problem, data, population_weight)
        for label, alternative in new_alternatives.items():
            choice_data = market_data.add_alternative(problem, choice_data, label, alternative)
        return Market(problem, choice_data, new_alternatives, population_weight)

    def _resolve_price_column(self, price: str | None) -> str:
        """Return `price`, or by default the model's `wtp_space`."""
        price = price or self._problem.model.wtp_space
        if price is None:
            raise ValueError("Name the column that holds the price, as in price='cost'.")
        return price

    def wtp(
        self,
        price: str | None = None,
        *,
        by: str = "population",
        population_weight: str | None = None,
        draws: int = DEFAULT_DRAW_COUNT,
        ci_prob: float = 0.89,
    ) -> pd.DataFrame:
        """Compute the willingness to pay (WTP) for one unit of each term.

        WTP is the term's coefficient divided by the marginal utility of money, which is minus the
        derivative of utility with respect to ``price``, through the formula. Only quantiles are
        reported, since the ratio has no mean if the price coefficient can be near 0.

        Parameters
        ----------
        price : str, optional
            The price column. By default, the model's ``wtp_space``.
        by : {"population", "segment", "taste", "person"}, default "population"
            The groups to summarize. ``"person"`` gives each fitted person's WTP, conditional on
            their choices.
        population_weight : str, optional
            A column of survey weights, which multiplies any ``weight`` of the data.
        draws : int, default 400
            The number of parameter draws, from 20 to 1,024: evenly spaced posterior draws, or
            Krinsky-Robb draws around a point estimate.
        ci_prob : float, default 0.89
            The probability of the equal-tailed intervals. They are NaN for an estimate without
            standard errors.

        Returns
        -------
        pandas.DataFrame
            One row per group and term, in the units of ``price``. ``median`` is the median over
            persons, with the interval ``lower`` to ``upper``. If persons differ, ``q10``, ``q25``,
            ``q75`` and ``q90`` are other quantiles over persons. ``wrong_sign`` is the fraction of
            persons whose price coefficient is not negative. With ``by="person"``, the only columns
            are ``median``, ``lower`` and ``upper``.

        Raises
        ------
        ValueError
            If utility has no derivative with respect to ``price``, or if the model reads another
            column that was precomputed from it.

        References
        ----------
        Krinsky, I. and Robb, A. L. (1986). On approximating the statistical properties of
        elasticities. The Review of Economics and Statistics, 68(4), 715-719.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> result = cz.MNL("alt + time + cost").estimate(data)
        >>> wtp = result.wtp("cost")
        >>> list(wtp.columns)
        ['median', 'lower', 'upper', 'wrong_sign']
        >>> print(round(wtp.loc["time", "median"], 1))
        -0.1
        """
        parameter_draws = self._get_parameter_draws(draws, ci_prob)
        return compute_wtp(
            parameter_draws, self._resolve_price_column(price), by, population_weight
        )

    def elasticities(
        self,
        column: str,
        data: MarketInput = None,
        *,
        wrt: Any = None,
        add: Mapping[Any, Any] | None = None,
        population_weight: str | None = None,
        draws: int = DEFAULT_DRAW_COUNT,
        ci_prob: float = 0.89,
    ) -> xr.DataArray:
        """Compute own and cross elasticities of market shares with respect to a column.

        An entry is the percent change in the share of ``alt`` when ``column`` increases by 1% for
        the alternative ``wrt`` in every task. A column that describes the person or the task
        increases for all alternatives at once. Picks (binary choices) have only own elasticities.

        Parameters
        ----------
        column : str
            A numeric column that the model reads.
        data : ChoiceData or table, optional
            The market. By default, the fitted tasks. A plain table has a row for each alternative,
            with the fitted data's column names.
        wrt : label or list of labels, optional
            The alternatives for which ``column`` is varied. By default, all but the outside option.
        add : mapping, optional
            New alternatives by label. Each value is a ``NewAlternative``, or the label of a fitted
            alternative to copy.
        population_weight : str, optional
            A column of survey weights, which multiplies any ``weight`` of the data.
        draws : int, default 400
            The number of parameter draws, from 20 to 1,024: evenly spaced posterior draws, or
            Krinsky-Robb draws around a point estimate.
        ci_prob : float, default 0.89
            The probability of the equal-tailed intervals. They are NaN for an estimate without
            standard errors.

        Returns
        -------
        xarray.DataArray
            The elasticities, with the dimensions ``alt`` and ``wrt``, preceded by ``draw`` for a
            posterior. The coordinates ``median``, ``lower`` and ``upper`` summarize them.

        Raises
        ------
        ValueError
            If utility has no derivative with respect to ``column``, or if the model reads another
            column that was precomputed from it.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> result = cz.MNL("alt + time + cost").estimate(data)
        >>> elasticities = result.elasticities("cost", draws=20)
        >>> dict(elasticities.sizes)
        {'alt': 3, 'wrt': 3}
        >>> bool(elasticities.sel(alt="car", wrt="car") < 0)
        True
        """
        market = self._build_market(data, add, population_weight)
        return compute_elasticities(self._get_parameter_draws(draws, ci_prob), market, column, wrt)

    def scenario(
        self,
        data: MarketInput = None,
        *,
        change: ColumnChanges | None = None,
        add: Mapping[Any, Any] | None = None,
        remove: Any = None,
        baseline: MarketInput = None,
        price: str | None = None,
        population_weight: str | None = None,
        draws: int = DEFAULT_DRAW_COUNT,
        ci_prob: float = 0.89,
    ) -> Scenario:
        """Simulate a counterfactual market, and compare it with a baseline.

        Parameters
        ----------
        data : ChoiceData or table, optional
            The market. By default, the fitted tasks. A plain table has a row for each alternative,
            with the fitted data's column names.
        change : mapping, optional
            By column: a new value, a function of the old values, or a dict of those by alternative.
            A change that names no alternative skips those for which the column is a structural
            zero, such as the fare of walking.
        add : mapping, optional
            New alternatives by label. Each value is a ``NewAlternative``, or the label of a fitted
            alternative to copy.
        remove : label or list of labels, optional
            The alternatives to remove.
        baseline : ChoiceData or table, optional
            The market to compare with. By default, ``data`` before ``change``, ``add`` and
            ``remove``, or the fitted market if none of those three is given.
        price : str, optional
            The column in whose units the consumer surplus is stated. By default, the model's
            ``wtp_space``. Without either, the surplus is in utility only.
        population_weight : str, optional
            A column of survey weights, which multiplies any ``weight`` of the data.
        draws : int, default 400
            The number of parameter draws, from 20 to 1,024: evenly spaced posterior draws, or
            Krinsky-Robb draws around a point estimate.
        ci_prob : float, default 0.89
            The probability of the equal-tailed intervals. They are NaN for an estimate without
            standard errors.

        Returns
        -------
        Scenario
            The market shares and their changes, the diversion ratios and the consumer surplus.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> result = cz.MNL("alt + time + cost").estimate(data)
        >>> toll = result.scenario(
        ...     change={"cost": {"car": lambda cost: cost + 2}}, price="cost", draws=20
        ... )
        >>> bool(toll.shares.loc["car", "change"] < 0)
        True
        >>> list(toll.diversion.index)
        ['bus', 'rail']
        >>> list(toll.surplus.index)
        ['utility', 'mean', 'median']
        """
        problem = self._problem
        market = self._build_market(data, add, population_weight)
        baseline_market = market
        if add:
            baseline_market = replace(
                market, data=market_data.remove_alternatives(market.data, list(add))
            )
        if change is not None:
            changed_data = market_data.apply_changes(
                problem, market.data, change, "change=", market.new_alternatives
            )
            market = replace(market, data=changed_data)
        if remove is not None:
            market = replace(market, data=market_data.remove_alternatives(market.data, remove))

        if baseline is not None or (market is baseline_market and data is not None):
            baseline_data = market_data.build_market_data(problem, baseline, population_weight)
            candidate = replace(baseline_market, data=baseline_data)
            # If the model ignores labels, new products have no counterparts in the fitted market.
            if baseline is not None or market.is_labeled or are_markets_paired(candidate, market):
                baseline_market = candidate

        if price is None and problem.model.wtp_space in get_required_columns(problem):
            price = problem.model.wtp_space
        return Scenario(self._get_parameter_draws(draws, ci_prob), market, baseline_market, price)

    def demand(
        self,
        alt: Any,
        data: MarketInput = None,
        *,
        price: str | None = None,
        prices: Sequence[float] | None = None,
        relative: bool = False,
        cost: float | Mapping[Any, float] = 0.0,
        size: float = 1.0,
        add: Mapping[Any, Any] | None = None,
        population_weight: str | None = None,
        draws: int = DEFAULT_DRAW_COUNT,
        ci_prob: float = 0.89,
    ) -> Demand:
        """Compute one alternative's share and profit by price, with other prices held constant.

        Parameters
        ----------
        alt : label
            The alternative whose price varies.
        data : ChoiceData or table, optional
            The market. By default, the fitted tasks. A plain table has a row for each alternative,
            with the fitted data's column names.
        price : str, optional
            The price column. By default, the model's ``wtp_space``.
        prices : sequence of float, optional
            Either ``(lowest, highest)``, or a list of 3 to 1,000 candidate prices. By default, the
            fitted range, or ``(0.5, 2)`` if ``relative``. Within a range, a price that enters as a
            factor or in steps is evaluated at its fitted levels.
        relative : bool, default False
            If True, each of ``prices`` multiplies the current price in each task. Otherwise it is
            the price in every task.
        cost : float or mapping, default 0.0
            The unit cost of ``alt``. With a dict by alternative, profit is summed over all the
            alternatives in it, which accounts for cannibalization.
        size : float, default 1.0
            The market size, as a number of choices.
        add : mapping, optional
            New alternatives by label. Each value is a ``NewAlternative``, or the label of a fitted
            alternative to copy.
        population_weight : str, optional
            A column of survey weights, which multiplies any ``weight`` of the data.
        draws : int, default 400
            The number of parameter draws, from 20 to 1,024: evenly spaced posterior draws, or
            Krinsky-Robb draws around a point estimate.
        ci_prob : float, default 0.89
            The probability of the equal-tailed intervals. They are NaN for an estimate without
            standard errors.

        Returns
        -------
        Demand
            The share and profit at each price, and the price that maximizes expected profit.

        Warns
        -----
        UserWarning
            If expected profit is highest at an end of the range of prices.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> result = cz.MNL("alt + time + cost").estimate(data)
        >>> fares = result.demand("rail", price="cost", prices=[2, 4, 8], cost=1.5, draws=20)
        >>> list(fares.table.columns)
        ['share', 'lower', 'upper', 'profit', 'profit_lower', 'profit_upper']
        >>> print(fares.best["price"])
        4.0
        """
        market = self._build_market(data, add, population_weight)
        parameter_draws = self._get_parameter_draws(draws, ci_prob)
        price_column = self._resolve_price_column(price)
        return compute_demand(
            parameter_draws, market, alt, price_column, prices, relative, cost, size
        )

    def part_worths(
        self,
        groups: AttributeGroups = None,
        *,
        by: str = "population",
        population_weight: str | None = None,
        draws: int = DEFAULT_DRAW_COUNT,
        ci_prob: float = 0.89,
    ) -> pd.DataFrame:
        """Compute the mean utility of each level, relative to the first level of its attribute.

        Terms that read the same columns form one attribute. A numeric attribute with more than 12
        values is reported at seven of them. Columns that describe the person are fixed at their
        mean, or at their most frequent level.

        Parameters
        ----------
        groups : mapping, optional
            Columns to join into one attribute, as in ``{"brand": ["canon", "sony"]}``.
        by : {"population", "segment", "taste"}, default "population"
            The groups of persons to summarize.
        population_weight : str, optional
            A column of survey weights, which multiplies any ``weight`` of the data.
        draws : int, default 400
            The number of parameter draws, from 20 to 1,024: evenly spaced posterior draws, or
            Krinsky-Robb draws around a point estimate.
        ci_prob : float, default 0.89
            The probability of the equal-tailed intervals. They are NaN for an estimate without
            standard errors.

        Returns
        -------
        pandas.DataFrame
            One row per group, ``attribute`` and ``level``, with the columns ``worth``, ``lower``
            and ``upper``.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> result = cz.MNL("alt + time + cost").estimate(data)
        >>> list(result.part_worths().loc["mode"].index)
        ['bus', 'car', 'rail']
        """
        parameter_draws = self._get_parameter_draws(draws, ci_prob)
        summarizer = PopulationSummarizer(parameter_draws, by, population_weight)
        return compute_part_worths(parameter_draws, summarizer, groups)

    def importance(
        self,
        groups: AttributeGroups = None,
        *,
        by: str = "population",
        population_weight: str | None = None,
        draws: int = DEFAULT_DRAW_COUNT,
        ci_prob: float = 0.89,
    ) -> pd.DataFrame:
        """Compute the relative importance of each attribute.

        Importance is the range of an attribute's part-worths as a fraction of the sum of all
        attributes' ranges. It is computed for each person and then averaged, and it depends on the
        range of levels in the fitted data.

        Parameters
        ----------
        groups : mapping, optional
            Columns to join into one attribute, as in ``{"brand": ["canon", "sony"]}``.
        by : {"population", "segment", "taste"}, default "population"
            The groups of persons to summarize.
        population_weight : str, optional
            A column of survey weights, which multiplies any ``weight`` of the data.
        draws : int, default 400
            The number of parameter draws, from 20 to 1,024: evenly spaced posterior draws, or
            Krinsky-Robb draws around a point estimate.
        ci_prob : float, default 0.89
            The probability of the equal-tailed intervals. They are NaN for an estimate without
            standard errors.

        Returns
        -------
        pandas.DataFrame
            One row per group and ``attribute``, with the columns ``importance``, ``lower`` and
            ``upper``.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> result = cz.MNL("alt + time + cost").estimate(data)
        >>> importance = result.importance()["importance"]
        >>> list(importance.index)
        ['mode', 'time', 'cost']
        >>> print(round(importance.sum(), 2))
        1.0
        """
        parameter_draws = self._get_parameter_draws(draws, ci_prob)
        summarizer = PopulationSummarizer(parameter_draws, by, population_weight)
        return compute_importance(parameter_draws, summarizer, groups)

    def spread(
        self,
        *,
        by: str = "population",
        population_weight: str | None = None,
        draws: int = DEFAULT_DRAW_COUNT,
        ci_prob: float = 0.89,
    ) -> pd.DataFrame:
        """Summarize preference heterogeneity: the distribution of each coefficient over persons.

        Parameters
        ----------
        by : {"population", "segment", "taste"}, default "population"
            The groups of persons to summarize.
        population_weight : str, optional
            A column of survey weights, which multiplies any ``weight`` of the data.
        draws : int, default 400
            The number of parameter draws, from 20 to 1,024: evenly spaced posterior draws, or
            Krinsky-Robb draws around a point estimate.
        ci_prob : float, default 0.89
            The probability of the equal-tailed intervals. They are NaN for an estimate without
            standard errors.

        Returns
        -------
        pandas.DataFrame
            One row per group and ``term``. ``median`` is the median over persons, with the interval
            ``lower`` to ``upper``. ``q10``, ``q25``, ``q75`` and ``q90`` are other quantiles over
            persons. ``positive`` is the fraction of persons with a positive coefficient, with the
            interval ``positive_lower`` to ``positive_upper``.
        """
        parameter_draws = self._get_parameter_draws(draws, ci_prob)
        return summarize_heterogeneity(
            parameter_draws, PopulationSummarizer(parameter_draws, by, population_weight)
        )
