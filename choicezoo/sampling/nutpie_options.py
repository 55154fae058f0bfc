"""Translate the keywords of `pm.sample` for a direct call to nutpie."""

from dataclasses import dataclass
from typing import Any, Self

import pymc as pm

from choicezoo.pymc_model.person_coefficients import get_person_variable_name

_TRANSLATED_KEYWORDS = {
    "draws",
    "tune",
    "chains",
    "cores",
    "target_accept",
    "nuts",
    "random_seed",
    "initvals",
    "var_names",
    "progressbar",
    "progressbar_theme",
    "quiet",
    "compute_convergence_checks",  # no effect, since nutpie runs no convergence checks
    "blas_cores",  # no effect, since BLAS is limited to one thread
}
_SAMPLE_DEFAULTS = {"nuts_sampler": "nutpie", "backend": "numba", "init": "auto"}
# From the keys of `compile_kwargs` to the keywords of `CompiledModel.from_model`.
_INITIAL_POINT_OPTIONS = {
    "initial_points": "overrides",
    "jitter_rvs": "jitter_rvs",
    "default_initialization_strategy": "default_strategy",
}
_COMPILE_DEFAULTS = {"backend": "numba", "mode": "NUMBA", "gradient_backend": "pytensor"}


def find_pymc_only_keywords(keywords: dict[str, Any], *, on_disk: bool) -> list[str]:
    """Return the names of the `keywords` that `NutpieOptions` cannot express."""

    def is_translated(name: str, value: Any) -> bool:
        if name == "compile_kwargs":
            return all(
                key in (*_INITIAL_POINT_OPTIONS, "freeze_model")
                or (key, option) in _COMPILE_DEFAULTS.items()
                for key, option in value.items()
            )
        if name == "idata_kwargs":
            return not on_disk and value.keys() <= {"include_transformed", "log_likelihood"}
        if name == "discard_tuned_samples":
            return bool(value) or not on_disk
        return name in _TRANSLATED_KEYWORDS or (
            name in _SAMPLE_DEFAULTS and value == _SAMPLE_DEFAULTS[name]
        )

    return [name for name, value in keywords.items() if not is_translated(name, value)]


@dataclass(frozen=True)
class NutpieOptions:
    """The keywords of `pm.sample`, grouped by the function that receives them."""

    sampler_options: dict[str, Any]  # keywords of `nutpie.sample`
    initial_point_options: dict[str, Any]  # keywords of `CompiledModel.from_model`
    progress_bar_options: dict[str, Any]  # keywords of PyMC's progress bar
    variable_names: list[str]  # the variables to store
    transformed_names: list[str]  # the transformed value variables to store as well
    log_likelihood: bool  # whether to compute the pointwise log-likelihood after sampling

    @classmethod
    def from_keywords(cls, model: pm.Model, keywords: dict[str, Any]) -> Self:
        """Translate the `keywords` of `pm.sample`, which must include the defaults of `fit`."""
        compile_kwargs = keywords["compile_kwargs"]
        initial_point_options = {"overrides": keywords["initvals"]}
        initial_point_options |= {
            option: compile_kwargs[key]
            for key, option in _INITIAL_POINT_OPTIONS.items()
            if key in compile_kwargs
        }

        idata_kwargs = keywords.get("idata_kwargs", {})
        transformed_names = []
        if idata_kwargs.get("include_transformed"):
            transformed_names = [
                variable.name
                for variable in model.value_vars
                if variable.name not in model.named_vars
            ]

        return cls(
            sampler_options=_get_sampler_options(keywords),
            initial_point_options=initial_point_options,
            progress_bar_options={
                "progressbar": False if keywords["quiet"] else keywords["progressbar"],
                "progressbar_theme": keywords.get("progressbar_theme"),
            },
            variable_names=_get_variable_names(model, keywords.get("var_names")),
            transformed_names=transformed_names,
            log_likelihood=bool(idata_kwargs.get("log_likelihood")),
        )


def _get_sampler_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `nutpie.sample`."""
    options = {name: keywords[name] for name in ("draws", "chains")}
    options["tune"] = max(keywords["tune"], 1)  # nutpie panics at 0
    options["cores"] = min(keywords["cores"], keywords["chains"])
    options["seed"] = keywords["random_seed"]
    options["save_warmup"] = not keywords.get("discard_tuned_samples", True)

    if "target_accept" in keywords:
        if "target_accept" in keywords["nuts"]:
            raise ValueError("target_accept is also in nuts=. Pass it only once.")
        options["target_accept"] = keywords["target_accept"]
    options |= keywords["nuts"]
    if not 0 < options["target_accept"] < 1:
        raise ValueError(f"target_accept must be in (0, 1), not {options['target_accept']!r}.")
    return options


def _get_variable_names(model: pm.Model, requested_names: list[str] | None) -> list[str]:
    """Return the names of the variables to store.

    As in nutpie, a free variable without a transform is always stored. So is the individual-level
    variable.
    """
    names = [variable.name for variable in model.unobserved_RVs]
    if requested_names is None:
        return names
    required_names = [
        *(variable.name for variable in model.value_vars),
        get_person_variable_name(names),
    ]
    return [name for name in names if name in requested_names or name in required_names]
