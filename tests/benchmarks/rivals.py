"""Model recovery: fit every model to data simulated from every model.

Usage: python -m tests.benchmarks.rivals [TRUE_MODEL ...]

The output shows whether PSIS-LOO selects the data-generating model, and whether the posterior
predictive checks flag the others. Choices are simulated from the NumPy reference likelihood. If the
true model has heterogeneity between persons, its LOO is also compared with 10-fold refits.
"""

import sys
import time
import warnings

import numpy as np

import choicezoo as cz
from tests.support.model_cases import CASES, read_data, simulate_table

HETEROGENEOUS_CASE_NAMES = ["mixed", "latent", "tastes"]
CASE_NAMES = ["mnl", "nested", *HETEROGENEOUS_CASE_NAMES]


def compare_loo_with_kfold(fit, unit):
    loo = fit.loo(unit)
    kfold = fit.kfold(unit)
    differences = (kfold.elpd_i - loo.elpd_i).to_numpy()
    difference_se = np.sqrt(len(differences) * differences.var())
    print(
        f"{unit}: LOO {loo.elpd:.1f}, 10-fold {kfold.elpd:.1f}, "
        f"standard error of the difference {difference_se:.1f}"
    )


def main():
    warnings.simplefilter("ignore", cz.ConvergenceWarning)  # most of the fits are misspecified
    for true_case_name in sys.argv[1:] or CASE_NAMES:
        data = read_data(simulate_table(CASES[true_case_name], 100, 16, seed=1), False)
        start_time = time.perf_counter()
        fits = {
            name: CASES[name].create_model().fit(data, chains=2, random_seed=0, progressbar=False)
            for name in CASE_NAMES
        }

        print(f"\n== {true_case_name} ==")
        for unit in ("task", "person"):
            table = cz.compare(fits, unit).round(1)
            print(unit, {name: f"{row.elpd_diff} ({row.dse})" for name, row in table.iterrows()})
        for name, fit in fits.items():
            print(name, "flagged checks:", list(fit.ppc().query("flagged").index.unique("check")))
        if true_case_name in HETEROGENEOUS_CASE_NAMES:
            for unit in ("task", "person"):
                compare_loo_with_kfold(fits[true_case_name], unit)
        print(f"{time.perf_counter() - start_time:.0f} s", flush=True)


if __name__ == "__main__":
    main()
