"""Detection of separation, compared with a linear program, and its warnings."""

import warnings

import numpy as np
import pytest
from scipy.optimize import linprog

import choicezoo as cz
from choicezoo.estimation.separation import detect_separation
from choicezoo.likelihood.likelihood import Likelihood
from tests.support.model_cases import CASES, UTILITY, read_data, simulate_table
from tests.support.short_fits import fit_two_chains


@pytest.mark.parametrize("seed", range(30))
def test_detect_separation_matches_linear_program(seed):
    is_binary = seed % 2 == 1
    if is_binary:
        table = simulate_table(CASES["mnl-picks"], 10, 1, seed)
    else:
        table = simulate_table(CASES["mnl"], 4, 1, seed)
    if seed % 3:
        table["c"] = table["c"] > table["c"].quantile(0.7)
    else:
        table["c"] = table["c"] * 1e6
    design = cz.MNL(UTILITY)._create_problem(read_data(table, is_binary)).design

    # The data are separated if some direction makes all margins nonnegative and one positive.
    x = design.get_rows(slice(None)) / design.term_scale
    if is_binary:
        margins = x * np.where(design.chosen == 0, 1, -1)[:, None]
    else:
        margins = np.repeat(x[design.task_offsets[:-1] + design.chosen], 5, axis=0) - x
    optimum = linprog(-margins.sum(axis=0), -margins, np.zeros(len(x)), bounds=(-1, 1))

    diagnostics = detect_separation(Likelihood.from_design(design, is_panel=False))

    assert bool(diagnostics) == (optimum.fun < -1e-6)


def test_separation_warning_names_cause():
    table = simulate_table(CASES["mnl"], 60, 10, seed=0)
    dropped_tasks = table.query("alt == 'r' and choice == 1")[["person", "task"]]
    is_retained = table.merge(dropped_tasks.assign(dropped=True), how="left")["dropped"].isna()
    table_without_r_choices = table[is_retained]

    with pytest.warns(cz.SeparationWarning, match=r"Nobody ever chooses 'r'.* of 'alt\[r\]', and"):
        cz.MixedLogit("alt + a").check(read_data(table_without_r_choices, False))

    # Without alternative-specific constants, an unchosen alternative causes no separation.
    with warnings.catch_warnings(action="error"):
        cz.MNL(UTILITY).check(read_data(table_without_r_choices, False))

    table["sale"] = table["choice"].where(table["person"] < 2, 0)
    with pytest.warns(cz.SeparationWarning, match="perfectly.* of 'sale', and"):
        fit = fit_two_chains(cz.MNL("a + b + sale"), read_data(table, False))

    diagnostics = fit.diagnose()
    assert "'sale'" in diagnostics.loc["separation", "finding"]
    assert "coef[sale]" in diagnostics.loc["prior", "finding"]
