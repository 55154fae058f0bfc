"""A table of mode choices, and helpers that encode it with a utility formula."""

import numpy as np
import pandas as pd

from choicezoo import ChoiceData
from choicezoo.design.encoders.formula import FormulaEncoder


def make_mode_table(seed=0, **overrides):
    """Return 40 tasks in sorted order, so that design matrix rows align with table rows."""
    rng = np.random.default_rng(seed)
    columns = {
        "trip": np.arange(40).repeat(3),
        "mode": ["bus", "car", "rail"] * 40,
        "price": rng.uniform(1, 9, 120),
        "time": rng.integers(5, 90, 120),
        "stops": rng.integers(0, 3, 120),
        "wifi": rng.random(120) < 0.5,
        "seat": rng.choice(["hard", "plush", "soft"], 120),
        "income": rng.uniform(1, 5, 40).repeat(3),
        "region": rng.choice(["north", "south"], 40).repeat(3),
        "chosen": [1, 0, 0] * 40,
    }
    return pd.DataFrame(columns).assign(**overrides)


def read_mode_table(table, **roles):
    return ChoiceData.from_long(table, alt="mode", task="trip", **{"choice": None} | roles)


def fit_encoder(utility, table=None, base=None, **options):
    """Return the fitted encoder and the design matrix. `table` defaults to `make_mode_table()`."""
    if table is None:
        table = make_mode_table()
    return FormulaEncoder.fit_transform(utility, read_mode_table(table), base, **options)


def build_design(utility, table=None, base=None, **options):
    """Return only the design matrix of `fit_encoder`."""
    return fit_encoder(utility, table, base, **options)[1]


def get_dense_rows(design):
    return design.get_rows(slice(None))


TABLE = make_mode_table()
PRICE = TABLE["price"]
TIME = TABLE["time"]
INCOME = TABLE["income"]
