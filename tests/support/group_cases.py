"""Data with group effects, and fits whose draws are given instead of sampled."""

from functools import cache

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

import choicezoo as cz
from choicezoo.results.fit import SamplingMetadata
from choicezoo.sampling.sampler import SamplerConfig
from tests.support.numpy_likelihoods import compute_group_utility

STORE_UTILITY = "price + quality + (1 | alt) + (price + quality | store)"
STORE_COEF = np.array([-1.5, 0.8])
STORE_SD = {"1|alt": 0.7, "price|store": 0.3, "quality|store": 0.2}
STORE_EFFECTS = {
    **{"1|alt[p]": 0.5, "1|alt[q]": -0.4, "1|alt[r]": 0.1},
    **{"price|store[0]": -0.5, "price|store[1]": 0.4, "price|store[2]": 0.1},
    **{"quality|store[0]": 0.3, "quality|store[1]": 0.0, "quality|store[2]": -0.1},
}
STORE_PARAMS = {"coef": STORE_COEF, "group_sd": STORE_SD, "group_effect": STORE_EFFECTS}

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(41)
NORMAL_NODES = _NODES
NORMAL_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()


def make_store_table(person_count=10, task_count=4, seed=0):
    """Return choices among p, q and r. Each person has one store, and most have store 0."""
    rng = np.random.default_rng(seed)
    index = pd.MultiIndex.from_product(
        [range(person_count), range(task_count), list("pqr")], names=["person", "task", "alt"]
    )
    table = pd.DataFrame(
        {"price": rng.uniform(1, 3, len(index)), "quality": rng.normal(size=len(index))}, index
    ).reset_index()
    table["store"] = np.array([0, 0, 0, 1, 2])[table["person"] % 5]
    utility = compute_store_utility(table) + rng.gumbel(size=(len(table) // 3, 3))
    return table.assign(choice=(utility == utility.max(axis=1, keepdims=True)).ravel().astype(int))


def read_store_table(table, **options):
    choice = "choice" if "choice" in table else None
    return cz.ChoiceData.from_long(
        table, choice=choice, alt="alt", task="task", person="person", **options
    )


def compute_store_utility(table, effects=STORE_EFFECTS, alt_count=3):
    """Return the utilities (task, alternative) of a table that is sorted by task."""
    utility = table[["price", "quality"]].to_numpy() @ STORE_COEF
    return (utility + compute_group_utility(table, effects)).reshape(-1, alt_count)


def compute_store_probability(table, effects=STORE_EFFECTS, alt_count=3):
    return softmax(compute_store_utility(table, effects, alt_count), axis=1)


def make_fit_from_draws(model, data, draws):
    """Return a `Fit` with two chains, from `draws` (draw, ...) by variable name."""
    problem = model._create_problem(data)
    draw_count = len(draws["coef"]) // 2
    coords = {"chain": range(2), "draw": range(draw_count)}
    posterior = xr.Dataset(coords=coords)
    for name, dims in model.variable_dims.items():
        values = np.reshape(draws[name], (2, draw_count, *np.shape(draws[name])[1:]))
        labels = {dim: problem.get_labels(dim) for dim in dims}
        posterior[name] = xr.DataArray(values, coords | labels)

    zeros = (tuple(coords), np.zeros((2, draw_count)))
    groups = {
        "posterior": posterior,
        "sample_stats": xr.Dataset({"energy": zeros}, coords),
        "log_prior": xr.Dataset({"coef": zeros}, coords),
    }
    return cz.Fit(problem, xr.DataTree.from_dict(groups), SamplingMetadata(SamplerConfig(), 0, ()))


def make_constant_fit(model, data, params, draw_count=256):
    """Return a `Fit` in which every draw is `params`. A dict must follow the labels' order."""
    arrays = {
        name: list(value.values()) if isinstance(value, dict) else value
        for name, value in params.items()
    }
    draws = {name: np.array(draw_count * [value], float) for name, value in arrays.items()}
    return make_fit_from_draws(model, data, draws)


@cache
def get_store_fit():
    """Return a fit of `STORE_UTILITY` in which every draw has the true parameters."""
    data = read_store_table(make_store_table())
    return make_constant_fit(cz.MNL(STORE_UTILITY), data, STORE_PARAMS)


def make_pick_table(person_count, item_count, utility=0.0, seed=0):
    """Return every person's binary choice of every item, under `utility` (person, item)."""
    index = pd.MultiIndex.from_product(
        [range(person_count), range(item_count)], names=["person", "item"]
    )
    noise = np.random.default_rng(seed).logistic(size=(person_count, item_count))
    return pd.DataFrame({"choice": (utility + noise > 0).ravel().astype(int)}, index).reset_index()


def read_pick_table(table):
    picked = "choice" if "choice" in table else None
    return cz.ChoiceData.from_picks(
        table, person="person", item="item", picked=picked, observed=picked is not None
    )
