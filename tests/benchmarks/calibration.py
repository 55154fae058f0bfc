"""Simulation-based calibration (SBC) of `fit`.

Usage: python -m tests.benchmarks.calibration OUTPUT_DIRECTORY [REPLICATIONS] [MODEL ...]

Each replication draws parameters from the default prior, simulates choices from the NumPy
reference likelihood, and records the rank of each true value among the posterior draws. The ranks
and the figure are saved in OUTPUT_DIRECTORY, and a rerun resumes from the saved ranks. Segments and
tastes are sorted by one coefficient to remove label switching. The cases mnl-items and tastes-items
have item effects, and run only if they are named.
"""

import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy.stats import binom

import choicezoo as cz
from choicezoo.plot import style
from choicezoo.problem.parameter_table import flatten_parameters
from tests.support.model_cases import CASES, read_data, simulate_table

CASES = CASES | {"mnl-items": replace(CASES["mnl-picks"], has_item_effects=True)}
CASE_NAMES = ["mnl", "nested", "mixed", "latent", "tastes-picks"]
PERSON_COUNT = 20
THINNED_DRAW_COUNT = 99  # gives 100 possible ranks


def sort_components(params):
    """Sort segments or tastes by the coefficient of term `a`, along a new `rank` dimension."""
    for dim in {"segment", "taste"} & set(params.dims):
        order = params["coef"].sel(term="a", drop=True).argsort(axis=2).drop_vars(dim)
        sorted_params = params.drop_vars(dim).isel({dim: order.rename({dim: "rank"})})
        params = sorted_params.assign_coords(rank=1 + np.arange(order.sizes[dim]))
    return params


def compute_ranks(case_name, output_directory, replication_count):
    """Return the SBC ranks, with one row per replication and one column per parameter."""
    case = CASES[case_name]
    path = output_directory / f"{case_name}.csv"
    task_count = 30 if case.is_binary else 6

    # The default prior depends on the design matrix, so every replication uses seed=0 for it.
    design_table = simulate_table(case, PERSON_COUNT, task_count, seed=0)
    design_data = read_data(design_table, case.is_binary)
    model = case.create_model()._create_problem(design_data).model  # with its defaults resolved
    variable_names = list(model.variable_dims)
    with model.build(design_data):
        prior = pm.sample_prior_predictive(1000, var_names=variable_names, random_seed=0)
    prior = prior["prior"].to_dataset()

    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    for replication in range(len(rows), replication_count):
        true_params = {name: value[0, replication].to_numpy() for name, value in prior.items()}
        table = simulate_table(
            replace(case, truth=true_params),
            PERSON_COUNT,
            task_count,
            seed=0,
            choices_seed=[1, replication],
        )
        data = read_data(table, case.is_binary)
        fit = model.fit(data, chains=2, random_seed=replication, progressbar=False)

        posterior = fit.idata["posterior"].to_dataset()[variable_names]
        draws = flatten_parameters(sort_components(posterior), model.parameter_specs)
        true_values = flatten_parameters(
            sort_components(prior.isel(draw=[replication])), model.parameter_specs
        )[0, 0]
        true_values = true_values.sel(parameter=draws["parameter"])
        values = draws.to_numpy().reshape(-1, len(true_values))
        thinned_values = values[np.linspace(0, len(values) - 1, THINNED_DRAW_COUNT, dtype=int)]
        ranks = (thinned_values < true_values.values).sum(0)

        rows.append(dict(zip(true_values["parameter"].values, ranks, strict=True)))
        pd.DataFrame(rows).to_csv(path, index=False)
    return pd.DataFrame(rows)


def compute_ecdf_statistics(ranks):
    """Return the evaluation points, and each column's ECDF and test statistic.

    The statistic is the minimum pointwise binomial tail probability (Säilynoja 2022).
    """
    thresholds = np.arange(1, THINNED_DRAW_COUNT + 1)
    levels = thresholds / (THINNED_DRAW_COUNT + 1)
    counts = (ranks[..., None] < thresholds).sum(axis=0)
    lower_tail = binom.cdf(counts, len(ranks), levels)
    upper_tail = binom.sf(counts - 1, len(ranks), levels)
    return levels, counts / len(ranks), np.minimum(lower_tail, upper_tail).min(axis=-1)


def main():
    warnings.simplefilter("ignore", cz.ConvergenceWarning)
    warnings.simplefilter("ignore", cz.SeparationWarning)
    output_directory = Path(sys.argv[1])
    replication_count = int(sys.argv[2]) if len(sys.argv) > 2 else 100
    case_names = sys.argv[3:] or CASE_NAMES
    output_directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)

    figure, panels = style.create_panels(len(case_names), 3.2, 2.3, sharey=True)
    for axes, case_name in zip(panels, case_names, strict=True):
        ranks = compute_ranks(case_name, output_directory, replication_count)
        levels, ecdf, statistics = compute_ecdf_statistics(ranks.to_numpy())
        uniform_ranks = rng.integers(THINNED_DRAW_COUNT + 1, size=(len(ranks), 5000))
        null_statistics = compute_ecdf_statistics(uniform_ranks)[2]
        p_values = pd.Series((null_statistics[:, None] <= statistics).mean(axis=0), ranks.columns)
        print(
            f"{case_name}: {len(ranks)} replications, {len(p_values)} parameters. "
            f"The minimum p-value is {p_values.min():.3f}, for {p_values.idxmin()} "
            f"({min(p_values.min() * len(p_values), 1):.2f} after Bonferroni correction).",
            flush=True,
        )

        critical_value = np.quantile(null_statistics, 0.05 / len(p_values))
        band = (
            binom.ppf(quantile, len(ranks), levels) / len(ranks) - levels
            for quantile in (critical_value, 1 - critical_value)
        )
        axes.fill_between(levels, *band, color=style.GRID_COLOR, label="95% simultaneous band")
        axes.plot(levels, (ecdf - levels).T, color=style.BLUE, linewidth=0.7)
        model_name = type(CASES[case_name].create_model()).__name__
        axes.set(title=model_name, xlabel="Fractional rank of the true value")

    panels[0].set(ylabel="ECDF difference")
    figure = style.finalize_figure(figure, "Simulation-based calibration, one line per parameter")
    figure.savefig(output_directory / "calibration.png")


if __name__ == "__main__":
    main()
