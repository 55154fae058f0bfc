"""Sample the posterior from each pilot estimate, weight its modes, and apply the survey design."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from choicezoo.design.scaling import compute_standardization_matrix
from choicezoo.estimation.local_optima import SIMILAR_LOG_MASS_GAP
from choicezoo.estimation.point_estimate import PilotEstimate
from choicezoo.parameters.coefficient_transform import replace_columns
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.parameters.spec import PriorType
from choicezoo.posterior import survey_adjustment
from choicezoo.posterior.label_switching import align_modes, relabel_components
from choicezoo.posterior.mode_assignment import assign_modes
from choicezoo.posterior.mode_mixture import (
    PosteriorModes,
    concatenate_runs,
    extract_mode,
    mix_modes,
)
from choicezoo.posterior.mode_weights import estimate_mode_weights
from choicezoo.problem.posterior_draws import PosteriorDraws
from choicezoo.problem.problem import Problem
from choicezoo.pymc_model.context import PRECONDITIONED_COEF_NAME, ModelBuildContext
from choicezoo.pymc_model.priors import Priors, get_prior_support, get_priors_by_index
from choicezoo.sampling.sampler import SamplerConfig, sample_posterior
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_LOW_MASS_CHAINS = 2  # for an optimum with far less posterior mass than the best
_INTERRUPTED_AFTER_SAMPLING = Diagnostic.from_failure(
    "partial",
    "The fit was interrupted after sampling, so its modes are not weighted and its posterior "
    "variance ignores any survey design.",
    "Call fit again and let it finish.",
)


@dataclass(frozen=True, eq=False)
class PosteriorSampler:
    """The sampler of one fit or refit.

    Attributes
    ----------
    problem
        The model and its encoded data.
    build_model
        Function from a pilot estimate to the PyMC model and its build context.
    random_spec
        The random coefficients of the model.
    priors
        The user's priors, by variable name.
    config
        Sampler settings for the chains at one optimum.
    rng
        Source of all seeds.
    progressbar
        As in `pm.sample`.
    sample_kwargs
        Further keyword arguments of `pm.sample`.
    """

    problem: Problem
    build_model: Callable[[PilotEstimate], tuple[pm.Model, ModelBuildContext]]
    random_spec: RandomCoefficientSpec
    priors: Priors
    config: SamplerConfig
    rng: np.random.Generator
    progressbar: bool | str
    sample_kwargs: dict[str, Any]

    def sample_posterior(
        self, pilots: Sequence[PilotEstimate], *, adjust_for_survey: bool
    ) -> tuple[xr.DataTree, Diagnostics]:
        """Run chains from each of `pilots`, best first, and return the posterior and diagnostics.

        After a KeyboardInterrupt, the posterior holds the draws so far, and there is a diagnostic
        named "partial". Otherwise there is none.
        """
        model, context = self.build_model(pilots[0])
        runs, diagnostics = self._sample_runs(pilots, model, context)
        chain_count = runs[0]["posterior"].sizes["chain"]
        idata = concatenate_runs(runs)

        try:
            modes = self._find_modes(idata, has_density=not context.hierarchical_variables)
            if adjust_for_survey and self.problem.design.has_survey_weights:
                self._adjust_for_survey(idata, modes)
        except KeyboardInterrupt:
            return idata, (_INTERRUPTED_AFTER_SAMPLING,)

        var_names = self.sample_kwargs.get("var_names")
        if var_names is not None:
            posterior = idata["posterior"].to_dataset()
            idata["posterior"] = posterior[[name for name in posterior if name in var_names]]

        if len(runs) > 1 or len(modes.weight) > 1:
            return mix_modes(idata, modes, chain_count, self.rng), diagnostics
        return idata, diagnostics

    def _sample_runs(
        self, pilots: Sequence[PilotEstimate], model: pm.Model, context: ModelBuildContext
    ) -> tuple[list[xr.DataTree], Diagnostics]:
        """Sample one run of chains per pilot. `model` and `context` belong to `pilots[0]`."""
        runs = [self._sample_run(model, context, self.config)]
        interruptions = _detect_interruption(runs[0], self.config)
        if interruptions:
            return runs, interruptions

        for pilot in pilots[1:]:
            config = self.config
            has_low_mass = pilots[0].objective - pilot.objective > SIMILAR_LOG_MASS_GAP
            # Runs with random coefficients may be thinned, so they must all have the same size.
            if has_low_mass and not len(self.random_spec.random_indices):
                config = config.with_overrides(chains=min(config.chains, _MAX_LOW_MASS_CHAINS))
            try:
                run = self._sample_run(*self.build_model(pilot), config)
            except KeyboardInterrupt:
                break
            if _detect_interruption(run, config):
                break
            runs.append(run)

        if len(runs) == len(pilots):
            return runs, ()
        diagnostic = Diagnostic.from_failure(
            "partial",
            f"Sampling was interrupted, so the draws are partial: they cover {len(runs)} of "
            f"{len(pilots)} optima.",
            "Fit again for all of them.",
        )
        return runs, (diagnostic,)

    def _sample_run(
        self, model: pm.Model, context: ModelBuildContext, config: SamplerConfig
    ) -> xr.DataTree:
        """Sample the chains of one optimum."""
        problem = self.problem
        sample_kwargs = self.sample_kwargs
        if problem.component_dim and sample_kwargs.get("var_names") is not None:
            # Estimating the mode weights requires every free variable.
            free_names = [
                "coef_standard" if variable.name == PRECONDITIONED_COEF_NAME else variable.name
                for variable in model.free_RVs
            ]
            var_names = list(dict.fromkeys(sample_kwargs["var_names"] + free_names))
            sample_kwargs = sample_kwargs | {"var_names": var_names}

        def approximate_person_likelihoods(trace: xr.DataTree) -> tuple[FloatArray, FloatArray]:
            return PosteriorDraws(problem, trace).compute_quadratic_approximations()

        run = sample_posterior(
            model,
            context,
            config,
            self.rng,
            self.progressbar,
            sample_kwargs,
            approximate_person_likelihoods,
        )
        run["posterior"] = run["posterior"].to_dataset().assign_coords(problem.center_coords)
        return run

    def _find_modes(self, idata: xr.DataTree, has_density: bool) -> PosteriorModes:
        """Return the modes in order of decreasing weight, and relabel `idata` in place."""
        problem = self.problem
        sample_shape = [idata["posterior"].sizes[dim] for dim in ("chain", "draw")]
        mode_indices: IntArray = np.zeros(sample_shape, np.int64)
        if problem.component_dim:
            coef = idata["posterior"]["coef"].to_numpy()
            mode_indices = assign_modes(coef @ compute_standardization_matrix(problem.design).T)
            relabel_components(
                idata, problem.component_dim, problem.design, problem.parameter_specs, mode_indices
            )
        if not mode_indices.any():
            return PosteriorModes(mode_indices, np.ones(1))

        mode_traces = [
            extract_mode(idata, mode_indices, mode) for mode in range(mode_indices.max() + 1)
        ]
        weights, weighting = estimate_mode_weights(problem, mode_traces, has_density, self.rng)

        order = np.argsort(-weights)
        mode_indices = np.argsort(order)[mode_indices]
        align_modes(idata, str(problem.component_dim), problem.design, mode_indices)
        return PosteriorModes(mode_indices, weights[order], weighting)

    def _adjust_for_survey(self, idata: xr.DataTree, modes: PosteriorModes) -> None:
        """Rescale each mode's draws in place by the survey design effect.

        The internal variables keep their sampled values. The model from `build` ignores those, but
        `pm.compute_log_likelihood` requires them to be present.
        """
        posterior = idata["posterior"].to_dataset()
        unadjusted = posterior[list(self.problem.model.variable_dims)]
        params = {str(name): array.to_numpy().copy() for name, array in unadjusted.items()}

        for mode in range(len(modes.weight)):
            draws = PosteriorDraws(self.problem, extract_mode(idata, modes.mode_labels, mode))
            design_effect = survey_adjustment.compute_design_effect(draws, self.rng)
            in_mode = modes.mode_labels == mode
            mode_params = {name: array[in_mode] for name, array in params.items()}
            adjusted = survey_adjustment.adjust_draws(
                draws, design_effect, mode_params, self._get_bounds()
            )
            for name, array in adjusted.items():
                params[name][in_mode] = array

        # Recompute the moments of lognormal and censored terms from their adjusted normals.
        skewed_indices = self.random_spec.transform.skewed_indices
        if len(skewed_indices):
            normal_mean = replace_columns(params["coef"], skewed_indices, params["normal_mean"])
            normal_sd = replace_columns(params["coef_sd"], skewed_indices, params["normal_sd"])
            params |= self.random_spec.compute_moment_params(normal_mean, normal_sd)

        idata["posterior"] = posterior.assign(unadjusted.copy(data=params))
        idata[survey_adjustment.PSEUDO_POSTERIOR_GROUP_NAME] = unadjusted

    def _get_bounds(self) -> Mapping[str, FloatArray]:
        """Return the lower and upper bounds of each variable's prior, with shape (2, label)."""
        bounds = {}
        for name, spec in self.problem.parameter_specs.items():
            if spec.prior_type is PriorType.BY_LABEL:
                labels = self.problem.get_labels(spec.dims[-1])
                priors = get_priors_by_index(self.priors, name, labels)
                supports = [
                    get_prior_support(priors[index]) if index in priors else spec.default_bounds
                    for index in range(len(labels))
                ]
                bounds[name] = np.transpose(supports)
        return bounds


def _detect_interruption(run: xr.DataTree, config: SamplerConfig) -> Diagnostics:
    """Return a diagnostic if `run` has fewer chains or draws than `config` requests."""
    sizes = run["posterior"].sizes
    if (sizes["chain"], sizes["draw"]) == (config.chains, config.draws):
        return ()
    diagnostic = Diagnostic.from_failure(
        "partial",
        f"Sampling was interrupted, so the draws are partial: {sizes['chain']} x {sizes['draw']} "
        f"of {config.chains} x {config.draws}.",
        "Fit again for all of them.",
    )
    return (diagnostic,)
