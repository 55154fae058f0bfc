"""Parameter recovery metrics for a simulated multi-taste study, shared by the benchmarks."""

import numpy as np

MIN_COSINE_SIMILARITY = 0.9  # between a recovered taste's coefficients and the true ones


def compute_oracle_gap(study, test):
    """Return the log-likelihood gap, in percent, of the true population tastes and memberships.

    The gap is relative to the true individual-level coefficients, so it measures the cost of
    omitting their deviations from the population means.
    """
    table = test.to_frame().assign(Intercept=1)
    true_params = study.truth
    x = table[true_params["term"].to_numpy()].to_numpy(float)
    taste_utilities = x @ true_params["coef"].to_numpy().T
    has_taste = true_params["held"].to_pandas().loc[table["person"]].to_numpy()
    max_utility = np.where(has_taste, taste_utilities, -np.inf).max(axis=1)
    loglik = -np.logaddexp(0, np.where(table["picked"], -max_utility, max_utility)).sum()
    return 100 * (loglik / study.true_loglik(test) - 1)


def compute_recovery_metrics(study, result, test):
    """Return held-out scores and coefficient errors, plus coverage and R-hat for a posterior."""
    is_posterior = hasattr(result, "idata")
    params = result.idata["posterior"].to_dataset() if is_posterior else result.params
    coef = study.aligned(params[["coef"]])["coef"]
    mean_coef = coef.mean(("chain", "draw")) if is_posterior else coef
    true_coef = study.truth["coef"]
    scores = result.score(test)

    attribute_coef = mean_coef.to_numpy()[:, 1:]
    true_attribute_coef = true_coef.to_numpy()[:, 1:]
    norms = np.linalg.norm(attribute_coef, axis=1) * np.linalg.norm(true_attribute_coef, axis=1)
    is_recovered = np.vecdot(attribute_coef, true_attribute_coef) > MIN_COSINE_SIMILARITY * norms

    metrics = {
        "loglik": scores["loglik"],
        "true loglik": study.true_loglik(test),
        "gap %": 100 * (scores["loglik"] / study.true_loglik(test) - 1),
        "oracle gap %": compute_oracle_gap(study, test),
        "f1": scores["f1"],
        "large coef": mean_coef.where(true_coef == 4).mean().item(),
        "intercept": mean_coef.sel(term="Intercept").mean().item(),
        "all recovered": float(is_recovered.all()),
    }
    if not is_posterior:
        return metrics

    lower, upper = coef.quantile([0.055, 0.945], ("chain", "draw"))
    is_covered = (lower <= true_coef) & (true_coef <= upper)
    return metrics | {
        "coverage": is_covered.mean().item(),
        "coverage of nonzero coef": is_covered.where(true_coef != 0).mean().item(),
        "max error of a chain mean": abs(coef.mean("draw") - true_coef).max().item(),
        "r_hat": result.summary().filter(like="coef[", axis=0)["r_hat"].max(),
    }
