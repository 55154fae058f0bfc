"""Parameter recovery: repeatedly simulate choices from known parameters and estimate them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from choicezoo.analysis.sweep import (
    InferenceMethod,
    format_failure,
    get_job_options,
    run_inference,
    validate_model,
)
from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.scaling import compute_standardization_matrix
from choicezoo.models.base import Model
from choicezoo.posterior.label_switching import match_components
from choicezoo.problem.parameter_table import flatten_parameters, parse_params
from choicezoo.results.estimate import Estimate
from choicezoo.results.fit import Fit
from choicezoo.utils.executors import ExecutorLike, RecordedWarning, reissue_warnings, try_map_jobs
from choicezoo.utils.labels import format_values
from choicezoo.utils.typing import RandomSeed
from choicezoo.utils.validation import validate_integer, validate_probability

_MAX_REISSUED_WARNINGS = 5  # distinct messages


@dataclass(frozen=True, eq=False, repr=False)
class Recovery:
    """Results of ``recovery``, a parameter recovery study.

    Attributes
    ----------
    table : pandas.DataFrame
        One row per parameter. ``truth`` is its true value, and ``mean``, ``bias``, ``rmse`` and
        ``sd`` summarize its estimates over the runs. ``bias_se`` is the Monte Carlo standard error
        of the bias, ``se`` is the mean reported standard error, and ``coverage`` is the fraction of
        intervals that contain the true value.
    runs : pandas.DataFrame
        One row per run and parameter, with the columns ``truth``, ``estimate``, ``se``, ``lower``
        and ``upper``. Runs are numbered from 1.
    errors : dict of int to Exception
        Exception of each run that failed.
    notes : dict of int to list of str
        Warning messages of each successful run that issued any.
    """

    table: pd.DataFrame
    runs: pd.DataFrame
    errors: dict[int, Exception]
    notes: dict[int, list[str]]

    def __repr__(self) -> str:
        run_count = len(self.runs.index.unique("run"))
        table = self.table.to_string(float_format="{:.4g}".format)
        return (
            f"{table}\nFrom {run_count:,} runs, of which {len(self.notes):,} warned. "
            f"{len(self.errors):,} more failed."
        )


def recovery(
    model: Model,
    data: ChoiceData,
    params: Mapping[Any, Any],
    *,
    runs: int = 100,
    how: InferenceMethod = "estimate",
    ci_prob: float = 0.89,
    executor: ExecutorLike = None,
    random_seed: RandomSeed = None,
    **options: Any,
) -> Recovery:
    """Measure how well an experimental design recovers known parameters.

    Each run simulates choices from ``params`` on the tasks of ``data``, and estimates the model
    from them. Segments and tastes are matched to the true ones. A run that fails is reported in a
    warning, and the other runs are kept. If every run fails, the first exception is raised.

    Parameters
    ----------
    model : Model
        Model to simulate from and to estimate.
    data : ChoiceData
        Choice tasks. Observed choices are not required.
    params : mapping or xarray.Dataset
        True parameter values, in the format of ``Model.simulate``.
    runs : int, default 100
        Number of simulated data sets, at least 2.
    how : {"estimate", "fit"}, default "estimate"
        Method to call on each simulated data set. With ``"fit"``, the estimate is the posterior
        mean.
    ci_prob : float, default 0.89
        Probability of the intervals whose coverage is measured.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        Executor on which the runs execute, one job each. By default they run in this process.
    random_seed : int or numpy.random.Generator, optional
        Seed from which an independent generator is spawned for each run.
    **options
        Further arguments of ``estimate`` or ``fit``.

    Returns
    -------
    Recovery
        The bias, root mean squared error and coverage of each parameter, and each run's estimates.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> truth = {"coef": {"time": -0.08, "cost": -0.6}}
    >>> study = cz.recovery(cz.MNL("time + cost"), data, truth, runs=5, random_seed=0)
    >>> study.table["mean"].round(1).to_dict()
    {'coef[time]': -0.1, 'coef[cost]': -0.6}
    """
    validate_model(model, "The first argument")
    validate_integer("runs", runs, 2)
    validate_probability("ci_prob", ci_prob)
    options = get_job_options(how, options, quiet=True)

    problem = model._create_problem(data, for_estimation=False)
    model._parse_params(params, problem, 0)  # raise for invalid `params` before any run starts
    true_params = model._validate_params(parse_params(params, problem), problem.design)
    dims = problem.get_variable_dims(true_params)
    truth = xr.Dataset(
        {name: (dims[name], true_params[name]) for name in dims if name in true_params}
    )
    truth = truth.assign_coords({dim: problem.get_labels(str(dim)) for dim in truth.dims})

    def run_replication(rng: np.random.Generator) -> pd.DataFrame:
        simulated_data = model.simulate(data, params, random_seed=rng)
        result = run_inference(model, how, simulated_data, options | {"random_seed": rng})
        return _compare_with_truth(result, truth, ci_prob)

    run_rngs = np.random.default_rng(random_seed).spawn(runs)
    jobs = dict(enumerate(try_map_jobs(run_replication, run_rngs, executor), 1))
    errors = {run: job.error for run, job in jobs.items() if job.error is not None}
    if len(errors) == runs:
        raise errors[1]

    tables = {run: job.value for run, job in jobs.items() if job.value is not None}
    notes = {
        run: [message for _, message in jobs[run].warnings] for run in tables if jobs[run].warnings
    }
    _issue_run_warnings(
        errors, [(run, warning) for run in tables for warning in jobs[run].warnings]
    )

    run_table = pd.concat(tables, names=["run", "parameter"])
    return Recovery(_summarize_runs(run_table), run_table, errors, notes)


def _compare_with_truth(result: Fit | Estimate, truth: xr.Dataset, ci_prob: float) -> pd.DataFrame:
    """Return one run's row for each parameter in `truth`, after matching segments or tastes."""
    problem = result._problem

    # The estimate, its standard error, and the lower and upper bounds of its interval.
    if isinstance(result, Fit):
        sample_dims = ("chain", "draw")
        draws = result._draws.params
        tail_probability = (1 - ci_prob) / 2
        bounds = [
            draws.quantile(quantile, sample_dims).drop_vars("quantile")
            for quantile in (tail_probability, 1 - tail_probability)
        ]
        summaries = [draws.mean(sample_dims), draws.std(sample_dims), *bounds]
    else:
        se = result.params * np.nan if result.se is None else result.se
        half_width = se * float(ndtri((1 + ci_prob) / 2))
        summaries = [result.params, se, result.params - half_width, result.params + half_width]

    component_dim = problem.component_dim
    if component_dim:
        standardization = compute_standardization_matrix(problem.design).T
        estimated_coef = summaries[0]["coef"].to_numpy() @ standardization
        true_coef = truth["coef"].to_numpy() @ standardization
        order = match_components(estimated_coef, true_coef)
        summaries = [
            summary.isel({component_dim: order}).assign_coords(
                {component_dim: summary[component_dim]}
            )
            for summary in summaries
        ]

    variable_names = [name for name in truth if name in summaries[0]]
    column_names = ("truth", "estimate", "se", "lower", "upper")
    datasets = dict(zip(column_names, [truth, *summaries], strict=True))
    return pd.DataFrame(
        {
            column: flatten_parameters(
                dataset[variable_names], problem.parameter_specs, summaries[0]
            ).to_series()
            for column, dataset in datasets.items()
        }
    )


