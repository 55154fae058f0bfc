"""Describe rankings, checks and parameters in sentences for non-specialist readers."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pandas as pd

from choicezoo.analysis.ranking import has_unreliable_elpd, is_ranked, is_tied_with_best
from choicezoo.results.reliability import ConvergenceGrade

# What cross-validation predicts, by held-out unit.
PREDICTION_TARGETS = {
    "task": "another choice by a known person",
    "person": "all of a new person's choices",
}

# Why a score is unreliable, by label in the column `diag_elpd` of `compare`.
_CAVEATS_BY_LABEL = {
    ConvergenceGrade.FAILED_CHECKS.value: "failed some diagnostics",
    "separation": "predicted some choices perfectly, which can inflate a score",
}
_DEFAULT_CAVEAT = "has an unreliable score estimate"
_MIN_EFFECTIVE_GAP = 1.0  # smaller differences in effective parameters are Monte Carlo error
_MIN_RELATIVE_EFFECTIVE_GAP = 0.1

# The condition that each row of `Fit.diagnose` tests.
DIAGNOSTIC_DESCRIPTIONS = {
    "r_hat": "The chains agree (R-hat)",
    "modes": "The chains found one mode",
    "ess": "The effective sample size is large enough",
    "divergences": "The sampler had no divergences",
    "tree_depth": "The sampler stayed within its tree depth",
    "energy": "The sampler explored the tails (E-BFMI)",
    "factors": "The chains found the same correlations",
    "approximation": "The Laplace approximation is accurate",
    "prior": "The data outweigh the priors",
    "bound": "No parameter is at its bound",
    "separation": "No term predicts choices perfectly (separation)",
    "sign": "The assumed signs agree with the data",
    "price": "The price coefficient has a clear sign",
    "item_popularity": "The model accounts for the items' popularity",
    "starts": "Different starting values agree",
    "redundant_components": "No segment or taste is redundant",
    "recurrence": "Every segment or taste recurs in all modes",
    "partial": "Sampling finished",
}

# By the prefix of a predictive check's name. The first match applies.
_CHECK_DESCRIPTIONS = {
    "share by": "How often each alternative is chosen, within groups",
    "share along": "How often alternatives are chosen, from low values of an attribute to high",
    "share": "How often each alternative is chosen",
    "calibration": "Whether predicted probabilities match observed frequencies",
    "concentration": "How loyal persons are to one alternative",
    "switching": "How often persons switch between alternatives",
    "picks per person": "How much persons differ in how many items they pick",
    "spread over persons": "How much persons differ in what they choose",
    "pairs": "How often alternatives that are high in two attributes are chosen",
    "item popularity": "How far the items' choice counts are from their predictions",
    "popularity": "How concentrated the choices are on a few items",
}


class RankingSummary(NamedTuple):
    """The conclusion of a model comparison, as sentences."""

    headline: str
    reasons: list[str]  # the evidence for the headline
    cautions: list[str]  # problems that may change the ranking
    notes: list[str]  # minor warnings, which do not make the ranking provisional


def join_names(names: Iterable[object], conjunction: str = "and") -> str:
    """Join one or more `names` as in "a, b and c"."""
    *leading_names, last_name = map(str, names)
    if not leading_names:
        return last_name
    return f"{', '.join(leading_names)} {conjunction} {last_name}"


def get_check_description(check_name: str) -> str:
    """Return what a predictive check measures, or "" if it has no description."""
    for prefix, description in _CHECK_DESCRIPTIONS.items():
        if check_name.startswith(prefix):
            return description
    return ""


def summarize_ranking(table: pd.DataFrame, parameter_counts: Mapping[str, int]) -> RankingSummary:
    """Summarize the `table` of `compare`. `parameter_counts` has each model's free parameters."""
    ranked = table[is_ranked(table)]
    if len(ranked) > 1:
        headline, reasons = _describe_order(ranked, parameter_counts)
    else:
        headline = "The models could not be ranked."
        reasons = [f"{name} is the only one with a usable fit." for name in ranked.index]

    cautions = []
    notes = []
    for name in table.index:
        details = table.attrs.get("failed_checks", {}).get(name)
        suffix = f" ({details})" if details else ""
        labels = str(table.loc[name, "diag_elpd"]).split(", ")
        if name not in ranked.index:
            cautions.append(
                f"{name} did not converge{suffix}, so it is not ranked. Fitted again, it may "
                "predict better or worse than the others."
            )
        elif has_unreliable_elpd(table)[name]:
            caveats = [
                _CAVEATS_BY_LABEL.get(label, _DEFAULT_CAVEAT)
                + (suffix if label == ConvergenceGrade.FAILED_CHECKS else "")
                for label in labels
                if label != ConvergenceGrade.MINOR_WARNINGS
            ]
            cautions.append(f"{name} {join_names(caveats)}, so its rank may be wrong.")
        if ConvergenceGrade.MINOR_WARNINGS in labels:
            notes.append(f"{name} has minor warnings{suffix}, which rarely change a ranking.")

    if cautions and len(ranked) > 1:
        if len(ranked) < len(table):
            headline = f"{headline.removesuffix('.')}, of the {len(ranked)} that could be ranked."
        headline += " This ranking is provisional."
    if "diag_diff" in ranked and ranked["diag_diff"].astype(str).str.startswith("N <").any():
        cautions.append("With so few held-out cases, the standard errors are themselves uncertain.")
    return RankingSummary(headline, reasons, cautions, notes)


