"""Fit several models to the same data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from choicezoo.data.choice_data import ChoiceData, validate_choice_data
from choicezoo.models.base import Model
from choicezoo.results.estimate import Estimate
from choicezoo.results.fit import Fit
from choicezoo.results.reliability import ConvergenceGrade, assess_reliability
from choicezoo.utils.executors import (
    ExecutorLike,
    JobResult,
    RecordedWarning,
    reissue_warnings,
    try_map_jobs,
)
from choicezoo.utils.labels import make_unknown_name_error
from choicezoo.utils.typing import RandomSeed

type InferenceMethod = Literal["fit", "estimate"]


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Mapping[str, Any]):
    """Results of ``sweep``, as a read-only mapping from model name to result.

    The mapping holds only the models that succeeded. ``compare`` accepts it like a dict.

    Attributes
    ----------
    results : dict of str to Fit or Estimate
        Result of each model that succeeded.
    errors : dict of str to Exception
        Exception of each model that failed.
    notes : dict of str to list of str
        Warning and failure messages of each model that has any.
    table : pandas.DataFrame
        One row per model, with its ``status``, which is ``failed`` after an error and ``doubtful``
        after any warning. Fits add ``r_hat``, and estimates add ``loglik``, ``aic`` and ``bic``. A
        log-likelihood that is conditional on individual-level or item parameters is in
        ``conditional_loglik`` instead of ``loglik``.
    """

    results: dict[str, Fit | Estimate]
    errors: dict[str, Exception]
    notes: dict[str, list[str]]
    table: pd.DataFrame

    def __getitem__(self, name: str) -> Any:
        if name in self.errors:
            raise KeyError(f"{name!r} has no result. {format_failure(self.errors[name])}")
        return self.results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __repr__(self) -> str:
        note_lines = [f"{name}: {note}" for name, notes in self.notes.items() for note in notes]
        formatters: dict[Any, Any] = {"r_hat": "{:.3f}".format}
        table = self.table.to_string(formatters=formatters, float_format="{:.1f}".format)
        return "\n".join([table, *note_lines])


def sweep(
    models: Mapping[str, Model],
    data: ChoiceData,
    *,
    how: InferenceMethod = "fit",
    executor: ExecutorLike = None,
    random_seed: RandomSeed = None,
    **options: Any,
) -> Sweep:
    """Fit or estimate several models on the same data.

    A model that fails is reported in a warning, and the other results are kept. If every model
    fails, the first exception is raised.

    Parameters
    ----------
    models : mapping of str to Model
        Models by name.
    data : ChoiceData
        Choice tasks with observed choices.
    how : {"fit", "estimate"}, default "fit"
        Method to call on each model.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        Executor on which the models run, one job each. By default they run in this process.
    random_seed : int or numpy.random.Generator, optional
        Seed. Every model receives the same integer seed.
    **options
        Further arguments of ``fit`` or ``estimate``.

    Returns
    -------
    Sweep
        The results by model name, with the errors, the warnings and a status table.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> models = {"time": cz.MNL("alt + time"), "both": cz.MNL("alt + time + cost")}
    >>> results = cz.sweep(models, data, how="estimate")
    >>> results.table["aic"].idxmin()
    'both'
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError("sweep takes a dict of models by name, such as {'mnl': cz.MNL(utility)}.")
    for name, model in models.items():
        validate_model(model, repr(name))
    validate_choice_data(data)

    if not isinstance(random_seed, int | np.integer):
        random_seed = int(np.random.default_rng(random_seed).integers(2**32))
    options = get_job_options(how, options, quiet=executor is not None) | {
        "random_seed": random_seed
    }

    job_results = try_map_jobs(
        lambda model: run_inference(model, how, data, options), models.values(), executor
    )
    jobs = dict(zip(models, job_results, strict=True))
    errors = {name: job.error for name, job in jobs.items() if job.error is not None}
    if len(errors) == len(models):
        raise next(iter(errors.values()))

    notes = {}
    for name, job in jobs.items():
        job_warnings: list[RecordedWarning] = [*job.warnings]
        if job.error is not None:
            job_warnings.append((UserWarning, format_failure(job.error)))
        if job_warnings:
            notes[name] = [message for _, message in job_warnings]
            reissue_warnings(job_warnings, f"{name}: ")

    results = {name: job.value for name, job in jobs.items() if job.value is not None}
    table = pd.DataFrame(map(_summarize_job, jobs.values()), list(models))
    return Sweep(results, errors, notes, table)


def validate_model(model: Any, description: str) -> None:
    """Raise TypeError unless `model` is a model instance. `description` names the argument."""
    if not isinstance(model, Model):
        actual = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"{description} must be a model, such as cz.MNL(utility), not {actual}.")


def get_job_options(how: str, options: dict[str, Any], *, quiet: bool) -> dict[str, Any]:
    """Validate `how`, and return the arguments of a job's `fit` or `estimate`.

    With `quiet`, the progress bar is off by default, since a worker's output is not displayed.
    """
    valid_methods = ("fit", "estimate")
    if how not in valid_methods:
        raise make_unknown_name_error("method", how, valid_methods, "how=")
    if how == "fit" and quiet:
        return {"progressbar": False} | options
    return options


def run_inference(
    model: Model, how: InferenceMethod, data: ChoiceData, options: dict[str, Any]
) -> Fit | Estimate:
    """Call the method of `model` that `how` names, and propagate an interrupt of the sampler."""
    result: Fit | Estimate = getattr(model, how)(data, **options)
    if isinstance(result, Fit) and result.partial:
        raise KeyboardInterrupt
    return result


def format_failure(error: Exception) -> str:
    """Format the exception of a failed job as a note."""
    return f"Failed with {type(error).__name__}: {error}"


def _summarize_job(job: JobResult[Fit | Estimate]) -> dict[str, Any]:
    """Return one model's row of `Sweep.table`."""
    result = job.value
    if result is None:
        return {"status": "failed"}

    status = "doubtful" if job.warnings else "ok"
    if isinstance(result, Fit):
        reliability = assess_reliability(result)
        if reliability.grade != ConvergenceGrade.CONVERGED:
            status = reliability.grade.value
        return {"status": status, "r_hat": reliability.r_hat}

    row = {"status": status, "loglik": result.loglik, "aic": result.aic, "bic": result.bic}
    if result.conditional:
        # Conditional on the fitted individual-level values, it is far above a marginal one.
        row |= {"loglik": np.nan, "conditional_loglik": result.loglik}
    return row
