"""The coverage of 89% intervals over simulated stratified surveys.

Usage: python -m tests.benchmarks.survey_coverage mnl|mixed estimate|fit SURVEYS [FIRST_SEED]

Successive surveys scale the weights to sum to 1, to the person count and to 5 million. The survey
with seed 0 is first fitted at all three scales, to verify that the intervals are scale-invariant.
"""

import sys
import warnings

import numpy as np
from scipy.stats import norm

import choicezoo as cz
from tests.support import surveys

PERSON_COUNT = 200
TASK_COUNT = 8
WEIGHT_TOTALS = (1, PERSON_COUNT, 5_000_000)


def get_population_values(model_name):
    """Return the estimand. For the misspecified MNL, it is the estimate from a census."""
    if model_name == "mixed":
        return np.append(surveys.MEAN, surveys.SD)
    rng = np.random.default_rng(2**31)
    x, choice = surveys.draw_choices(surveys.draw_persons(400_000, rng)[0], 2, rng)
    return surveys.fit_weighted_logit(x, choice, np.ones(len(x)))[0]


def compute_intervals(model, method, seed, weight_total):
    x, choice, weight = surveys.draw_survey(PERSON_COUNT, TASK_COUNT, np.random.default_rng(seed))
    data = surveys.read_table(surveys.make_table(x, choice, weight * weight_total / weight.sum()))
    if method == "estimate":
        estimate, se = model.estimate(data, random_seed=seed).summary().to_numpy().T
        return estimate + np.outer([-1, 1], norm.ppf(0.945) * se)
    fit = model.fit(data, chains=2, draws=500, random_seed=seed, progressbar=False)
    return fit.summary()[["eti89_lb", "eti89_ub"]].to_numpy().T


def main():
    warnings.simplefilter("ignore", cz.ConvergenceWarning)  # the chains are short
    model_name, method = sys.argv[1:3]
    survey_count = int(sys.argv[3])
    first_seed = int(sys.argv[4]) if len(sys.argv) > 4 else 0
    model = {"mnl": cz.MNL, "mixed": cz.MixedLogit}[model_name]("a + b")
    expected = get_population_values(model_name)

    intervals_by_scale = [compute_intervals(model, method, 0, total) for total in WEIGHT_TOTALS]
    max_difference = np.ptp(intervals_by_scale, axis=0).max()
    print(f"Maximum difference in an interval bound between weight scales: {max_difference:.2g}")

    is_covered = []
    for seed in range(first_seed, first_seed + survey_count):
        lower, upper = compute_intervals(model, method, seed, WEIGHT_TOTALS[seed % 3])
        is_covered.append((lower < expected) & (expected < upper))
        if len(is_covered) % 30 == 0 or len(is_covered) == survey_count:
            by_scale = [np.mean(is_covered[offset::3]).round(3).item() for offset in range(3)]
            print(
                f"{len(is_covered)} surveys: coverage {np.mean(is_covered):.3f}; by parameter "
                f"{np.mean(is_covered, axis=0).round(3)}; by scale {by_scale}",
                flush=True,
            )


if __name__ == "__main__":
    main()