def _describe_order(
    table: pd.DataFrame, parameter_counts: Mapping[str, int]
) -> tuple[str, list[str]]:
    """Return the headline and its reasons, for a `table` of two or more ranked models."""
    tied_names = list(table.index[is_tied_with_best(table)])
    worse_names = list(table.index[~is_tied_with_best(table)])
    best_name, *runner_up_names = tied_names
    # The user may have dropped the column `p`. It is then NaN, and no model counts as simpler.
    effective_counts = table.reindex(columns=["p"])["p"]

    def is_simpler(name: str, other_name: str) -> bool:
        """Test for fewer effective parameters, by a clear gap or with fewer free parameters too."""
        gap = effective_counts[other_name] - effective_counts[name]
        if parameter_counts[name] < parameter_counts[other_name]:
            return bool(gap > 0)
        relative_threshold = _MIN_RELATIVE_EFFECTIVE_GAP * effective_counts[other_name]
        return bool(gap > max(_MIN_EFFECTIVE_GAP, relative_threshold))

    headline = f"{best_name} predicts best."
    reasons = []
    if runner_up_names:
        headline = (
            f"It is a tie: these data cannot tell {best_name} from "
            f"{join_names(runner_up_names, 'or')}."
        )
        max_elpd_difference = -table.loc[runner_up_names, "elpd_diff"].min()
        qualifier = "at most " if len(runner_up_names) > 1 else ""
        reasons.append(
            f"{best_name} scores highest, but its lead of {qualifier}{max_elpd_difference:,.1f} "
            "points is too small or too uncertain to count."
        )

        simplest_names = [
            name
            for name in tied_names
            if not any(is_simpler(other_name, name) for other_name in tied_names)
        ]
        if len(simplest_names) == 1:
            reasons.append(
                f"Prefer {simplest_names[0]}, the simplest of them, with "
                f"{effective_counts[simplest_names[0]]:z,.1f} effective parameters."
            )
        else:
            reasons.append(
                f"Of {join_names(simplest_names)}, none is clearly simpler, so choose by which "
                "assumptions you believe."
            )

    if worse_names:
        row = table.loc[worse_names[0]]
        verb = "predict" if len(worse_names) > 1 else "predicts"
        reasons.append(
            f"{join_names(worse_names)} {verb} worse. {best_name} leads {worse_names[0]} by "
            f"{-row['elpd_diff']:,.1f} points, with a standard error of {row['dse']:,.1f}."
        )

    more_complex_names = [name for name in worse_names if is_simpler(best_name, name)]
    if more_complex_names:
        reasons.append(
            f"A simpler model wins: {best_name} has {effective_counts[best_name]:z,.1f} effective "
            f"parameters, and the additional ones in {join_names(more_complex_names)} do not "
            "improve the predictions."
        )
    return headline, reasons
