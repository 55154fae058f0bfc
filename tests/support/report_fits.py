"""Cached fits whose labels need escaping, for the tests of reports, displays and figures."""

from functools import cache

import pandas as pd
import pytest

import choicezoo as cz

# Tests that call `get_fits` run in one process, to share its cache.
uses_report_fits = pytest.mark.xdist_group("report")

MARKUP_LABEL = "</text></svg><img src=x>"
MATHTEXT_LABEL = "$a_^$ & {{ 7 * 7 }}"
JAPANESE_LABEL = "電車"
SMALL_MODEL = "<b>small</b>"
LARGE_MODEL = "_large $b_^$"


@cache
def get_fits():
    table = cz.datasets.commutes(persons=60, tasks=6, random_seed=0)
    labels = {"bus": JAPANESE_LABEL, "car": MARKUP_LABEL, "rail": MATHTEXT_LABEL}
    table["mode"] = table["mode"].map(labels)
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")
    utilities = {SMALL_MODEL: "alt + time", LARGE_MODEL: "alt + time + cost"}
    return {
        name: cz.MNL(utility, base=JAPANESE_LABEL).fit(data, method="laplace", random_seed=0)
        for name, utility in utilities.items()
    }


def make_ranking(differences, standard_errors, diagnostics=""):
    """Return a table in the format of `cz.compare`, for the models a, b and c."""
    columns = {
        "elpd": differences,
        "se": 1.0,
        "elpd_diff": differences,
        "dse": standard_errors,
        "diag_elpd": diagnostics,
    }
    return pd.DataFrame(columns, list("abc"))
