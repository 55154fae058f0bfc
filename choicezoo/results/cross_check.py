"""Compare a posterior with an independently computed point estimate."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from choicezoo.design.design_matrix import INTERCEPT
from choicezoo.design.scaling import compute_standardization_matrix
from choicezoo.estimation.separation import find_separated_tags
from choicezoo.parameters.group_effects import GROUP_EFFECT
from choicezoo.posterior.label_switching import match_components
from choicezoo.problem.parameter_table import flatten_parameters
from choicezoo.problem.problem import Problem
from choicezoo.results.agreement import (
    MIN_CONCORDANCE,
    Agreement,
    compare_contrasts,
    compare_effects,
    compare_memberships,
    compute_concordance,
    normalize_rows,
)
from choicezoo.results.display import make_cross_check_card
from choicezoo.results.estimate import Estimate
from choicezoo.results.result import Result
from choicezoo.utils.labels import format_values
from choicezoo.utils.typing import FloatArray, IntArray

# Limits on the distance from the estimate to the posterior mean, in standard errors. A bounded
# parameter has a skewed posterior, whose mean differs from its mode.
_MAX_UNBOUNDED_Z = 1.0
_MAX_BOUNDED_Z = 2.0
_MAX_ITEM_EFFECT_RMS_Z = 0.5
# The cap on a standard error, in posterior standard deviations. Without it, a flat likelihood
# would let any difference pass.
_MAX_SE_TO_SD_RATIO = 3.0

# Limits for estimates that have no standard errors.
_MIN_COSINE_SIMILARITY = 0.9
_MIN_NORM_RATIO = 0.8


@dataclass(frozen=True, eq=False, repr=False)
class CrossCheck:
    """The comparison of a posterior with a point estimate, as returned by `Fit.cross_check`.

    A failure shows that the two disagree, and does not show which one is right.

    Parameters
    ----------
    table : pandas.DataFrame
        A row for each comparison, with its ``limit`` and whether it ``passed``. If the estimate
        has standard errors, a row is a parameter, with its ``estimate`` and ``se``, its posterior
        ``mean`` and ``sd``, and their standardized difference ``z``. Otherwise a row is a
        similarity measure, whose value is ``agreement``.
    estimate : Estimate
        The point estimate that the posterior was compared with.

    Attributes
    ----------
    passed : bool
        Whether every comparison is within its limit.
    verdict : str
        A description of the outcome.
    """

    table: pd.DataFrame
    estimate: Estimate

    @property
    def passed(self) -> bool:
        """Whether every comparison is within its limit."""
        return bool(self.table["passed"].all())

    @property
    def verdict(self) -> str:
        """A description of the outcome, with remedies and the estimate's notes."""
        method = self.estimate.method
        failed_rows = self.table.index[~self.table["passed"]]
        messages = [f"The posterior agrees with {method}."]
        if len(failed_rows):
            messages = [
                f"The posterior disagrees with {method} on {format_values(failed_rows, 3)}. A "
                "prior may conflict with the data, or the two may be in different optima. Check "
                "priors=, and try another seed."
            ]
            has_tastes = self.estimate._problem.has_component_subsets
            if self.estimate.conditional and has_tastes and not _has_extended_tastes(self.estimate):
                messages.append(
                    "Hard assignments also force overlapping tastes apart, so confirm the result "
                    "with cross_check(model.estimate(data, method='laplace'))."
                )
        return " ".join([*messages, *self.estimate.notes])

    def __repr__(self) -> str:
        return make_cross_check_card(self).to_text()

    def _repr_html_(self) -> str:
        return make_cross_check_card(self).to_html()


def cross_check_parameters(
    problem: Problem, posterior: xr.Dataset, estimate: Estimate
) -> CrossCheck:
    """Compare each posterior mean with its point estimate, in standard errors."""
    assert estimate.se is not None
    params = estimate.params
    se = estimate.se
    if component_dim := problem.component_dim:  # match the estimate's components to the posterior's
        standardization = compute_standardization_matrix(problem.design).T
        posterior_mean = posterior["coef"].mean(("chain", "draw")).to_numpy()
        order = match_components(
            params["coef"].to_numpy() @ standardization, posterior_mean @ standardization
        )
        params, se = (
            dataset.isel({component_dim: order}).assign_coords(
                {component_dim: dataset[component_dim]}
            )
            for dataset in (params, se)
        )

    specs = problem.parameter_specs
    draws = flatten_parameters(posterior, specs)
    columns = {
        "estimate": flatten_parameters(params, specs, posterior).to_series(),
        "se": flatten_parameters(se, specs, posterior).to_series(),
        "mean": draws.mean(("chain", "draw")).to_series(),
        "sd": draws.std(("chain", "draw")).to_series(),
    }
    # A derived element, such as the mean of a lognormal term, has a posterior with a long tail.
    table = pd.DataFrame(columns).rename_axis(None).drop(get_derived_rows(problem))

    is_unbounded = np.array(
        [specs[label.partition("[")[0]].is_coefficient for label in table.index], bool
    )
    # A NaN marks a parameter at a bound. The standard errors treat it as fixed and the posterior
    # does not, so every parameter then gets the limit of a bounded one.
    is_unbounded &= table["se"].notna().all()
    min_scale = table["sd"].mask(is_unbounded, 0)
    scale = table["se"].fillna(0).clip(min_scale, table["sd"] * _MAX_SE_TO_SD_RATIO)
    table["z"] = (table["mean"] - table["estimate"]) / scale
    table["limit"] = np.where(is_unbounded, _MAX_UNBOUNDED_Z, _MAX_BOUNDED_Z)
    for term in find_separated_tags(problem.encoder, problem.design):  # it has no finite estimate
        table.loc[table.index.str.endswith((f"[{term}]", f", {term}]")), "limit"] = np.inf

    for name, spec in specs.items():
        if not spec.is_item_level:
            continue
        # Item effects are too many to list, and some would fail by chance.
        item_effects = posterior[name]
        difference = item_effects.mean(("chain", "draw")) - params[name].to_numpy()
        z_scores = difference / item_effects.std(("chain", "draw"))
        table.loc[f"{name}, root mean square", ["z", "limit"]] = (
            np.sqrt(np.mean(z_scores**2)).item(),
            _MAX_ITEM_EFFECT_RMS_Z,
        )
    return CrossCheck(table.assign(passed=table["z"].abs() <= table["limit"]), estimate)