def _summarize_runs(run_table: pd.DataFrame) -> pd.DataFrame:
    """Aggregate `Recovery.runs` over the runs into `Recovery.table`."""
    error = run_table["estimate"] - run_table["truth"]
    is_covered = run_table["truth"].between(run_table["lower"], run_table["upper"]).astype(float)
    run_table = run_table.assign(
        error=error, squared_error=error**2, is_covered=is_covered.where(run_table["se"].notna())
    )
    table = run_table.groupby("parameter", sort=False).agg(
        truth=("truth", "first"),
        mean=("estimate", "mean"),
        bias=("error", "mean"),
        bias_se=("error", "sem"),
        rmse=("squared_error", "mean"),
        sd=("estimate", "std"),
        se=("se", "mean"),
        coverage=("is_covered", "mean"),
    )
    return table.assign(rmse=np.sqrt(table["rmse"])).rename_axis(None)


def _issue_run_warnings(
    errors: dict[int, Exception], run_warnings: list[tuple[int, RecordedWarning]]
) -> None:
    """Reissue the runs' warnings, grouped by message and limited in number, and report failures."""
    runs_by_warning: dict[RecordedWarning, list[int]] = {}
    for run, warning in run_warnings:
        runs_by_warning.setdefault(warning, []).append(run)
    for warning, run_numbers in list(runs_by_warning.items())[:_MAX_REISSUED_WARNINGS]:
        reissue_warnings([warning], f"In run {format_values(run_numbers)}: ")

    omitted_count = len(runs_by_warning) - _MAX_REISSUED_WARNINGS
    if omitted_count > 0:
        warnings.warn(f"The runs raised {omitted_count:,} more warnings. Read notes.", stacklevel=3)
    if errors:
        first_error = next(iter(errors.values()))
        warnings.warn(
            f"The table lacks run {format_values(errors)}, so it may be optimistically biased. "
            f"Read errors. {format_failure(first_error)}",
            stacklevel=3,
        )
