"""Sample a PyMC model with NUTS or a Laplace approximation, starting at the pilot estimate."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, Self

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations
from pymc.progress_bar import NutpieProgressBarManager

from choicezoo.pymc_model.context import LOG_PRIOR_NAME, PRECONDITIONED_COEF_NAME, ModelBuildContext
from choicezoo.pymc_model.person_coefficients import get_person_variable_name
from choicezoo.sampling import trace_storage
from choicezoo.sampling.compilation import COMPILE_LOCK
from choicezoo.sampling.laplace import sample_laplace_approximation
from choicezoo.sampling.nutpie_adapter import POSITION_NAME, CompiledModel
from choicezoo.sampling.nutpie_options import NutpieOptions, find_pymc_only_keywords
from choicezoo.sampling.preconditioning import ApproximationRefiner, fit_preconditioner
from choicezoo.utils.labels import format_values, make_unknown_name_error
from choicezoo.utils.threads import get_cpu_count, limit_blas_threads

_METHODS = ("nuts", "laplace")
_LAPLACE_DRAWS_PER_CHAIN = 250


@dataclass(frozen=True)
class SamplerConfig:
    """The settings of a sampling run."""

    draws: int = 1000  # per chain, after tuning
    tune: int = 400  # tuning steps per chain
    chains: int = 4
    target_accept: float = 0.8
    max_treedepth: int = 10  # the maximum tree depth of NUTS
    method: str = "nuts"  # or "laplace"

    def with_overrides(self, **overrides: Any) -> Self:
        """Return a copy with each of `overrides` that is not None."""
        changes = {name: value for name, value in overrides.items() if value is not None}
        return replace(self, **changes)

    def get_gradient_thread_count(self, max_cores: int | None) -> int:
        """Return the threads per gradient: `max_cores`, or all cores, divided among the chains."""
        concurrent_chain_count = self.chains if self.method == "nuts" else 1
        return max((max_cores or get_cpu_count()) // concurrent_chain_count, 1)

    def with_method(self, method: str) -> Self:
        """Return these settings for `method`. "laplace" has its own default number of draws."""
        if method not in _METHODS:
            raise make_unknown_name_error("method", method, _METHODS, "method=")
        if method == "nuts":
            return self
        return replace(self, method=method, draws=_LAPLACE_DRAWS_PER_CHAIN)


def sample_posterior(
    model: pm.Model,
    context: ModelBuildContext,
    config: SamplerConfig,
    rng: np.random.Generator,
    progressbar: bool | str,
    keywords: dict[str, Any],
    refine_approximations: ApproximationRefiner,
) -> xr.DataTree:
    """Draw from the posterior of `model`, and move the log priors to the group `log_prior`.

    `keywords` are the user's keywords of `pm.sample`. `refine_approximations` refits the persons'
    Laplace approximations to the draws of the preconditioning run.
    """
    if config.method == "nuts":
        with limit_blas_threads():  # the chains already occupy all cores
            idata = _sample_nuts(
                model, context, config, rng, progressbar, keywords, refine_approximations
            )
    else:
        unsupported_keywords = [name for name in keywords if name != "cores"]
        if unsupported_keywords:
            raise ValueError(
                "method='laplace' runs no sampler, so it cannot take "
                f"{format_values(unsupported_keywords)}."
            )
        idata = sample_laplace_approximation(model, context, (config.chains, config.draws), rng)

    posterior = idata["posterior"].to_dataset()
    idata["log_prior"] = posterior[LOG_PRIOR_NAME].to_dataset("prior")
    idata["posterior"] = posterior.drop_vars(
        [PRECONDITIONED_COEF_NAME, LOG_PRIOR_NAME, "prior"], errors="ignore"
    )
    return idata


def _sample_nuts(
    model: pm.Model,
    context: ModelBuildContext,
    config: SamplerConfig,
    rng: np.random.Generator,
    progressbar: bool | str,
    keywords: dict[str, Any],
    refine_approximations: ApproximationRefiner,
) -> xr.DataTree:
    """Call nutpie directly, or `pm.sample` if one of `keywords` requires it."""
    element_count = (
        trace_storage.validate_draw_size(model) * config.chains * (config.draws + config.tune)
    )
    keywords = _add_default_keywords(model, context, config, rng, progressbar, keywords)
    is_large = element_count > trace_storage.MAX_IN_MEMORY_ELEMENTS
    if is_large and (
        not get_person_variable_name(model.named_vars) or keywords["nuts_sampler"] != "nutpie"
    ):
        raise ValueError(
            f"The draws would hold {element_count:,} elements, and the limit is "
            f"{trace_storage.MAX_IN_MEMORY_ELEMENTS:,}. Lower draws= or chains=. Only "
            "individual-level draws can be thinned, and only with nutpie."
        )

    pymc_keywords = find_pymc_only_keywords(keywords, on_disk=is_large)
    if pymc_keywords and is_large:
        raise ValueError(
            "A fit this large stores its trace on disk, and cannot take "
            f"{format_values(pymc_keywords)}."
        )
    if pymc_keywords:
        return _sample_with_pymc(model, keywords)
    options = NutpieOptions.from_keywords(model, keywords)
    return _sample_with_nutpie(
        model, options, refine_approximations, rng, element_count if is_large else None
    )


def _add_default_keywords(
    model: pm.Model,
    context: ModelBuildContext,
    config: SamplerConfig,
    rng: np.random.Generator,
    progressbar: bool | str,
    keywords: dict[str, Any],
) -> dict[str, Any]:
    """Return all the keywords of `pm.sample`, by adding defaults to the user's `keywords`."""
    free_names = [variable.name for variable in model.free_RVs]
    initvals = {str(name): value for name, value in (keywords.get("initvals") or {}).items()}
    for name in initvals:
        if name not in free_names:
            raise make_unknown_name_error("free variable", name, free_names, "initvals=")

    defaults: dict[str, Any] = {
        "nuts_sampler": "nutpie",
        "cores": min(get_cpu_count(), config.chains),
        "quiet": progressbar is False,
    }
    keywords = defaults | {name: value for name, value in keywords.items() if value is not None}
    keywords["initvals"] = context.initial_values | initvals

    nuts_options = keywords.get("nuts", {})
    if "target_accept" not in nuts_options:
        keywords.setdefault("target_accept", config.target_accept)
    if keywords["nuts_sampler"] == "nutpie":
        keywords["nuts"] = {"maxdepth": config.max_treedepth} | nuts_options
        if "max_treedepth" in nuts_options:
            keywords["nuts"]["maxdepth"] = keywords["nuts"].pop("max_treedepth")
        jitter_rvs = {
            variable
            for variable in model.free_RVs
            if variable.name not in context.unjittered_variables
        }
        keywords["compile_kwargs"] = {"jitter_rvs": jitter_rvs} | keywords.get("compile_kwargs", {})

    keywords |= {"draws": config.draws, "tune": config.tune, "chains": config.chains}
    return keywords | {"random_seed": int(rng.integers(2**32)), "progressbar": progressbar}


