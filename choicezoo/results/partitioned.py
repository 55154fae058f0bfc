"""The point estimate from partitioned data, which are never in memory all at once."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
import xarray as xr

from choicezoo.data.choice_data import ChoiceData, validate_choice_data
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.problem.covariance import StandardErrorKind
from choicezoo.problem.parameter_draws import ParameterDraws
from choicezoo.problem.problem import Problem
from choicezoo.results.display import make_partitioned_card
from choicezoo.results.estimate import Estimate
from choicezoo.results.result import MAX_PREDICTION_DRAWS, Result
from choicezoo.serialization.result_file import write_result
from choicezoo.utils.typing import FloatArray

# Remedies for accessing an attribute of `Estimate` that needs the fitted data.
_DEFAULT_REMEDY_TEMPLATE = (
    "Call it on data that fit in memory, as in estimate.on(partitions.read(0)).{}(...)."
)
_REMEDY_BY_ATTRIBUTE = {
    "with_se": "Pass se= to the partitions' estimate.",
    "data": "Read one file with partitions.read(0).",
}


class PartitionedEstimate:
    """A point estimate from out-of-core data, as returned by `Partitions.estimate`.

    It does not hold the fitted data. For the methods of `Result` that need them, such as ``wtp``
    and ``ppc``, call `on` first.

    Parameters
    ----------
    inner : Estimate
        The parameters and the log-likelihood of the full data, bound to a subset of tasks that
        contains every level. The library supplies all the arguments.
    tasks : float
        Number of tasks in the full data, counting frequency weights.
    passes : int
        Number of passes over the data by Newton's method.
    se_kind : {"hessian", "robust", "clustered"}
        The type of the standard errors.
    weight_scale : float, default 1.0
        The scale of the survey weights in the full data.
    design_effect : float, default 1.0
        The mean design effect of those weights.

    Attributes
    ----------
    model : Model
        The model that was estimated.
    params, se : xarray.Dataset
        The estimates and their standard errors, as in `Estimate`.
    loglik, aic, bic : float
        The log-likelihood and the information criteria of the full data.
    method : str
        The name of the estimator.
    notes : tuple of str
        Diagnostic messages.
    tasks, passes, se_kind
        As in the parameters.
    """

    def __init__(
        self,
        inner: Estimate,
        tasks: float,
        passes: int,
        se_kind: StandardErrorKind,
        weight_scale: float = 1.0,
        design_effect: float = 1.0,
    ) -> None:
        self._survey_metadata = {"weight_scale": weight_scale, "design_effect": design_effect}
        self._inner = inner
        self.tasks = tasks
        self.passes = passes
        self.se_kind = se_kind

        self.model = inner.model
        self.method = inner.method
        self.notes = inner.notes
        self.params = inner.params
        self.se = inner.se
        self.loglik = inner._point_estimate.loglik * weight_scale
        self.aic = inner._compute_information_criterion(2, design_effect)
        self.bic = inner._compute_information_criterion(np.log(tasks), design_effect)

    def summary(self) -> pd.DataFrame:
        """Tabulate the population parameters and their standard errors.

        Returns
        -------
        pandas.DataFrame
            A row for each free parameter, with the columns ``estimate`` and ``se``.
        """
        return self._inner.summary()

    def predict(self, data: ChoiceData) -> pd.DataFrame:
        """Predict choice probabilities, treating every person as new.

        Parameters
        ----------
        data : ChoiceData
            The tasks to predict.

        Returns
        -------
        pandas.DataFrame
            The rows of ``data.to_frame()`` with a ``probability`` column.
        """
        validate_choice_data(data)
        return self._inner.predict(data, persons="new")

    def score(self, data: ChoiceData) -> pd.Series:
        """Compute the log predictive probability and the accuracy, treating every person as new.

        Parameters
        ----------
        data : ChoiceData
            The tasks to score, with their choices.

        Returns
        -------
        pandas.Series
            ``loglik`` and ``accuracy``, and more on picks (binary choices), as in `Result.score`.
        """
        validate_choice_data(data)
        return self._inner.score(data, persons="new")

    def on(self, data: ChoiceData) -> PartitionedEstimateView:
        """Bind these parameters and their standard errors to in-memory data, without refitting.

        Parameters
        ----------
        data : ChoiceData
            Tasks with choices, such as ``partitions.read(0)``. They become the default market,
            and individual-level quantities are conditional on their choices.

        Returns
        -------
        Result
            A result with the prediction, predictive check and post-estimation methods. It cannot
            be saved.

        Raises
        ------
        ValueError
            If `data` has no choices.
        """
        validate_choice_data(data)
        if data.tasks.chosen is None:
            raise ValueError("on() needs data with choices. For data without, use predict.")
        problem = self._inner._problem
        point = self._inner._point_estimate

        likelihood = self.model.create_likelihood(problem.encoder.transform(data))
        point = replace(
            point,
            conditional_parameters=likelihood.condition_on_choices(point.conditional_parameters),
        )
        problem = replace(problem, data=data, likelihood=likelihood)
        # "hessian" reuses the stored covariance factor, which is already of the type `se_kind`.
        return PartitionedEstimateView(Estimate(problem, point, "hessian"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the estimate to one NetCDF file, for ``cz.load``.

        The file includes a few tasks, which together contain every level.

        Parameters
        ----------
        path : str or path-like
            The file to write. A leading ``~`` is expanded.
        """
        inner_record, tree = self._inner._get_state()
        constructor_arguments = {
            "tasks": self.tasks,
            "passes": self.passes,
            "se_kind": self.se_kind,
        } | self._survey_metadata
        record = {"kind": "partitioned", "inner": inner_record, "own": constructor_arguments}
        write_result(Path(path).expanduser(), self._inner._problem, record, tree)

    @classmethod
    def from_state(cls, problem: Problem, record: dict[str, Any], tree: xr.DataTree) -> Self:
        """Restore an estimate from the metadata and the arrays that `save` wrote."""
        return cls(Estimate.from_state(problem, record["inner"], tree), **record["own"])

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Estimate, name):
            raise AttributeError(f"A PartitionedEstimate has no attribute {name!r}.")
        raise AttributeError(
            f"{name} needs the fitted data, which an estimate from partitions does not hold. "
            + _REMEDY_BY_ATTRIBUTE.get(name, _DEFAULT_REMEDY_TEMPLATE.format(name))
        )

    def __repr__(self) -> str:
        method = self.method
        if self.se_kind != "hessian":
            method += f", {self.se_kind} errors"
        return (
            f"PartitionedEstimate({type(self.model).__name__}, {method}, {self.tasks:,.0f} tasks, "
            f"loglik={self.loglik:.2f})"
        )

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __str__(self) -> str:
        return make_partitioned_card(self).to_text()

    def _repr_html_(self) -> str:
        return make_partitioned_card(self).to_html()


class PartitionedEstimateView(Result):
    """A partitioned estimate bound to in-memory data, as returned by `PartitionedEstimate.on`."""

    def __init__(self, inner: Estimate) -> None:
        super().__init__(inner._problem)
        self._inner = inner

    def _get_populations(self) -> list[MixingDistribution]:
        return self._inner._get_populations()

    def _iter_conditional_parameters(
        self, max_draw_count: int = MAX_PREDICTION_DRAWS
    ) -> Iterator[LikelihoodParameters]:
        return self._inner._iter_conditional_parameters()

    def _draw_parameters(self, draw_count: int) -> ParameterDraws:
        return self._inner._draw_parameters(draw_count)

    def _get_moments(self, name: str) -> tuple[FloatArray, FloatArray]:
        return self._inner._get_moments(name)

    def _get_state(self) -> NoReturn:
        raise TypeError("Save the estimate itself, and call on(data) again after loading it.")

    def __repr__(self) -> str:
        return f"{type(self.model).__name__} from partitions, on {self.data!r}"
