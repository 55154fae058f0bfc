"""The convergence check of a low-rank correlation matrix, whose elements summaries omit."""

import arviz as az
import numpy as np
import xarray as xr

from choicezoo.parameters.spec import ParameterSpecs
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics

_MAX_RHAT = 1.05  # this check looks for chains that found different factors


def check_factor_convergence(params: xr.Dataset, specs: ParameterSpecs) -> Diagnostics:
    """Check R-hat of the variance along the principal axes of each low-rank correlation matrix.

    The axes are those of the posterior mean, so the check is invariant to rotations of the factors.
    There is one more axis than factors, which reveals a factor that only some chains have.
    """
    checks = []
    for name, array in params.items():
        rank = specs[str(name)].rank
        if rank is None or array.sizes["chain"] < 2:
            continue
        draws = array.to_numpy()
        axes = np.linalg.eigh(draws.mean(axis=(0, 1)))[1][:, -rank - 1 :]
        variances = ((draws @ axes) * axes).sum(axis=-2)
        dataset = xr.Dataset({"variance": (("chain", "draw", "axis"), variances)})
        rhat = float(az.rhat(dataset)["variance"].max())
        checks.append(
            Diagnostic(
                "factors",
                rhat <= _MAX_RHAT,
                f"R-hat reaches {rhat:.3f} along the principal axes of {name}.",
                f"Fit again with draws={2 * array.sizes['draw']}, or with another rank=.",
            )
        )
    return tuple(checks)
