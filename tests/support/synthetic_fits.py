"""Fits built from synthetic draws with a specified R-hat and divergence count, without NUTS."""

from functools import cache

import numpy as np
import pytest
import xarray as xr
from matplotlib.text import Text

import choicezoo as cz
from choicezoo.reporting import sections
from choicezoo.reporting.summary_text import summarize_ranking
from choicezoo.results.fit import SamplingMetadata
from choicezoo.sampling.sampler import SamplerConfig
from tests.support.short_fits import call_without_convergence_warnings

# Tests that call `make_fit` run in one process, to share the cache of `get_estimate`.
uses_synthetic_fits = pytest.mark.xdist_group("unconverged")

ROLES = {"choice": "chosen", "alt": "mode", "task": "trip", "person": "person"}
SAMPLE_SHAPE = (4, 500)  # chains, draws


@cache
def get_commute_data():
    table = cz.datasets.commutes(persons=40, tasks=4, random_seed=0)
    return cz.ChoiceData.from_long(table, **ROLES)


@cache
def get_estimate(utility, segments=None):
    model = cz.MNL(utility) if segments is None else cz.LatentClass(utility, segments)
    return call_without_convergence_warnings(model.estimate, get_commute_data(), random_seed=0)


def make_fit(utility, chain_offset=0.0, divergent_count=0, segments=None):
    """Return a fit with normal draws around the point estimate.

    Half of the chains are `chain_offset` standard deviations from the others, which sets R-hat.
    """
    estimate = get_estimate(utility, segments)
    rng = np.random.default_rng(0)
    dims = ("chain", "draw")
    coords = {"chain": range(SAMPLE_SHAPE[0]), "draw": range(SAMPLE_SHAPE[1])}

    posterior = estimate.params.expand_dims(coords).copy(deep=True)
    noise = rng.normal(size=posterior["coef"].shape)
    noise[:2] += chain_offset / 2
    noise[2:] -= chain_offset / 2
    posterior["coef"] = posterior["coef"] + 0.3 * estimate.se["coef"].to_numpy() * noise
    if "share" in posterior:
        shares = rng.dirichlet(1000 * estimate.params["share"].to_numpy(), SAMPLE_SHAPE)
        posterior["share"] = posterior["share"].copy(data=shares)

    draw_indices = np.arange(np.prod(SAMPLE_SHAPE)).reshape(SAMPLE_SHAPE)
    sample_stats = {
        "diverging": (dims, draw_indices < divergent_count),
        "maxdepth_reached": (dims, np.zeros(SAMPLE_SHAPE, bool)),
        "energy": (dims, rng.normal(size=SAMPLE_SHAPE)),
    }
    groups = {
        "posterior": posterior,
        "sample_stats": xr.Dataset(sample_stats, coords),
        "log_prior": xr.Dataset({"coef": (dims, np.zeros(SAMPLE_SHAPE))}, coords),
    }
    metadata = SamplingMetadata(SamplerConfig(), 0, {})
    return cz.Fit(estimate._problem, xr.DataTree.from_dict(groups), metadata)


def patch_fit(monkeypatch, model_class, create_fit):
    """Make `model_class.fit` return `create_fit(model)`."""
    monkeypatch.setattr(model_class, "fit", lambda model, *_, **__: create_fit(model))


def skip_report_figures(monkeypatch):
    monkeypatch.setattr(sections, "render_figure", lambda *_: sections.SvgFigure("", 1.0, ""))


def get_figure_text(figure):
    return " ".join(text.get_text().replace("\n", " ") for text in figure.findobj(Text))


def format_ranking_summary(ranking, parameter_counts):
    summary = summarize_ranking(ranking, parameter_counts)
    return " ".join([summary.headline, *summary.reasons, *summary.cautions, *summary.notes])
