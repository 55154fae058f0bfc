"""Compare the correlated mixed logit posterior on the camera survey with that of bayesm.

Usage: python -m tests.benchmarks.camera DATA_DIRECTORY
"""

import sys
import time
from pathlib import Path

import choicezoo as cz
from tests.support.reference_cases import REFERENCE_CASES, compute_camera_mean_gaps


def main():
    data_directory = Path(sys.argv[1])
    read_data, mnl = REFERENCE_CASES["camera_mnl"]

    start_time = time.perf_counter()
    model = cz.MixedLogit(mnl.utility, correlated=True)
    fit = model.fit(read_data(data_directory), random_seed=0, progressbar=False)
    summary = fit.summary()
    print(f"{fit} in {time.perf_counter() - start_time:.0f} s")
    print(f"R-hat {summary['r_hat'].max():.4f}, bulk ESS {summary['ess_bulk'].min():.0f}")
    print(compute_camera_mean_gaps(fit, data_directory).round(2))
    print(fit.diagnose().loc["prior", "finding"])

    check = fit.cross_check()
    print(check.verdict, f"The maximum |z| is {check.table['z'].abs().max():.2f}.")


if __name__ == "__main__":
    main()
