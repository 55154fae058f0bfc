"""Draw from the Laplace approximation of a posterior, in the unconstrained space.

Each draw also records its log importance ratio, which measures the approximation's error.
"""

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_observations
from pymc.blocking import DictToArrayBijection, RaveledVars
from pymc.initial_point import make_initial_point_fn

from choicezoo.estimation.optimize import (
    compute_covariance_factor,
    compute_observed_information,
    run_lbfgs,
)
from choicezoo.pymc_model.context import ModelBuildContext
from choicezoo.pymc_model.person_coefficients import get_person_variable_name
from choicezoo.sampling.trace_storage import make_labeled_dataset
from choicezoo.utils.typing import FloatArray

LOG_RATIO_NAME = "log_ratio"  # a sample statistic: the posterior's log density minus the normal's
# The kernels dominate the time, so compiling costs more than it saves.
_COMPILE_MODE = "FAST_COMPILE"
_STEP_SCALES = {"float64": 1, "float32": 4096}  # finite-difference steps must exceed rounding error
_MIN_HESSIAN_EIGENVALUE = 1e-2


def sample_laplace_approximation(
    model: pm.Model,
    context: ModelBuildContext,
    sample_shape: tuple[int, int],
    rng: np.random.Generator,
) -> xr.DataTree:
    """Find the posterior mode, and draw independently from the normal approximation there.

    `sample_shape` is (chain count, draw count).
    """
    if context.hierarchical_variables or get_person_variable_name(model.named_vars):
        raise ValueError(
            "method='laplace' needs a mode that represents the posterior, and a hierarchical model "
            "with a value for each person or item has none. Leave method= out, or use estimate."
        )

    draw_initial_point = make_initial_point_fn(
        model=model, overrides=context.initial_values, jitter_rvs=set()
    )
    initial_point = draw_initial_point(0)
    raveled_point = DictToArrayBijection.map(
        {variable.name: initial_point[variable.name] for variable in model.value_vars}
    )
    model_dtype = raveled_point.data.dtype  # float32 if PyTensor's floatX is
    logp_dlogp = model.logp_dlogp_function(
        ravel_inputs=True, initial_point=initial_point, mode=_COMPILE_MODE
    )
    logp_dlogp.set_extra_values({})

    def compute_log_density(position: FloatArray) -> tuple[float, FloatArray]:
        value, gradient = logp_dlogp(position.astype(model_dtype))
        return float(value), gradient.astype(float)

    def compute_negative_hessian(position: FloatArray) -> FloatArray:
        scale = _STEP_SCALES[model_dtype.name]
        scaled_hessian = compute_observed_information(
            lambda scaled_position: compute_log_density(scale * scaled_position), position / scale
        )
        return scaled_hessian / scale

    posterior_mode = raveled_point.data.astype(float)
    covariance_factor: FloatArray = np.eye(len(posterior_mode))
    for _ in range(2):  # the Hessian of the first optimization preconditions the second
        posterior_mode = run_lbfgs(
            compute_log_density, posterior_mode, preconditioner=covariance_factor
        )[0]
        covariance_factor = compute_covariance_factor(
            compute_negative_hessian(posterior_mode), _MIN_HESSIAN_EIGENVALUE
        )

    chain_count, draw_count = sample_shape
    noise = rng.standard_normal((chain_count * draw_count, len(posterior_mode)))
    positions = posterior_mode + noise @ covariance_factor.T
    log_densities = [compute_log_density(position)[0] for position in positions]
    log_ratios = log_densities + (noise**2).sum(axis=1) / 2

    compute_outputs = model.compile_fn(
        model.replace_rvs_by_values(model.unobserved_RVs),
        inputs=model.value_vars,
        on_unused_input="ignore",
        mode=_COMPILE_MODE,
    )
    draws = [
        compute_outputs(
            DictToArrayBijection.rmap(RaveledVars(position, raveled_point.point_map_info))
        )
        for position in positions
    ]
    posterior = {
        variable.name: np.reshape(values, (*sample_shape, *np.shape(values[0])))
        for variable, values in zip(model.unobserved_RVs, zip(*draws, strict=True), strict=True)
    }
    sample_stats = {LOG_RATIO_NAME: log_ratios.reshape(sample_shape)}
    groups = {
        "posterior": make_labeled_dataset(model, posterior, "chain", "draw"),
        "sample_stats": make_labeled_dataset(model, sample_stats, "chain", "draw"),
        "observed_data": make_labeled_dataset(model, find_observations(model)),
    }
    return xr.DataTree.from_dict(groups)
