"""Compare a counterfactual market with its baseline: shares, diversion and consumer surplus."""

from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.postestimation import consumer_surplus
from choicezoo.postestimation.design_rows import subtract_group_effects
from choicezoo.postestimation.market import Market
from choicezoo.postestimation.market_simulator import (
    build_share_weights,
    choose_replicate_count,
    compute_weighted_totals,
)
from choicezoo.problem.parameter_draws import ParameterDraws
from choicezoo.utils.labels import get_label_indices
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray

_CHANGE_TOLERANCE = 1e-12  # a smaller change is rounding error


class Scenario:
    """A counterfactual market and its baseline, as returned by a result's ``scenario``.

    Both markets use the same parameter draws and common random numbers, so the interval of a change
    is much narrower than that of a share. The results are ``shares``, ``diversion``, ``surplus``
    and ``draws``. Do not construct this class directly.

    Parameters
    ----------
    parameter_draws : ParameterDraws
        The result's posterior or Krinsky-Robb draws.
    market : Market
        The counterfactual market.
    baseline : Market
        The market to compare it with.
    price : str or None
        The price column.

    Attributes
    ----------
    price : str or None
        The column in whose units the consumer surplus is stated.
    ci_prob : float
        The probability of the equal-tailed intervals.
    """

    def __init__(
        self, parameter_draws: ParameterDraws, market: Market, baseline: Market, price: str | None
    ) -> None:
        self._parameter_draws = parameter_draws
        self._market = market
        self._baseline = baseline
        self.price = price
        self.ci_prob = parameter_draws.ci_prob
        if price is not None:
            # Validate the column now, although the surplus is computed lazily.
            market.perturb_column(price, "price=", relative=False)

        baseline_alts = baseline.design.alts
        market_alts = market.design.alts
        new_alts = market_alts[get_label_indices(market_alts, baseline_alts) < 0]
        self._alts = baseline_alts.append(new_alts).rename(market.data.tasks.roles.alt)
        self._is_paired = consumer_surplus.are_markets_paired(baseline, market)
        self._replicate_count = choose_replicate_count(parameter_draws, baseline.design)

        self._baseline_shares = self._compute_shares(baseline)
        self._market_shares = (
            self._baseline_shares if market is baseline else self._compute_shares(market)
        )

    def _compute_shares(self, market: Market) -> FloatArray:
        """Compute shares with shape (draw, alternative), which are 0 for absent alternatives."""
        parameter_draws = self._parameter_draws
        design = market.design
        replicate_count = (
            self._replicate_count
            if self._is_paired
            else choose_replicate_count(parameter_draws, design)
        )
        shares = np.zeros((len(parameter_draws.populations), len(self._alts)))
        values = compute_weighted_totals(
            parameter_draws, market, [design], [build_share_weights(market)], replicate_count
        )
        shares[:, get_label_indices(design.alts, self._alts)] = values[:, 0]
        return shares

    def against(self, other: Scenario) -> Scenario:
        """Compare this scenario's market with the market of another scenario.

        Parameters
        ----------
        other : Scenario
            A scenario from the same result, whose market becomes the baseline.

        Returns
        -------
        Scenario
            This scenario's market with the new baseline.

        Raises
        ------
        ValueError
            If ``other`` is not a scenario from the same result.
        """
        if not isinstance(other, Scenario) or other._market.problem is not self._market.problem:
            raise ValueError(
                "Markets are compared draw by draw, so both scenarios must come from one result."
            )
        price = self.price or other.price
        return Scenario(self._parameter_draws, self._market, other._market, price)

    @cached_property
    def shares(self) -> pd.DataFrame:
        """The market share of each alternative, and its change from the baseline.

        Returns
        -------
        pandas.DataFrame
            One row per alternative, with the columns ``share``, ``lower``, ``upper``,
            ``baseline``, ``change``, ``change_lower``, ``change_upper`` and ``p_rise``, the
            probability that the share increases.
        """
        parameter_draws = self._parameter_draws
        change = self._market_shares - self._baseline_shares
        columns = {
            "share": parameter_draws.compute_mean(self._market_shares),
            **parameter_draws.compute_interval(self._market_shares),
            "baseline": parameter_draws.compute_mean(self._baseline_shares),
            "change": parameter_draws.compute_mean(change),
            **parameter_draws.compute_interval(change, "change_"),
            "p_rise": self._compute_increase_probability(change),
        }
        return pd.DataFrame(columns, self._alts)

    def _compute_increase_probability(self, change: FloatArray) -> FloatArray:
        """Compute the fraction of draws with a positive change, or NaN without standard errors."""
        probability = (self._parameter_draws.select_random_draws(change) > _CHANGE_TOLERANCE).mean(
            axis=0
        )
        if len(change) <= 1:
            probability = probability * np.nan
        return np.asarray(probability)

    @cached_property
    def _diversion_source_mask(self) -> BoolArray:
        """The modified alternatives that lose share or, if none does, those that gain it."""
        change = self._parameter_draws.compute_mean(self._market_shares - self._baseline_shares)
        is_modified = self._find_modified_alternatives()
        loses_share = is_modified & (change < -_CHANGE_TOLERANCE)
        return loses_share if loses_share.any() else is_modified & (change > _CHANGE_TOLERANCE)

    def _find_modified_alternatives(self) -> BoolArray:
        """Return a mask of the alternatives whose design rows differ between the two markets.

        It selects all alternatives if the markets are not paired, or if no row differs.
        """
        alt_count = len(self._alts)
        if not self._is_paired:
            return np.ones(alt_count, bool)

        def encode_rows(design: DesignMatrix) -> IntArray:
            """Combine each row's task and alternative into one integer key."""
            alt_indices = get_label_indices(design.alts, self._alts)[design.alt]
            return offsets_to_group_indices(design.task_offsets) * alt_count + alt_indices

        old_design = self._baseline.design
        new_design = self._market.design
        old_keys = encode_rows(old_design)
        new_keys = encode_rows(new_design)
        common_keys, old_rows, new_rows = np.intersect1d(
            old_keys, new_keys, assume_unique=True, return_indices=True
        )

        term_count = len(self._market.problem.design.terms)
        change = (
            old_design.matrix[old_design.unique_row_index[old_rows], :term_count]
            - new_design.matrix[new_design.unique_row_index[new_rows], :term_count]
        )
        is_changed = abs(change).sum(axis=1) > 0
        if effect_change := subtract_group_effects(new_design, old_design, new_rows, old_rows):
            is_changed |= effect_change.matrix.count_nonzero(axis=1) > 0
        unmatched_keys = np.setxor1d(old_keys, new_keys, assume_unique=True)
        modified_keys = np.append(unmatched_keys, common_keys[is_changed])
        if not len(modified_keys):
            return np.ones(alt_count, bool)
        return np.isin(np.arange(alt_count), modified_keys % alt_count)

    @cached_property
    def diversion(self) -> pd.DataFrame:
        """The diversion ratios from the modified alternatives to each other alternative.

        A ratio is the fraction of the share lost by the modified alternatives that goes to one
        other alternative. If they only gain share, it is the fraction that comes from that
        alternative. The ratios sum to 1.

        Returns
        -------
        pandas.DataFrame
            One row per other alternative, with the columns ``diversion``, ``lower`` and ``upper``.
            ``columns.name`` lists the modified alternatives. The table is empty for picks (binary
            choices), where items do not substitute for each other.
        """
        parameter_draws = self._parameter_draws
        change = self._market_shares - self._baseline_shares
        if self._market.design.is_binary:
            is_source = np.zeros(len(self._alts), bool)
        else:
            is_source = self._diversion_source_mask
        is_destination = ~is_source & is_source.any()

        lost_share = -change[:, is_source].sum(axis=1, keepdims=True)
        gained_shares = change[:, is_destination]
        with np.errstate(all="ignore"):
            ratios = parameter_draws.compute_mean(gained_shares) / parameter_draws.compute_mean(
                lost_share
            )
            columns = {
                "diversion": ratios,
                **parameter_draws.compute_interval(gained_shares / lost_share),
            }

        direction = "from" if parameter_draws.compute_mean(lost_share)[0] > 0 else "to"
        name = None
        if is_source.any():
            name = f"{direction} {', '.join(map(str, self._alts[is_source]))}"
        return pd.DataFrame(columns, self._alts[is_destination]).rename_axis(columns=name)

    @cached_property
    def _surplus_values(self) -> FloatArray:
        """The change in consumer surplus, with shape (draw, measure)."""
        nesting = self._market.nesting
        if nesting and not nesting.has_inclusive_value:
            raise ValueError(
                "TreeLogit has no inclusive value (log-sum), so it has no surplus. Fit NestedLogit."
            )
        if not self._is_paired:
            raise ValueError(
                "A change in surplus needs the same persons, covariates, tasks and weights in both "
                "markets. Pass this market as it was before as baseline=, or state the change with "
                "change=."
            )

        values = consumer_surplus.compute_consumer_surplus(
            self._parameter_draws, self._baseline, self._market, self.price, self._replicate_count
        )
        return values[:, : len(self._surplus_measures)]

    @property
    def _has_surplus(self) -> bool:
        return self._is_paired and (
            self._market.nesting is None or self._market.nesting.has_inclusive_value
        )

    @property
    def _surplus_measures(self) -> list[str]:
        return ["utility"] if self.price is None else ["utility", "mean", "median"]

    @cached_property
    def surplus(self) -> pd.DataFrame:
        """The change in consumer surplus per task, or per person for picks (binary choices).

        It is the change in each person's log-sum, divided by their marginal utility of money.

        Returns
        -------
        pandas.DataFrame
            The columns are ``change``, ``lower``, ``upper`` and ``p_rise``. The row ``"utility"``
            is the mean change in log-sum. With a ``price``, the rows ``"mean"`` and ``"median"``
            are in money. ``"mean"`` is NaN if the distribution of the price coefficient reaches 0,
            since the mean then does not exist.

        Raises
        ------
        ValueError
            If the markets differ in persons, covariates, tasks or weights, or if the model is
            ``TreeLogit``.

        References
        ----------
        Small, K. A. and Rosen, H. S. (1981). Applied welfare economics with discrete choice models.
        Econometrica, 49(1), 105-130.
        """
        parameter_draws = self._parameter_draws
        values = self._surplus_values
        columns = {
            "change": parameter_draws.compute_median(values),
            **parameter_draws.compute_interval(values),
        }
        increase_probability = np.where(
            np.isnan(columns["lower"]), np.nan, self._compute_increase_probability(values)
        )
        return pd.DataFrame(columns | {"p_rise": increase_probability}, self._surplus_measures)

    @cached_property
    def draws(self) -> xr.Dataset:
        """The shares and the consumer surplus in each parameter draw.

        Returns
        -------
        xarray.Dataset
            ``share``, ``baseline`` and ``change`` with the dimensions ``draw`` and ``alt`` and, if
            it is defined, ``surplus`` with the dimensions ``draw`` and ``measure``.
        """
        variables = {
            "share": self._market_shares,
            "baseline": self._baseline_shares,
            "change": self._market_shares - self._baseline_shares,
        }
        draws = xr.Dataset(
            {
                name: (("draw", "alt"), self._parameter_draws.select_random_draws(values))
                for name, values in variables.items()
            },
            {"alt": self._alts.rename(None)},
        )
        if self._has_surplus:
            surplus_draws = self._parameter_draws.select_random_draws(self._surplus_values)
            coords = {"measure": self._surplus_measures}
            draws["surplus"] = xr.DataArray(surplus_draws, coords, ("draw", "measure"))
        return draws

    def __repr__(self) -> str:
        if self._market is self._baseline or not self._is_paired:
            tables = {"Shares": self.shares[["share", "lower", "upper"]]}
        else:
            tables = {"Shares": self.shares, "Diversion": self.diversion}
            if self._has_surplus:
                tables["Surplus"] = self.surplus

        return "\n\n".join(
            f"{name}, with {self.ci_prob * 100:g}% intervals\n"
            + table.to_string(float_format="{:.4f}".format, max_rows=40)
            for name, table in tables.items()
            if not table.empty
        )
