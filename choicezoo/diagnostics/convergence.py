"""Convergence and prior sensitivity checks, each with a remedy. nutpie does not run any."""

import warnings

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.labels import format_values
from choicezoo.utils.numerics import TINY

_MAX_RHAT = 1.01
_MULTIMODAL_RHAT_THRESHOLD = 1.2  # longer chains are unlikely to reduce an R-hat above this
_MIN_ESS = 400
_MIN_MODE_ESS = 100
_MIN_BFMI = 0.3
_MAX_TREE_DEPTH_FRACTION = 0.05  # of the draws
_MAX_CHAIN_MEAN_GAP_SD = 3.0  # in within-chain standard deviations
_MAX_LAPLACE_ERROR_SD = 0.3
# At this value of ArviZ's measure, doubling the prior's power moves a mean by about 1/3 sd.
_MAX_PRIOR_SENSITIVITY = 0.1
_FLAT_LOG_PRIOR_TOLERANCE = 1e-9
# A failure of these checks does not imply that the draws misrepresent the posterior.
_ADVISORY_CHECKS = [
    "recurrence",
    "prior",
    "bound",
    "separation",
    "sign",
    "price",
    "item_popularity",
]


def check_convergence(
    summary: pd.DataFrame,
    values: xr.DataArray,
    idata: xr.DataTree,
    component_dim: str | None,
    mode_weight: float = 1.0,
) -> Diagnostics:
    """Check R-hat, chain agreement, effective sample size, divergences, tree depth and E-BFMI.

    `values` (chain, draw, parameter) has the draws of the population parameters, and `summary` is
    ArviZ's summary of them. A mode with a lower `mode_weight` needs fewer effective draws.
    """
    sample_stats = idata["sample_stats"]
    rhat = summary["r_hat"].fillna(np.inf)
    ess = summary[["ess_bulk", "ess_tail"]].min(axis=1).fillna(0)
    mixing_remedy = f"Fit again with draws={2 * sample_stats.sizes['draw']}."
    if component_dim and rhat.max() > _MULTIMODAL_RHAT_THRESHOLD:
        mixing_remedy = (
            f"The chains may have found different {component_dim}s. Fit fewer, or try another seed."
        )

    checks = []
    if sample_stats.sizes["chain"] < 2:
        checks.append(
            Diagnostic("r_hat", False, "One chain cannot show convergence.", "Raise chains=.")
        )
    else:
        high_rhat = rhat[rhat > _MAX_RHAT].sort_values(ascending=False)
        detail = ""
        if len(high_rhat):
            detail = f", and is above {_MAX_RHAT} for {format_values(high_rhat.index, 3)}"
        checks.append(
            Diagnostic(
                "r_hat", high_rhat.empty, f"R-hat reaches {rhat.max():.3f}{detail}.", mixing_remedy
            )
        )
        checks.append(_check_chain_agreement(values, component_dim))

    min_ess = round(max(_MIN_ESS * mode_weight, _MIN_MODE_ESS))
    low_ess = ess[ess < min_ess].sort_values()
    detail = (
        f", and is below {min_ess} for {format_values(low_ess.index, 3)}" if len(low_ess) else ""
    )
    checks.append(
        Diagnostic(
            "ess",
            low_ess.empty,
            f"The effective sample size falls to {ess.min():.0f}{detail}.",
            mixing_remedy,
        )
    )

    divergence_count = int(sample_stats["diverging"].sum())
    checks.append(
        Diagnostic(
            "divergences",
            not divergence_count,
            f"{divergence_count} of {sample_stats['diverging'].size} draws diverged.",
            "Fit again with target_accept=0.95. If they persist, simplify the model.",
        )
    )

    # The first name is nutpie's, and the second is that of PyMC's NUTS.
    stat_name = (
        "maxdepth_reached" if "maxdepth_reached" in sample_stats else "reached_max_treedepth"
    )
    max_depth_fraction = float(sample_stats[stat_name].mean())
    checks.append(
        Diagnostic(
            "tree_depth",
            max_depth_fraction < _MAX_TREE_DEPTH_FRACTION,
            f"{max_depth_fraction:.0%} of the draws reached the maximum tree depth.",
            "Raise tune=, or remove weakly identified terms.",
        )
    )

    bfmi = float(az.bfmi(idata)["energy"].min())
    checks.append(
        Diagnostic(
            "energy",
            bfmi >= _MIN_BFMI,
            f"The lowest E-BFMI is {bfmi:.2f}, and the threshold is {_MIN_BFMI}.",
            "Raise tune= and draws=, or let fewer terms vary across persons.",
        )
    )
    return tuple(checks)