def get_derived_rows(problem: Problem) -> list[str]:
    """Return the row labels, such as "coef[1, price]", that another variable determines."""
    return [
        f"{name}[{', '.join(map(str, key))}]"
        for name, spec in problem.parameter_specs.items()
        if spec.derived_from is not None
        for key in product(
            *map(problem.get_labels, spec.dims[:-1]), problem.get_derived_labels(spec)
        )
    ]


def cross_check_components(
    problem: Problem, posterior: xr.Dataset, fit: Result, estimate: Estimate
) -> CrossCheck:
    """Match the components, then compare them, their memberships, and the predictions.

    This needs no standard errors. Any group effects are compared as well.
    """
    design = problem.design
    labels = problem.component_labels
    coef_draws = posterior["coef"].to_numpy()
    rows: dict[str, Agreement] = {}
    share_sd: FloatArray = np.zeros(len(labels))
    if not _has_extended_tastes(estimate):
        order, rows = _compare_directions(problem, coef_draws.mean(axis=1), estimate)
    elif len(labels) == 1:
        order = np.zeros(1, np.int64)
    else:
        order, correlations, size = compare_contrasts(
            design, coef_draws, estimate.params["coef"].to_numpy()
        )
        rows = _label_rows("contrast", labels, correlations) | {"contrast size": size}
        if "share" in posterior:
            share_sd = posterior["share"].std("draw").mean("chain").to_numpy()

    if problem.likelihood.is_panel:
        fitted, estimated = (
            result.persons().iloc[:, : len(labels)].to_numpy() for result in (fit, estimate)
        )
        agreements = compare_memberships(fitted, estimated[:, order], share_sd)
        rows |= _label_rows("persons", labels, agreements)
    if index := design.group_effects:
        effect_draws = posterior[GROUP_EFFECT.name].to_numpy()
        effects = estimate.params[GROUP_EFFECT.name].to_numpy()
        for block, bounds in zip(index.blocks, pairwise(index.block_offsets), strict=True):
            levels = slice(*bounds)
            rows[f"effects[{block.label}]"] = compare_effects(
                effect_draws[..., levels], effects[levels]
            )
    rows["predictions"] = compare_predictions(fit, estimate)

    table = pd.DataFrame(rows.values(), list(rows), ["agreement", "limit"])
    return CrossCheck(table.assign(passed=table["agreement"] >= table["limit"]), estimate)


def compare_predictions(fit: Result, estimate: Estimate) -> Agreement:
    """Return the concordance of the fitted probabilities, and its lower limit."""
    predictions = (result._compute_predictions(fit.data, "known")[1] for result in (fit, estimate))
    return Agreement(compute_concordance(*predictions), MIN_CONCORDANCE)


def _has_extended_tastes(estimate: Estimate) -> bool:
    """Return whether `estimate` has tastes with group effects or with shared deviations."""
    problem = estimate._problem
    sd = estimate.params.get("coef_sd")
    has_shared_deviations = sd is not None and problem.component_dim not in sd.dims
    has_group_effects = problem.design.group_effects is not None
    return problem.has_component_subsets and (has_shared_deviations or has_group_effects)


def _label_rows(name: str, labels: Sequence[Any], rows: list[Agreement]) -> dict[str, Agreement]:
    return {f"{name}[{label}]": row for label, row in zip(labels, rows, strict=True)}


def _compare_directions(
    problem: Problem, chain_means: FloatArray, estimate: Estimate
) -> tuple[IntArray, dict[str, Agreement]]:
    """Return the estimate's component for each of the posterior's, and the coefficients' rows.

    IMML's hard assignments inflate its coefficients, so their norm is not compared. Laplace EM
    shrinks them, so only a smaller posterior norm fails. `chain_means` (chain, component, term)
    has each chain's mean coefficients. The direction is that of the worst chain, because an
    average would hide a chain in another mode.
    """
    design = problem.design
    labels = problem.component_labels
    is_attribute = np.array([term != INTERCEPT for term in design.terms])
    standardization = compute_standardization_matrix(design)[
        is_attribute if is_attribute.any() else ~is_attribute
    ].T
    posterior_coef = chain_means @ standardization
    estimate_coef = estimate.params["coef"].to_numpy() @ standardization
    order = match_components(
        normalize_rows(estimate_coef), normalize_rows(posterior_coef.mean(axis=0))
    )

    chain_cosines = np.vecdot(normalize_rows(posterior_coef), normalize_rows(estimate_coef[order]))
    directions = [Agreement(cosine, _MIN_COSINE_SIMILARITY) for cosine in chain_cosines.min(axis=0)]
    rows = _label_rows("direction", labels, directions)
    if not estimate.conditional:
        posterior_norms = np.linalg.norm(posterior_coef.mean(axis=0), axis=1)
        norm_ratios = posterior_norms / np.linalg.norm(estimate_coef[order], axis=1)
        sizes = [Agreement(min(ratio, 1), _MIN_NORM_RATIO) for ratio in norm_ratios]
        rows |= _label_rows("size", labels, sizes)
    return order, rows
