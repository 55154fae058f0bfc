"""Small simulated tables for the tests of post-estimation methods."""

import numpy as np
import pandas as pd

import choicezoo as cz

FEW_DRAWS = {"draws": 20}


def make_table(alts, task_count=300):
    """Return a long table with five tasks per person, and a generator for its attributes."""
    index = pd.MultiIndex.from_product([range(task_count), alts], names=["task", "alt"])
    table = index.to_frame(index=False)
    return table.assign(person=table["task"] // 5), np.random.default_rng(0)


def add_choices(table, utility):
    """Return `table` with a column `chosen`, drawn from the logit model with `utility`."""
    noise = np.random.default_rng(1).gumbel(size=len(table))
    total_utility = pd.Series(utility + noise, table.index)
    is_chosen = total_utility == total_utility.groupby(table["task"]).transform("max")
    return table.assign(chosen=is_chosen.astype(int))


def read_data(table, **options):
    roles = {"choice": "chosen", "alt": "alt", "task": "task", "person": "person"}
    return cz.ChoiceData.from_long(table, **roles | options)


def estimate_mnl(formula, table, **options):
    return cz.MNL(formula).estimate(read_data(table, **options))


def get_coef(estimate):
    return estimate.params["coef"].to_series()


def compute_shares(table, utility):
    """Return the logit market shares by alternative, computed in pandas."""
    exp_utility = np.exp(utility)
    probability = exp_utility / exp_utility.groupby(table["task"]).transform("sum")
    return probability.groupby(table["alt"]).sum() / table["task"].nunique()