def check_laplace_approximation(log_ratio: xr.DataArray) -> Diagnostics:
    """Check a Laplace approximation, from its log importance ratios (chain, draw).

    By the Cauchy-Schwarz inequality, the coefficient of variation of the importance weights bounds
    the error of every posterior mean, in standard deviations.
    """
    # The chains of different runs differ by a constant.
    log_ratio = log_ratio - log_ratio.median("draw")
    weight = softmax(np.nan_to_num(log_ratio.to_numpy().ravel(), nan=-np.inf))
    error_bound = weight.std() / weight.mean()

    finding = f"The normal approximation moves a mean by up to about {error_bound:.2f} sd."
    if not error_bound <= 1:  # a few draws then dominate the weights
        finding = "The normal approximation is too poor for its error to be measured."
    passed = bool(error_bound <= _MAX_LAPLACE_ERROR_SD)
    return (Diagnostic("approximation", passed, finding, "Leave method= out, to use NUTS."),)


def _check_chain_agreement(values: xr.DataArray, component_dim: str | None) -> Diagnostic:
    """Check that the chains overlap, which they do under slow mixing but not in different modes."""
    chain_means = values.mean("draw")
    within_chain_sd = np.sqrt(values.var("draw").mean("chain"))
    mean_range = chain_means.max("chain") - chain_means.min("chain")
    gap = (mean_range / (within_chain_sd + TINY)).to_series()
    if gap.max() <= _MAX_CHAIN_MEAN_GAP_SD:
        return Diagnostic(
            "modes", True, f"The chains' means lie within {gap.max():.1f} sd of each other."
        )

    worst_means = chain_means.sel(parameter=gap.idxmax()).to_numpy()
    finding = (
        f"The chains are in different modes: their means of {gap.idxmax()} are "
        f"{', '.join(f'{mean:.3g}' for mean in worst_means)}."
    )
    if component_dim:
        remedy = f"Fit fewer {component_dim}s, or pass the best estimate's params as start=."
    else:
        remedy = "Raise tune=, or simplify the model."
    return Diagnostic.from_failure("modes", finding, remedy)


def check_prior_sensitivity(values: xr.DataArray, log_prior: xr.Dataset) -> Diagnostic:
    """Check the sensitivity to the top-level priors, with ArviZ's power-scaling."""
    tree = xr.DataTree.from_dict({"posterior": values.to_dataset(name="x"), "log_prior": log_prior})
    if np.ptp(log_prior.to_dataarray().sum("variable").to_numpy()) < _FLAT_LOG_PRIOR_TOLERANCE:
        return Diagnostic("prior", True, "The priors are flat.")

    # Heavy-tailed importance weights are reported as a high sensitivity.
    with warnings.catch_warnings(action="ignore"):
        sensitivities = az.psense(tree, group="prior")["x"].to_series().sort_values(ascending=False)
    if sensitivities.isna().all() or (values.diff("draw") == 0).all(("draw", "parameter")).any():
        return Diagnostic.from_failure(
            "prior", "A chain is stuck, so prior sensitivity cannot be measured.", "Raise tune=."
        )

    sensitive = sensitivities.index[sensitivities > _MAX_PRIOR_SENSITIVITY]
    detail = ""
    if len(sensitive):
        detail = f", and is above {_MAX_PRIOR_SENSITIVITY} for {format_values(sensitive, 3)}"
    return Diagnostic(
        "prior",
        sensitive.empty,
        f"The sensitivity to the prior reaches {sensitivities.max():.3f}{detail}.",
        "The prior influences these values. Check that it is plausible, or try another with "
        "priors=.",
    )


def get_failed_checks(checks: pd.DataFrame) -> pd.DataFrame:
    """Return the failed rows of a diagnostics table, other than the advisory checks."""
    return checks[~checks["passed"] & ~checks.index.isin(_ADVISORY_CHECKS)]


def build_diagnostics_table(diagnostics: Diagnostics) -> pd.DataFrame:
    """Build the table of `Fit.diagnose`, with one row for all the diagnostics of each name."""
    diagnostics_by_name: dict[str, list[Diagnostic]] = {}
    for diagnostic in diagnostics:
        diagnostics_by_name.setdefault(diagnostic.name, []).append(diagnostic)

    rows = []
    for group in diagnostics_by_name.values():
        passed = all(diagnostic.passed for diagnostic in group)
        finding = " ".join(diagnostic.finding for diagnostic in group)
        remedies = dict.fromkeys(diagnostic.remedy for diagnostic in group if not diagnostic.passed)
        rows.append((passed, finding, " ".join(remedies)))
    return pd.DataFrame(rows, list(diagnostics_by_name), ["passed", "finding", "remedy"])