def _sample_with_nutpie(
    model: pm.Model,
    options: NutpieOptions,
    refine_approximations: ApproximationRefiner,
    rng: np.random.Generator,
    disk_element_count: int | None,
) -> xr.DataTree:
    """Precondition and sample `model` by calling nutpie directly.

    Unless `disk_element_count`, the size of the trace, is None, the trace is written to disk and
    the individual-level draws are thinned.
    """
    compiled = CompiledModel.from_model(
        model, options.variable_names + options.transformed_names, **options.initial_point_options
    )
    sampler_options = options.sampler_options
    on_disk = disk_element_count is not None
    stored_names = list(compiled.output_shapes)
    with ExitStack() as stack:
        if disk_element_count is not None:
            store = stack.enter_context(trace_storage.open_temporary_store(disk_element_count))
            sampler_options = sampler_options | {"zarr_store": store}
            stored_names.remove(str(get_person_variable_name(stored_names)))
        compiled, preconditioner = fit_preconditioner(
            compiled,
            refine_approximations,
            rng.spawn(1)[0],
            sampler_options["tune"],
            sampler_options["cores"],
        )

        start_time = perf_counter()
        with NutpieProgressBarManager(
            sampler_options["chains"], sampler_options["draws"], **options.progress_bar_options
        ) as progress_bar:
            trace = compiled.run_chains(
                preconditioner,
                stored_names,
                store_position=on_disk,
                progress_bar=False,
                progress_callback=progress_bar.update
                if options.progress_bar_options["progressbar"]
                else None,
                **sampler_options,
            )
        attributes = {
            "sampling_time": perf_counter() - start_time,
            "tuning_steps": sampler_options["tune"],
        }

        completed = trace_storage.get_completed_draws(trace)
        prefixes = ("", "warmup_") if sampler_options["save_warmup"] else ("",)
        groups = {}
        for prefix in prefixes:
            # A chain that has posterior draws has completed its warm-up.
            selection = {"chain": completed.get("chain", slice(None))} if prefix else completed
            draws = trace[f"{prefix}posterior"].to_dataset().isel(selection)
            arrays = compiled.split_outputs(draws, stored_names)
            transformed = {name: arrays.pop(name) for name in options.transformed_names}
            groups[f"{prefix}posterior"] = trace_storage.make_labeled_dataset(
                model, arrays, "chain", "draw"
            )
            if transformed:
                group = trace_storage.make_labeled_dataset(model, transformed, "chain", "draw")
                groups[f"{prefix}unconstrained_posterior"] = group

            statistics = trace[f"{prefix}sample_stats"].to_dataset().isel(selection)
            if on_disk:  # load only the statistics with one value per draw
                scalar_names = [name for name, array in statistics.items() if array.ndim == 2]
                statistics = statistics[scalar_names]
            groups[f"{prefix}sample_stats"] = trace_storage.renumber_draws(statistics.load())

        if on_disk:
            positions = trace["posterior"].to_dataset()[POSITION_NAME].isel(completed)
            compute_outputs = compiled.bind_outputs(preconditioner)
            groups[trace_storage.THINNED_GROUP_NAME] = trace_storage.read_thinned_persons(
                model, positions, compute_outputs
            )

    groups["posterior"].attrs = attributes | {"inference_library": "nutpie"}
    groups["constant_data"] = trace_storage.make_labeled_dataset(model, find_constants(model))
    groups["observed_data"] = trace_storage.make_labeled_dataset(model, find_observations(model))
    idata = xr.DataTree.from_dict(groups)
    if options.log_likelihood:
        pm.compute_log_likelihood(idata, model=model, progressbar=False)
    return idata


def _sample_with_pymc(model: pm.Model, keywords: dict[str, Any]) -> xr.DataTree:
    """Call `pm.sample`, keep the completed draws, and restore the model's labels."""
    with COMPILE_LOCK, _use_integer_labels(model) as labels:
        idata = pm.sample(model=model, **keywords)

    completed = trace_storage.get_completed_draws(idata)
    for name, node in list(idata.children.items()):
        group = node.to_dataset()
        if name in ("posterior", "sample_stats"):
            group = group.isel(completed)
        if "chain" in group.dims:
            group = trace_storage.renumber_draws(group)
        idata[name] = group.assign_coords({dim: labels[dim] for dim in labels.keys() & group.dims})
    return idata


@contextmanager
def _use_integer_labels(model: pm.Model) -> Iterator[dict[str, Any]]:
    """Temporarily replace the model's labels with integers, and yield the original labels.

    nutpie accepts only labels of a single type, which must be a string or a number.
    """
    labels = {dim: list(values) for dim, values in model.coords.items() if values is not None}
    for dim, values in labels.items():
        model.set_dim(dim, len(values), range(len(values)))
    try:
        yield labels
    finally:
        for dim, values in labels.items():
            model.set_dim(dim, len(values), values)
