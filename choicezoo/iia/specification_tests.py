"""Specification tests that an MNL's coefficients do not change when alternatives are dropped."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.linalg import eigh
from scipy.special import chdtrc

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.identification import ColumnBasis
from choicezoo.estimation.fixed_coefficients import estimate_mnl
from choicezoo.iia.preprocessing import prepare_first_choices
from choicezoo.iia.results import IIATests
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.models.options import CoefficientOptions
from choicezoo.utils.labels import format_values, get_label_indices, make_unknown_name_error
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.threads import limit_blas_threads
from choicezoo.utils.typing import BoolArray, FloatArray, RandomSeed
from choicezoo.utils.validation import validate_probability

type RestrictionTest = Callable[[_Restriction], dict[str, Any]]  # returns one row of the result

MAX_DROPPED_ALTERNATIVES = 50  # when each is dropped in turn

_MIN_RELATIVE_VARIANCE = 1e-6  # as a fraction of the restricted estimate's variance
_REMEDY = (
    "Next, find nests with cz.iia.learn_tree(data, utility) and fit NestedLogit. Heterogeneous "
    "preferences also violate IIA in the aggregate, so compare it with MixedLogit or LatentClass."
)
_MISSPECIFICATION_NOTE = (
    "An omitted term in the utility also makes this test reject, and so can choice sets or "
    "attributes that were not assigned at random."
)
_RANDOM_SPLIT_NOTE = (
    "Small-Hsiao depends on a random split, so another random_seed can reverse it, and it has "
    "little power. Prefer hausman_mcfadden."
)


class _UntestableError(ValueError):
    """Dropping these alternatives gives no test. The message is the reason."""


def hausman_mcfadden(
    data: ChoiceData,
    utility: str,
    *,
    drop: Any = None,
    alpha: float = 0.05,
    one_per_person: bool = False,
    random_seed: RandomSeed = 0,
) -> IIATests:
    """Test IIA by comparing an MNL's estimates with those on a restricted choice set.

    The restricted estimate uses the tasks and alternatives that remain after ``drop``. Under IIA,
    both estimates are consistent. A term that is missing from ``utility`` can also cause a
    rejection.

    Parameters
    ----------
    data : ChoiceData
        Choices among three or more alternatives. Only first choices are used, and any weights must
        be integer frequencies.
    utility : str
        The utility formula of the MNL.
    drop : label or list of labels, default None
        An alternative to drop, or several to drop together. By default, each is dropped in turn.
    alpha : float, default 0.05
        The significance level.
    one_per_person : bool, default False
        Whether to use one randomly drawn choice per person, so that the choices are independent.
    random_seed : int or numpy.random.Generator, default 0
        The seed for ``one_per_person``.

    Returns
    -------
    IIATests
        A DataFrame with one row per test, and the columns ``dropped``, ``statistic``,
        ``corrected``, ``df``, ``p_value``, ``p_adjusted`` and ``reject``. ``statistic`` is the
        conventional one, which can be negative and rejects too often in small samples.
        ``corrected`` uses the covariance that is expected under IIA, and ``p_value`` is computed
        from it.

    Raises
    ------
    ValueError
        If the MNL has no finite estimate, or if no restriction can be tested.

    References
    ----------
    Hausman, J. and McFadden, D. (1984). Specification tests for the multinomial logit model.
    Econometrica, 52(5), 1219-1240.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> result = cz.iia.hausman_mcfadden(data, "alt + time + cost")
    >>> result["dropped"].tolist()
    ['bus', 'car', 'rail']
    """
    rng = np.random.default_rng(random_seed)
    design, notes = _prepare_design(data, utility, one_per_person, rng)
    coef = _require_estimate(design, "The MNL has no finite estimate")
    covariance = np.linalg.inv(_compute_information(design, coef))
    row_probability = _predict_probabilities(design, coef)

    def run_test(restriction: _Restriction) -> dict[str, Any]:
        restricted_coef = restriction.estimate_coef(design.weight)
        projected_coef = restriction.projection @ coef
        projected_covariance = restriction.projection @ covariance @ restriction.projection.T
        difference = restricted_coef - projected_coef

        # The expected information weights each task by the probability that its choice is retained.
        retention_probability = np.add.reduceat(
            row_probability * restriction.row_mask, design.task_offsets[:-1]
        )[restriction.task_mask]
        expected_design = replace(
            restriction.design, weight=design.weight[restriction.task_mask] * retention_probability
        )
        eigenvalues, directions = _decompose_covariance_difference(
            _compute_information(expected_design, projected_coef), projected_covariance
        )
        df = int((eigenvalues > _MIN_RELATIVE_VARIANCE).sum())
        if not df:
            raise _UntestableError("the two estimates must agree, as no attribute separates them")
        corrected = (difference @ directions[:, -df:]) ** 2 @ (1 / eigenvalues[-df:])

        observed_design = restriction.reweight_design(design.weight)
        observed_eigenvalues, observed_directions = _decompose_covariance_difference(
            _compute_information(observed_design, restricted_coef), projected_covariance
        )
        statistic = np.nan
        if df == len(restricted_coef):
            statistic = float((difference @ observed_directions) ** 2 @ (1 / observed_eigenvalues))
        return {
            "statistic": statistic,
            "corrected": corrected,
            "df": df,
            "p_value": chdtrc(df, corrected),
        }

    return _run_tests(design, drop, run_test, alpha, notes)


def small_hsiao(
    data: ChoiceData,
    utility: str,
    *,
    drop: Any = None,
    alpha: float = 0.05,
    one_per_person: bool = False,
    random_seed: RandomSeed = 0,
) -> IIATests:
    """Test IIA by a likelihood-ratio test on a restricted choice set and half of the choices.

    The choices are split at random into two halves, and the MNL is estimated on each. A weighted
    average of the two estimates is then tested on the second half, with the alternatives in
    ``drop`` removed. The result depends on the split, and has less power than ``hausman_mcfadden``.

    Parameters
    ----------
    data : ChoiceData
        Choices among three or more alternatives. Only first choices are used, and any weights must
        be integer frequencies.
    utility : str
        The utility formula of the MNL.
    drop : label or list of labels, default None
        An alternative to drop, or several to drop together. By default, each is dropped in turn.
    alpha : float, default 0.05
        The significance level.
    one_per_person : bool, default False
        Whether to use one randomly drawn choice per person, so that the choices are independent.
    random_seed : int or numpy.random.Generator, default 0
        The seed for the split, and for ``one_per_person``.

    Returns
    -------
    IIATests
        A DataFrame with one row per test, and the columns ``dropped``, ``statistic``, ``df``,
        ``p_value``, ``p_adjusted`` and ``reject``.

    Raises
    ------
    ValueError
        If the MNL has no finite estimate on either half, or if no restriction can be tested.

    References
    ----------
    Small, K. A. and Hsiao, C. (1985). Multinomial logit specification tests. International Economic
    Review, 26(3), 619-627.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> cz.iia.small_hsiao(data, "alt + time + cost", drop="car")["df"].tolist()
    [3]
    """
    rng = np.random.default_rng(random_seed)
    design, notes = _prepare_design(data, utility, one_per_person, rng)
    second_weight = rng.binomial(design.weight.astype(np.int64), 0.5).astype(float)
    first_coef, second_coef = (
        _require_estimate(
            design.with_weights(weight), "The MNL has no finite estimate on half of the choices"
        )
        for weight in (design.weight - second_weight, second_weight)
    )
    averaged_coef = second_coef + (first_coef - second_coef) / np.sqrt(2)

    def run_test(restriction: _Restriction) -> dict[str, Any]:
        restricted_coef = restriction.estimate_coef(second_weight)
        likelihood = Likelihood.from_design(
            restriction.reweight_design(second_weight), is_panel=False
        )
        max_loglik = likelihood.compute_group_loglik(_to_parameters(restricted_coef)).sum()
        null_loglik = likelihood.compute_group_loglik(
            _to_parameters(restriction.projection @ averaged_coef)
        ).sum()
        statistic = max(2 * (max_loglik - null_loglik), 0)
        df = len(restricted_coef)
        return {"statistic": statistic, "df": df, "p_value": chdtrc(df, statistic)}

    return _run_tests(design, drop, run_test, alpha, [_RANDOM_SPLIT_NOTE, *notes])


@dataclass(frozen=True, eq=False)
class _Restriction:
    """A design with some alternatives dropped.

    Attributes
    ----------
    design
        The tasks with two or more remaining alternatives, and the terms that they identify.
    row_mask
        Shape (row of the full design,): whether the row's alternative remains.
    task_mask
        Shape (task of the full design,): whether the task is in `design`.
    has_choice
        Shape (task of `design`,): whether the chosen alternative remains.
    projection
        Shape (term of `design`, term of the full design): maps the full coefficients to the
        restricted ones. It is valid even if the reference alternative is dropped.
    """

    design: DesignMatrix
    row_mask: BoolArray
    task_mask: BoolArray
    has_choice: BoolArray
    projection: FloatArray

    @classmethod
    def from_design(cls, full_design: DesignMatrix, dropped_alts: list[int]) -> Self:
        """Drop the alternatives with the indices `dropped_alts`, or raise `_UntestableError`."""
        row_mask = ~np.isin(full_design.alt, dropped_alts)
        first_rows = full_design.task_offsets[:-1]
        task_mask = np.add.reduceat(row_mask, first_rows, dtype=np.int64) > 1
        chosen_rows = first_rows + full_design.responses[:, 0]
        has_choice = row_mask[chosen_rows]
        if row_mask.all() or not full_design.weight[task_mask & has_choice].any():
            raise _UntestableError("it is never offered, or no choice between others is left")

        task_indices = np.flatnonzero(task_mask)
        subset = full_design.select_tasks(
            task_indices, np.arange(len(task_indices)), full_design.weight[task_indices]
        )
        subset = subset.select_rows(
            row_mask[task_mask[offsets_to_group_indices(full_design.task_offsets)]]
        )

        basis = ColumnBasis(subset.matrix, subset.gram)
        term_indices = [term for term in range(len(subset.terms)) if basis.try_add_column(term)]
        if not term_indices:
            raise _UntestableError("no term varies among the other alternatives")

        # A task whose choice was dropped gets the placeholder 0, and later the weight 0.
        rows_before = np.cumsum(row_mask) - row_mask
        chosen = np.where(has_choice, rows_before[chosen_rows] - rows_before[first_rows], 0)
        design = replace(
            subset,
            terms=tuple(subset.terms[term] for term in term_indices),
            matrix=subset.matrix[:, term_indices],
            chosen=chosen[task_indices],
            has_outside_option=subset.has_outside_option and 0 not in dropped_alts,
        )

        # Regress all the terms on the identified ones.
        gram = (subset.gram / subset.term_scale[:, None])[term_indices]
        projection = np.linalg.solve(gram[:, term_indices], gram)
        return cls(design, row_mask, task_mask, has_choice[task_indices], projection)

    def reweight_design(self, weight: FloatArray) -> DesignMatrix:
        """Apply `weight`, by task of the full design, with 0 where the choice was dropped."""
        return self.design.with_weights(weight[self.task_mask] * self.has_choice)

    def estimate_coef(self, weight: FloatArray) -> FloatArray:
        """Estimate the restricted MNL under `weight`, or raise `_UntestableError`."""
        coef = _estimate_coef(self.reweight_design(weight))
        if coef is None:
            raise _UntestableError("the MNL on the remaining alternatives has no finite estimate")
        return coef


def _prepare_design(
    data: ChoiceData, utility: str, one_per_person: bool, rng: np.random.Generator
) -> tuple[DesignMatrix, list[str]]:
    """Return the design matrix of the first choices, and the notes for the result."""
    data, notes = prepare_first_choices(data, one_per_person, rng)
    return FormulaEncoder.fit_transform(utility, data, None)[1], [_MISSPECIFICATION_NOTE, *notes]


def _to_parameters(coef: FloatArray) -> LikelihoodParameters:
    return LikelihoodParameters(coef[None, None])


def _estimate_coef(design: DesignMatrix) -> FloatArray | None:
    """Return the MNL's maximum likelihood coefficients, or None if the estimation fails."""
    if not design.weight.any():
        return None
    estimate = estimate_mnl(
        Likelihood.from_design(design, is_panel=False),
        CoefficientOptions().resolve_terms(design).transform,
    )
    return None if estimate.diagnostics else estimate.params["coef"]


