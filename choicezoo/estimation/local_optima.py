"""Deduplicate the local optima of a multi-start search, and select those to start chains in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.typing import FloatArray

MAX_LOG_MASS_GAP = 7.0  # an optimum further below the best has negligible posterior mass
SIMILAR_LOG_MASS_GAP = 4.0
_MAX_UNSAMPLED_MASS = 0.1
_TOO_MANY_MODES = Diagnostic.from_failure(
    "starts",
    "The likelihood has {} optima of similar height, and the chains start in only {}.",
    "Fit fewer segments or tastes.",
)


class LocalOptimum(NamedTuple):
    """Summary of a local optimum that does not depend on the labels of the segments or tastes."""

    objective: float  # penalized log-likelihood
    person_loglik: FloatArray  # (person,)


def has_repeated_optimum(objectives: Sequence[float], max_gap: float) -> bool:
    """Return whether two of the descending `objectives` differ by at most `max_gap`.

    A single run cannot be compared, and counts as repeated. To test only the best optimum, pass the
    two highest objectives.
    """
    return len(objectives) < 2 or not (-np.diff(objectives) > max_gap).all()


def select_distinct_optima(optima: Sequence[LocalOptimum], min_distance: float) -> list[int]:
    """Return the indices of the optima that duplicate no better one, with the best first.

    By the information identity, the Euclidean distance between two vectors of persons'
    log-likelihoods is about the distance between the parameters in standard errors.
    """
    distinct_indices: list[int] = []
    for index in sorted(range(len(optima)), key=lambda index: -optima[index].objective):
        loglik = optima[index].person_loglik
        if all(
            np.linalg.norm(loglik - optima[better_index].person_loglik) > min_distance
            for better_index in distinct_indices
        ):
            distinct_indices.append(index)
    return distinct_indices


def compute_smallest_gap(best: LocalOptimum, candidate: LocalOptimum) -> float:
    """Return how far `candidate` is below `best` without the person who most favors `best`.

    If it is small, that person's leave-one-out prediction depends on `candidate`.
    """
    max_person_gap = (best.person_loglik - candidate.person_loglik).max(initial=0)
    return float(best.objective - candidate.objective - max_person_gap)


def select_modes(
    optima: Sequence[LocalOptimum], min_distance: float, max_count: int, *, for_loo: bool = True
) -> tuple[list[int], Diagnostics]:
    """Return the indices of up to `max_count` optima to sample, best first, and any diagnostic.

    There is a diagnostic if the optima beyond `max_count` have substantial posterior mass.
    `for_loo` adds the optima that matter only once a person is left out.
    """
    indices = select_distinct_optima(optima, min_distance)
    best = optima[indices[0]]
    gaps = np.array([best.objective - optima[index].objective for index in indices])
    smallest_gaps = (
        [compute_smallest_gap(best, optima[index]) for index in indices] if for_loo else gaps
    )
    selected_indices = [
        index for index, gap in zip(indices, smallest_gaps, strict=True) if gap < MAX_LOG_MASS_GAP
    ]

    relative_mass = np.exp(-gaps)
    diagnostics: Diagnostics = ()
    if relative_mass[max_count:].sum() > _MAX_UNSAMPLED_MASS * relative_mass.sum():
        mode_count = np.count_nonzero(gaps < MAX_LOG_MASS_GAP)
        diagnostics = (_TOO_MANY_MODES.format_finding(mode_count, max_count),)
    return selected_indices[:max_count], diagnostics
