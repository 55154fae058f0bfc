"""The multi-taste posterior, with default settings, on the simulation of Liu and Dzyabura (2017).

Usage: python -m tests.benchmarks.paper_study [RUNS] [COMPARISON_RUNS]
       python -m tests.benchmarks.paper_study --logit sparse|dense
       python -m tests.benchmarks.paper_study --items RUNS

Seeds start at 1. The first COMPARISON_RUNS replications also fit three baseline models, with
shorter chains, and compare all four by PSIS-LOO. With --logit the choices are simulated from an
MNL, which the multi-taste model should not outperform. With --items the model has item effects
and shared deviations, although the data have neither.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd

import choicezoo as cz
from tests.benchmarks.recovery import compute_recovery_metrics


def run_replication(seed, include_baselines, group_terms=""):
    study = cz.datasets.multi_taste_study(random_seed=seed)
    train, test = study.data.split(random_seed=seed)

    start_time = time.perf_counter()
    fit = cz.MultiTaste(study.utility + group_terms, 3).fit(
        train, random_seed=seed, progressbar=False
    )
    row = {"seconds": time.perf_counter() - start_time}
    row |= compute_recovery_metrics(study, fit, test)
    row |= {"converged": fit.converged, "cross-check": fit.cross_check().passed}
    print(f"seed {seed}.", "; ".join(f"{name} {value:.5g}" for name, value in row.items()))

    if include_baselines:
        models = {
            "latent class": cz.LatentClass(study.utility, 3),
            "mixed": cz.MixedLogit(study.utility),
            "mnl": cz.MNL(study.utility),
        }
        sampler_options = {"chains": 2, "draws": 500, "random_seed": seed, "progressbar": False}
        with warnings.catch_warnings(action="ignore", category=cz.ConvergenceWarning):
            fits = {name: model.fit(train, **sampler_options) for name, model in models.items()}
        comparison = cz.compare(fits | {"multi-taste": fit})
        print(comparison[["elpd", "elpd_diff", "dse"]].round().to_string())

    sys.stdout.flush()
    return row


def compare_on_mnl_data(seed, design):
    """Compare the MNL and multi-taste models on choices simulated from an MNL.

    The sparse design uses the MNL estimated on the study data. It has 24 coefficients near 0,
    which favors a shrinkage prior. The dense design draws all 30 from Normal(0, 0.5).
    """
    study = cz.datasets.multi_taste_study(random_seed=seed)
    train = study.data.split(random_seed=seed)[0]
    mnl = cz.MNL(study.utility)
    data = mnl.estimate(train).simulate(random_seed=seed)
    if design == "dense":
        coef = np.append(-1.5, np.random.default_rng(seed).normal(0, 0.5, 30))
        data = mnl.simulate(train, {"coef": coef}, random_seed=seed)

    models = {
        "mnl": mnl,
        "mnl with the multi-taste prior": cz.MultiTaste(study.utility, 1, heterogeneous=False),
        "multi-taste": cz.MultiTaste(study.utility, 3),
    }
    fits = {
        name: model.fit(data, random_seed=seed, progressbar=False) for name, model in models.items()
    }
    print(cz.compare(fits)[["elpd", "elpd_diff", "dse", "p"]].round(1).to_string())


def main():
    if "--logit" in sys.argv:
        compare_on_mnl_data(1, sys.argv[-1])
        return

    if "--items" in sys.argv:
        for seed in range(1, int(sys.argv[-1]) + 1):
            run_replication(seed, False, " + (1 | item)")
        return

    replication_count = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    comparison_count = int(sys.argv[2]) if len(sys.argv) > 2 else 5
    metrics = pd.DataFrame(
        run_replication(seed, include_baselines=seed <= comparison_count)
        for seed in range(1, replication_count + 1)
    )
    print(metrics.astype(float).agg(["mean", "std", "min", "max"]).T.round(3).to_string())


if __name__ == "__main__":
    main()