def _require_estimate(design: DesignMatrix, failure_message: str) -> FloatArray:
    """Return the MNL's coefficients, or raise a `ValueError` starting with `failure_message`."""
    coef = _estimate_coef(design)
    if coef is None:
        raise ValueError(
            f"{failure_message}. An alternative may never be chosen, or a term may predict "
            "perfectly: cz.MNL(utility).check(data) says which. Simplify the utility."
        )
    return coef


def _predict_probabilities(design: DesignMatrix, coef: FloatArray) -> FloatArray:
    return Likelihood.from_design(design, is_panel=False).predict_probabilities(
        [_to_parameters(coef)]
    )[0]


def _compute_information(design: DesignMatrix, coef: FloatArray) -> FloatArray:
    return np.asarray(
        Likelihood.from_design(design, is_panel=False).compute_information(_to_parameters(coef))[
            0, 0
        ]
    )


def _decompose_covariance_difference(
    information: FloatArray, covariance: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Diagonalize D = inverse(information) - covariance, relative to inverse(information).

    Return ascending eigenvalues and directions W, with W' D W = diag(eigenvalues). Each eigenvalue
    is D's fraction of the variance inverse(information) in that direction.
    """
    eigenvalues, eigenvectors = eigh(
        information - information @ covariance @ information, information
    )
    return eigenvalues, information @ eigenvectors


def _parse_drop(design: DesignMatrix, drop: Any) -> list[list[int]]:
    """Return the indices of the alternatives to drop, as one list for each test."""
    if drop is None:
        if len(design.alts) > MAX_DROPPED_ALTERNATIVES:
            raise ValueError(
                f"Dropping each of {len(design.alts):,} alternatives in turn is over the limit of "
                f"{MAX_DROPPED_ALTERNATIVES}. Name those that may be close substitutes, as "
                "drop=[...]."
            )
        return [[alt] for alt in range(len(design.alts))]

    labels = list(drop) if isinstance(drop, Iterable) and not isinstance(drop, str) else [drop]
    if not labels:
        raise ValueError("drop= is empty. Name an alternative, or omit it to drop each in turn.")
    alt_indices = get_label_indices(labels, design.alts)
    if alt_indices.min() < 0:
        raise make_unknown_name_error(
            "alternative", labels[alt_indices.argmin()], design.alts, "drop="
        )
    return [np.unique(alt_indices).tolist()]


def _run_tests(
    design: DesignMatrix, drop: Any, run_test: RestrictionTest, alpha: float, notes: list[str]
) -> IIATests:
    """Call `run_test` on each restriction that `drop` specifies, and tabulate the results."""
    alpha = validate_probability("alpha", alpha)
    rows = []
    failure_notes = []
    with limit_blas_threads():
        for dropped_alts in _parse_drop(design, drop):
            labels = design.alts[dropped_alts].tolist()
            try:
                row = run_test(_Restriction.from_design(design, dropped_alts))
            except _UntestableError as error:
                failure_notes.append(f"Dropping {format_values(labels)} gives no test: {error}.")
                continue
            dropped_label = labels[0] if len(labels) == 1 else tuple(labels)
            rows.append({"dropped": dropped_label, **row})

    if not rows:
        raise ValueError(
            f"{' '.join(failure_notes[:3])} Drop other alternatives, or change the utility."
        )
    exclusions = {"drops with no test": len(failure_notes)}
    return IIATests.from_tests(rows, alpha, _REMEDY, notes + failure_notes, exclusions)
