"""Simulated full rankings, shared by the tests and run_mlogit.R.

To print them as CSV: python tests/reference/rankings.py
"""

import numpy as np
import pandas as pd

ALTERNATIVE_CONSTANTS = {"p": 0.0, "q": 0.5, "r": -0.5, "s": 1.0, "t": -0.25}


def simulate_rankings():
    """Return a long table of 300 tasks, in which rank 1 has the highest utility.

    The utility is a - 0.7 b, plus the alternative's constant and Gumbel noise.
    """
    rng = np.random.default_rng(0)
    task_count = 300
    alt_count = len(ALTERNATIVE_CONSTANTS)
    a, b = rng.normal(size=(2, task_count, alt_count)).round(3)
    constants = list(ALTERNATIVE_CONSTANTS.values())
    utility = 1.0 * a - 0.7 * b + constants + rng.gumbel(size=(task_count, alt_count))
    return pd.DataFrame(
        {
            "task": np.repeat(np.arange(1, task_count + 1), alt_count),
            "alt": list(ALTERNATIVE_CONSTANTS) * task_count,
            "a": a.ravel(),
            "b": b.ravel(),
            "rank": (-utility).argsort(axis=1).argsort(axis=1).ravel() + 1,
        }
    )


if __name__ == "__main__":
    print(simulate_rankings().to_csv(index=False), end="")
