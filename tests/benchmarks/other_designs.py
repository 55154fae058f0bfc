"""Multi-taste parameter recovery on variations of the design of Liu and Dzyabura (2017).

Usage: python -m tests.benchmarks.other_designs imml|laplace|posterior [RUNS]

To limit the run time, `posterior` uses two chains of 300 draws and skips the design with 1,000
persons.
"""

import sys
import time
import warnings

import pandas as pd

import choicezoo as cz
from tests.benchmarks.recovery import compute_recovery_metrics

DESIGNS = {
    "Liu and Dzyabura": {},
    "a rare taste": {"membership": [0.6, 0.6, 0.08]},
    "overlapping tastes": {"overlap": True},
    "continuous attributes": {"continuous": True},
    "variance 0.1": {"spread": 0.1**0.5},
    "unbalanced panel": {"uneven": True},
    "K = 2": {"tastes": 2, "membership": [0.6, 0.6]},
    **{
        f"K = {taste_count}": {"tastes": taste_count, "membership": [2 / taste_count] * taste_count}
        for taste_count in (3, 4, 5, 6)
    },
    "1,000 persons": {"persons": 1000},
}


def run_replication(design, method, seed):
    study = cz.datasets.multi_taste_study(**design, random_seed=seed)
    train, test = study.data.split(random_seed=seed)
    model = cz.MultiTaste(study.utility, study.truth.sizes["taste"])

    start_time = time.perf_counter()
    if method == "posterior":
        result = model.fit(train, chains=2, draws=300, random_seed=seed, progressbar=False)
    else:
        result = model.estimate(train, method=method, random_seed=seed)
    seconds = time.perf_counter() - start_time

    return {"seconds": seconds} | compute_recovery_metrics(study, result, test)


def main():
    warnings.simplefilter("ignore", cz.ConvergenceWarning)
    method = sys.argv[1]
    replication_count = int(sys.argv[2]) if len(sys.argv) > 2 else 5

    rows = {}
    for name, design in DESIGNS.items():
        if method == "posterior" and "persons" in design:
            continue
        seeds = range(1, replication_count + 1)
        rows[name] = pd.DataFrame(run_replication(design, method, seed) for seed in seeds).mean()
        print(name, rows[name].round(3).to_dict(), file=sys.stderr, flush=True)
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
