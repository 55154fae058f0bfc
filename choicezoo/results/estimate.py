"""The point estimate of a model, with its standard errors and information criteria."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from choicezoo.estimation.point_estimate import PointEstimate, compute_standard_errors
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.spec import ParameterDict
from choicezoo.problem import covariance
from choicezoo.problem.covariance import StandardErrorKind
from choicezoo.problem.parameter_draws import ParameterDraws
from choicezoo.problem.parameter_table import flatten_parameters
from choicezoo.problem.problem import Problem
from choicezoo.results.display import make_estimate_card
from choicezoo.results.result import Result
from choicezoo.serialization.schema import (
    LIKELIHOOD_PARAMETERS_SCHEMA,
    POINT_ESTIMATE_SCHEMA,
    decode_diagnostics,
    encode_diagnostics,
)
from choicezoo.utils.typing import FloatArray


class Estimate(Result):
    """The point estimate of a model, as returned by its ``estimate`` method.

    An estimate also has all the methods of `Result`, such as ``predict``, ``score`` and ``wtp``.
    Its intervals come from Krinsky-Robb draws around the estimate.

    Parameters
    ----------
    problem : Problem
        The model bound to its encoded data. The library supplies all three arguments.
    point : PointEstimate
        The output of the estimator.
    se : {"hessian", "robust", "clustered"}, optional
        The type of standard errors. See `with_se` for the default.

    Attributes
    ----------
    params : xarray.Dataset
        The estimates, with the same variable names and dimensions as the posterior.
    se : xarray.Dataset or None
        The standard errors, in the layout of `params`. A parameter at a bound has NaN. It is None
        if the method gives no standard errors.
    se_kind : {"hessian", "robust", "clustered"}
        The type of the standard errors.
    loglik : float
        The log-likelihood at the estimate, with individual-level parameters and group effects
        integrated out unless `conditional` is true. It is the only attribute that depends on the
        scale of survey weights.
    conditional : bool
        Whether `loglik` is conditional on estimated individual-level or item-level parameters.
    method : str
        The name of the estimator.
    notes : tuple of str
        Diagnostic messages, such as a parameter at a bound or a failure to converge.
    trace : pandas.DataFrame
        A row for each iteration (``round``) of the multi-taste paper's algorithms. It is empty for
        other estimators.
    aic, bic : float
        Information criteria, where lower is better. Each ``group_sd`` counts as one parameter, and
        the group effects count as none.

    See Also
    --------
    Fit : A posterior distribution.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> estimate = cz.MNL("alt + time + cost").estimate(data)
    >>> list(estimate.summary().columns)
    ['estimate', 'se']
    >>> bool(estimate.params["coef"].sel(term="cost") < 0)
    True
    """

    def __init__(
        self, problem: Problem, point: PointEstimate, se: StandardErrorKind | None = None
    ) -> None:
        super().__init__(problem)
        if se is None:
            se = covariance.select_default_se_kind(problem, point)
        self._point_estimate = point
        self.method = point.method
        self.notes = tuple(map(str, point.diagnostics + point.bound_diagnostics))
        self.conditional = point.is_conditional
        self.se_kind = se
        self.loglik = point.loglik * problem.data.tasks.weight_scale
        self.params = problem.to_dataset(point.params)

        self._covariance_factor = covariance.compute_covariance_factor_by_type(problem, point, se)
        self._independent_errors = covariance.compute_independent_errors(
            point, problem.parameter_specs
        )
        standard_errors = point.se
        if self._covariance_factor is not None and standard_errors is not None:
            # A NaN marks a parameter at a bound, and is retained for every type of covariance.
            standard_errors = standard_errors | {
                name: np.where(
                    np.isnan(standard_errors[name]),
                    np.nan,
                    np.hypot(values, self._independent_errors.get(name, 0)),
                )
                for name, values in compute_standard_errors(self._covariance_factor).items()
            }
        self.se = None if standard_errors is None else problem.to_dataset(standard_errors)
        self.trace = pd.DataFrame(point.trace, pd.RangeIndex(1, len(point.trace) + 1, name="round"))

    def with_se(self, se: StandardErrorKind) -> Self:
        """Return the same estimate with another type of standard errors and intervals.

        An estimate starts with ``"hessian"``. Under survey weights it starts with ``"clustered"``
        if a person has several tasks, and otherwise with ``"robust"``.

        Parameters
        ----------
        se : {"hessian", "robust", "clustered"}
            ``"hessian"`` inverts the observed information, and assumes a correct model.
            ``"robust"`` is the sandwich estimator, which allows for misspecification and survey
            weights. ``"clustered"`` also allows for dependence among a person's tasks.

        Returns
        -------
        Estimate
            A new estimate with the same `params`.

        Raises
        ------
        ValueError
            If the estimator gives no covariance, or if ``se="clustered"`` and the data have fewer
            than two persons.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> cz.MNL("alt + time + cost").estimate(data).with_se("clustered").se_kind
        'clustered'
        """
        return type(self)(self._problem, self._point_estimate, se)

    @property
    def aic(self) -> float:
        """Akaike information criterion, where lower is better.

        It is NaN if `loglik` is conditional. Survey weights are scaled to a mean of 1, and the
        number of parameters is replaced by the trace of the design-effect matrix, as in Lumley
        and Scott's design-based AIC.
        """
        return self._compute_information_criterion(2, self._design_effect)

    @property
    def bic(self) -> float:
        """Bayesian information criterion, where lower is better.

        The sample size is the number of tasks, for every model. Frequency weights count as tasks,
        and survey weights are treated as in `aic`.
        """
        return self._compute_information_criterion(
            np.log(self._problem.design.weight.sum()), self._design_effect
        )

    @cached_property
    def _design_effect(self) -> float:
        return covariance.compute_mean_design_effect(self._problem, self._point_estimate)

    def _compute_information_criterion(self, penalty: float, design_effect: float) -> float:
        """Return the deviance plus `penalty * design_effect` for each free parameter."""
        if self._point_estimate.parameter_count is None:
            return np.nan
        return float(
            penalty * design_effect * self._point_estimate.parameter_count
            - 2 * self._point_estimate.loglik
        )

    def _get_state(self) -> tuple[dict[str, Any], xr.DataTree]:
        point = self._point_estimate
        unlabeled_groups = {
            "known": LIKELIHOOD_PARAMETERS_SCHEMA.to_record(point.conditional_parameters),
            "root": point.covariance_factor,
        }
        unlabeled_groups["score_products"] = point.score_products
        unlabeled_groups["effect_score_products"] = point.effect_score_products
        unlabeled_groups["scores"] = None if point.scores is None else {"scores": point.scores}
        groups = {"params": self.params, "se": self.se} | {
            name: _make_unlabeled_dataset(arrays)
            for name, arrays in unlabeled_groups.items()
            if arrays is not None
        }
        record = POINT_ESTIMATE_SCHEMA.to_record(point) | {
            "diagnostics": encode_diagnostics(point.diagnostics),
            "bound_diagnostics": encode_diagnostics(point.bound_diagnostics),
        }
        tree = xr.DataTree.from_dict(
            {name: group for name, group in groups.items() if group is not None}
        )
        return {"kind": "estimate", "se_kind": self.se_kind} | record, tree

    @classmethod
    def from_state(cls, problem: Problem, record: dict[str, Any], tree: xr.DataTree) -> Self:
        """Restore an estimate from the metadata and the arrays that `_get_state` returned."""
        arrays = {
            name: {str(key): array.to_numpy() for key, array in group.data_vars.items()}
            for name, group in tree.children.items()
        }
        point = POINT_ESTIMATE_SCHEMA.from_record(
            record,
            params=arrays["params"],
            se=arrays.get("se"),
            conditional_parameters=LIKELIHOOD_PARAMETERS_SCHEMA.from_record(arrays["known"]),
            covariance_factor=arrays.get("root"),
            scores=arrays.get("scores", {}).get("scores"),
            score_products=arrays.get("score_products"),
            effect_score_products=arrays.get("effect_score_products"),
            diagnostics=decode_diagnostics(record["diagnostics"]),
            bound_diagnostics=decode_diagnostics(record["bound_diagnostics"]),
        )
        return cls(problem, point, record["se_kind"])

    def _get_populations(self) -> list[MixingDistribution]:
        population = self._problem.distribution_factory(self._point_estimate.params)
        return [
            population._replace(
                structural_parameters=self._point_estimate.conditional_parameters.structural_parameters
            )
        ]

    def _iter_conditional_parameters(
        self, max_draw_count: int = 1
    ) -> Iterator[LikelihoodParameters]:
        yield self._point_estimate.conditional_parameters

    def _get_moments(self, name: str) -> tuple[FloatArray, FloatArray]:
        estimate = self.params[name].to_numpy()
        return estimate, estimate * np.nan if self.se is None else self.se[name].to_numpy()

    def _draw_parameters(self, draw_count: int) -> ParameterDraws:
        """Return the point estimate, followed by Krinsky-Robb draws if it has a covariance."""
        parameter_draws = []
        if self._covariance_factor is not None:
            parameter_draws = covariance.draw_krinsky_robb(
                self._point_estimate.params,
                self._problem.parameter_specs,
                self._covariance_factor,
                draw_count,
                self._independent_errors,
            )
        drawn_populations = list(map(self._problem.distribution_factory, parameter_draws))
        populations = self._get_populations() + drawn_populations
        return ParameterDraws(
            self._problem, populations, self._iter_conditional_parameters, has_point_estimate=True
        )

    def summary(self, se: StandardErrorKind | None = None) -> pd.DataFrame:
        """Tabulate the population parameters and their standard errors.

        Parameters
        ----------
        se : {"hessian", "robust", "clustered"}, optional
            The type of standard errors, as in `with_se`. The default is `se_kind`.

        Returns
        -------
        pandas.DataFrame
            A row for each free parameter, with a label such as ``coef[price]``, and the columns
            ``estimate`` and ``se``. ``se`` is NaN at a bound, and if the method gives none.
        """
        if se is not None:
            return self.with_se(se).summary()
        specs = self._problem.parameter_specs
        estimates = flatten_parameters(self.params, specs).to_series()
        standard_errors = (
            np.nan
            if self.se is None
            else flatten_parameters(self.se, specs, self.params).to_series()
        )
        table = pd.DataFrame({"estimate": estimates, "se": standard_errors})
        if self.se is None:
            table.columns.name = self._format_method_caveat()
        return table.rename_axis(None)

    def _format_method_caveat(self) -> str:
        caveat = f"{self.method}: no standard errors"
        if self.conditional:
            caveat += ", conditional loglik"
        return caveat

    def __repr__(self) -> str:
        method = self.method if self.se is not None else self._format_method_caveat()
        if self.se_kind != "hessian":
            method += f", {self.se_kind} errors"
        if self.data.listed:
            method += ", on sampled alternatives"
        return f"Estimate({type(self.model).__name__}, {method}, loglik={self.loglik:.2f})"

    def __str__(self) -> str:
        return make_estimate_card(self).to_text()

    def _repr_html_(self) -> str:
        return make_estimate_card(self).to_html()


def _make_unlabeled_dataset(arrays: ParameterDict) -> xr.Dataset:
    """Wrap arrays in a dataset, with a separate dimension for every axis of every array."""
    return xr.Dataset(
        {
            name: ([f"{name}_{axis}" for axis in range(array.ndim)], array)
            for name, array in arrays.items()
        }
    )
