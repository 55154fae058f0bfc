"""Cached MNL estimates on simulated commutes, for the post-estimation tests."""

from functools import cache

import choicezoo as cz


@cache
def get_commute_table():
    """Return a long table with three modes per trip, a person covariate and a survey weight."""
    table = cz.datasets.commutes(persons=120, random_seed=0)
    return table.assign(income=1.0 + table["person"] % 4, survey=1 + table["person"] % 3)


def read_commutes(table=None, **options):
    if table is None:
        table = get_commute_table()
    roles = {"choice": "chosen", "alt": "mode", "task": "trip", "person": "person"}
    return cz.ChoiceData.from_long(table, **roles | options)


@cache
def get_cached_mnl(utility="alt + time + cost", **model_options):
    return cz.MNL(utility, **model_options).estimate(read_commutes())


def compute_utilities(coef, table):
    """Return the utilities of `alt + time + cost` with shape (task, mode). `coef` is a Series."""
    constant = table["mode"].map(lambda mode: coef.get(f"alt[{mode}]", 0))
    utility = constant + table["time"] * coef["time"] + table["cost"] * coef["cost"]
    return utility.to_numpy().reshape(-1, 3)
