"""Time and memory on simulated data of the size of the recipe study of Liu and Dzyabura (2017).

Usage: python -m tests.benchmarks.recipe_size imml|laplace|mixed|posterior|gradient [PERSONS]

Each invocation runs one method, so the maximum resident set size (RSS) is that method's.
"""

import resource
import sys
import time
import timeit

import numpy as np

import choicezoo as cz
from choicezoo.likelihood.likelihood import LikelihoodParameters


def format_resource_usage(start_time):
    max_rss_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return f"{time.perf_counter() - start_time:.0f} s, maximum RSS {max_rss_gb:.2f} GB"


def print_gradient_time(study, model, train):
    """Time one likelihood gradient, which the sampler evaluates at every leapfrog step."""
    likelihood = model._create_problem(train).likelihood
    parameters = LikelihoodParameters(
        study.truth["person_coef"].to_numpy(), np.zeros((1, 15)), np.array([0.25])
    )
    timings = timeit.repeat(lambda: likelihood.compute_gradient(parameters), number=1, repeat=50)
    print(f"{1e3 * min(timings):.1f} ms")


def print_mixed_logit_recovery(estimate, true_params):
    for name, true_value in true_params.items():
        z = ((estimate.params[name] - true_value) / estimate.se[name]).to_numpy()
        print(f"{name}: the z-scores have mean {z.mean():.2f} and sd {z.std():.2f}")


def print_multi_taste_recovery(study, result, params, test):
    start_time = time.perf_counter()
    loglik = result.score(test)["loglik"]
    print(
        f"Held-out log-likelihood {loglik:.0f}, at the true parameters "
        f"{study.true_loglik(test):.0f}: {format_resource_usage(start_time)}"
    )

    comparison = study.beside(params)
    errors = comparison.xs("found", axis=1, level=1) - comparison.xs("true", axis=1, level=1)
    print(f"RMS error of coef: {np.sqrt((errors.drop('share') ** 2).mean(axis=None)):.3f}")
    print(comparison.loc[["Intercept", "share"]].round(2).to_string(), flush=True)


def print_posterior_diagnostics(study, fit, posterior):
    summary = fit.summary()
    by_variable = summary.groupby(summary.index.str.split("[").str[0])
    print(by_variable.agg({"r_hat": "max", "ess_bulk": "min"}).round(3))

    lower, upper = study.aligned(posterior)["coef"].quantile([0.055, 0.945], ("chain", "draw"))
    is_covered = (lower <= study.truth["coef"]) & (study.truth["coef"] <= upper)
    print(f"Coverage of the 89% intervals of coef: {is_covered.mean().item():.1%}")
    print(f"Leapfrog steps per draw: {fit.idata['sample_stats']['n_steps'].mean().item():.0f}")
    print(fit.diagnose()["finding"].to_string(), flush=True)

    start_time = time.perf_counter()
    print(fit.cross_check(), f"\nCross-check: {format_resource_usage(start_time)}")


def main():
    method = sys.argv[1]
    person_count = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
    study = cz.datasets.recipes(persons=person_count, random_seed=0)
    data = study.data
    mixed_logit_params = {"coef": study.truth["coef"][0].to_numpy(), "coef_sd": 0.3}
    if method == "mixed":  # simulate from a mixed logit, so that its true parameters are known
        data = cz.MixedLogit(study.utility).simulate(data, mixed_logit_params, random_seed=0)
    train, test = data.split(random_seed=0)
    model = cz.MultiTaste(study.utility, 4)

    if method == "gradient":
        print_gradient_time(study, model, train)
        return

    start_time = time.perf_counter()
    if method == "posterior":
        result = model.fit(train, random_seed=0, progressbar=False)
    elif method == "mixed":
        result = cz.MixedLogit(study.utility).estimate(train, random_seed=0)
    else:
        result = model.estimate(train, random_seed=0, method=method)
    print(f"{result} on {train}: {format_resource_usage(start_time)}", flush=True)

    if method == "posterior":
        posterior = result.idata["posterior"].to_dataset()
        print_multi_taste_recovery(study, result, posterior, test)
        print_posterior_diagnostics(study, result, posterior)
    elif method == "mixed":
        print_mixed_logit_recovery(result, mixed_logit_params)
    else:
        print_multi_taste_recovery(study, result, result.params, test)


if __name__ == "__main__":
    main()
