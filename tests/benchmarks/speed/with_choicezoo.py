"""Fit a model with choicezoo, in a subprocess started by `run.py`.

Usage: python with_choicezoo.py MODEL DATA_PATH SEED DRAWS OUTPUT_PATH

All the `with_*` scripts take these arguments. MODEL is mnl, mixed or correlated for a posterior,
and likelihood (MNL) or simulated (mixed logit) for a point estimate. This script also accepts
`write`, which saves a simulated million-task table to DATA_PATH.

`versions.py` runs this file against other checkouts, so it must use only the public API.
"""

import sys
import time

import numpy as np
import pandas as pd

import choicezoo as cz


def write_simulated_table(path, rng, task_count=1_000_000, alternative_count=10, term_count=20):
    row_count = task_count * alternative_count
    x = rng.normal(size=(term_count, row_count))
    utility = np.linspace(-0.5, 0.5, term_count) @ x + rng.gumbel(size=row_count)
    task, alt = np.divmod(np.arange(row_count), alternative_count)
    choice = (utility.reshape(task_count, -1).argmax(axis=1)[task] == alt).astype(int)

    columns = {"task": task, "alt": alt, "choice": choice}
    columns |= {f"x{index}": x[index] for index in range(term_count)}
    pd.DataFrame(columns, copy=False).to_pickle(path)
    return pd.DataFrame({"tasks": [task_count]})


def fit_model(model_name, data_path, seed, draw_count):
    """Return the posterior draws, or one row of estimates and one of standard errors."""
    table = pd.read_csv(data_path) if data_path.endswith(".csv") else pd.read_pickle(data_path)
    *person_columns, task_column = table.columns[: table.columns.get_loc("alt")]
    person_column = person_columns[0] if person_columns else None
    terms = list(table.columns[table.columns.get_loc("choice") + 1 :])
    utility = " + ".join(terms)

    if model_name in ("mnl", "likelihood"):
        model = cz.MNL(utility)
        column_prefixes = {"coef": "mean"}
    else:
        model = cz.MixedLogit(utility, correlated=model_name == "correlated")
        column_prefixes = {"coef": "mean", "coef_sd": "sd"}

    def extract_columns(dataset):
        return {
            f"{prefix}_{term}": np.ravel(dataset[variable].sel(term=term))
            for variable, prefix in column_prefixes.items()
            for term in terms
        }

    start_time = time.perf_counter()
    data = cz.ChoiceData.from_long(
        table, choice="choice", alt="alt", task=task_column, person=person_column
    )
    if model_name in ("likelihood", "simulated"):
        estimator_options = {"draws": 600} if person_columns else {}
        estimate = model.estimate(data, random_seed=seed, **estimator_options)
        rows = pd.concat(
            pd.DataFrame(extract_columns(dataset)) for dataset in (estimate.params, estimate.se)
        )
        return rows.assign(seconds=time.perf_counter() - start_time)

    sampler_options = {"chains": 2, "draws": draw_count} if draw_count else {}
    fit = model.fit(data, random_seed=seed, progressbar=False, **sampler_options)
    posterior = fit.idata["posterior"]
    chain = np.repeat(range(posterior.sizes["chain"]), posterior.sizes["draw"])
    return pd.DataFrame(extract_columns(posterior) | {"chain": chain})


def main():
    model_name, data_path, seed, draw_count, output_path = sys.argv[1:]
    if model_name == "write":
        output = write_simulated_table(data_path, np.random.default_rng(0))
    else:
        output = fit_model(model_name, data_path, int(seed), int(draw_count))
    output.to_csv(output_path, index=False)


if __name__ == "__main__":
    main()
