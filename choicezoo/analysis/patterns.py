"""Tabulate the attribute effects, prevalence and co-occurrence of tastes or segments."""

import warnings
from collections.abc import Hashable
from functools import cached_property
from itertools import combinations
from numbers import Real

import numpy as np
import pandas as pd

from choicezoo.analysis.contrasts import (
    CoefficientDraws,
    compute_item_attributes,
    select_supported_rows,
)
from choicezoo.analysis.item_titles import look_up_titles
from choicezoo.analysis.validation import validate_result
from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.design.matrix_operations import compute_column_extrema, has_two_values
from choicezoo.estimation.multi_taste.subset_em import (
    compute_subset_weights,
    convert_share_to_membership,
)
from choicezoo.parameters.population import MixingDistribution
from choicezoo.results.estimate import Estimate
from choicezoo.results.fit import Fit
from choicezoo.results.reliability import assess_reliability
from choicezoo.results.result import Result
from choicezoo.utils.labels import normalize_label
from choicezoo.utils.typing import BoolArray, FloatArray, RandomSeed
from choicezoo.utils.validation import validate_integer, validate_probability
from choicezoo.utils.warnings import ConvergenceWarning

# (class, row): nonzero where a latent class counts toward a row of a table.
type _ClassMask = BoolArray | FloatArray

UNTESTED_CAVEAT = "These are the largest estimates. Without standard errors, none is tested."

_CLASS_SAMPLES_PER_DRAW = 4  # for each person, since a large fit stores few draws
_ESTIMATE_DRAW_COUNT = 1000  # from an estimate's covariance, to test the effects' signs
# A fraction of the person count. Smaller differences arise because `convert_share_to_membership`
# clips shares away from 0 and 1.
_DIFFERENCE_TOLERANCE = 1e-5
_MAX_REPR_TERMS_PER_SIDE = 3
_MAX_REPR_ITEMS = 3
_MIN_REPR_RELATIVE_EFFECT = 0.25  # a fraction of the component's largest absolute effect


def taste_patterns(
    result: Result, *, titles: str | None = None, ci_prob: float = 0.89, random_seed: RandomSeed = 0
) -> TastePatterns:
    """Describe the tastes or segments of a fit or an estimate.

    Parameters
    ----------
    result : Fit or Estimate
        Result of a model with tastes or segments, such as ``MultiTaste`` or ``LatentClass``.
    titles : str, optional
        Column of the catalog or the table that has each item's title. The printed summary then
        lists characteristic items, and ``items`` and its figure show the titles.
    ci_prob : float, default 0.89
        Probability of the equal-tailed credible intervals. The tables of an estimate have no
        intervals, and use it only to test the signs of the effects.
    random_seed : int or numpy.random.Generator, default 0
        Seed for sampling each person's tastes or segment in a fit's tables of person counts.

    Returns
    -------
    TastePatterns
        Tables of the attribute effects, prevalence and co-occurrence of the tastes or segments.

    Raises
    ------
    ValueError
        If the model has no tastes or segments, or ``titles`` is not a column with one value for
        each item.

    Warns
    -----
    ConvergenceWarning
        If ``result`` is a fit that did not converge.

    Examples
    --------
    >>> import choicezoo as cz
    >>> study = cz.datasets.multi_taste_study(persons=20, attributes=6, random_seed=0)
    >>> model = cz.MultiTaste(study.utility, tastes=3)
    >>> patterns = cz.taste_patterns(model.estimate(study.data, starts=2, random_seed=0))
    >>> list(patterns.pairs().columns)
    ['persons', 'independent', 'difference', 'chance']
    """
    validate_result(result, "taste_patterns")
    ci_prob = validate_probability("ci_prob", ci_prob)
    if result._problem.component_dim is None:
        raise ValueError(
            f"{type(result.model).__name__} has no tastes or segments to compare. Read its "
            "summary(), or fit MultiTaste or LatentClass."
        )

    if isinstance(result, Fit):
        reliability = assess_reliability(result)
        if not reliability.is_usable:
            warnings.warn(
                f"The fit did not converge ({reliability.details}), so its patterns may be wrong. "
                "Its diagnose() lists the remedies.",
                ConvergenceWarning,
                stacklevel=2,
            )
    return TastePatterns(result, ci_prob, np.random.default_rng(random_seed), titles)


def to_taste_patterns(source: TastePatterns | Result) -> TastePatterns:
    """Convert a result to patterns with the default options, and return patterns unchanged."""
    return source if isinstance(source, TastePatterns) else taste_patterns(source)


class TastePatterns:
    """Tables that describe tastes or segments, as returned by ``taste_patterns``.

    Each method returns a table, and the function of the same name in ``cz.plot`` draws it. A
    component is a taste or a segment.

    Attributes
    ----------
    label : {"taste", "segment"}
        The kind of component, which is also the name of its index level in the tables.
    ci_prob : float or None
        Probability of the credible intervals. None for an estimate, which has no intervals.
    uses_contrasts : bool
        Whether ``attributes`` and the printed summary describe a component by its contrast with
        the mean over components. They do if there are several, and the utility has a part that
        they share: group effects, or shared deviations.
    is_tested : bool
        Whether the listed attributes and items have intervals that exclude 0. It is false for an
        estimate without standard errors.
    caveats : list of str
        Convergence problems, estimation notes and redundant components. The printed summary and
        every figure show them.
    """

    def __init__(
        self, result: Result, ci_prob: float, rng: np.random.Generator, titles: str | None = None
    ) -> None:
        problem = result._problem
        design = problem.design
        populations = result._get_populations()

        self.label = str(problem.component_dim)
        self.ci_prob = ci_prob if len(populations) > 1 else None
        has_shared_part = (
            design.group_effects is not None or populations[0].component_correlation is not None
        )
        self.uses_contrasts = has_shared_part and len(problem.component_labels) > 1
        self.caveats = _list_caveats(result)
        self._titles = (
            None if titles is None else look_up_titles(titles, design.alts, [result.data])
        )

        self._result = result
        self._rng = rng
        self._sign_test_ci_prob = ci_prob
        self._person_count = len(design.persons)
        self._component_labels = pd.Index(problem.coords[self.label], name=self.label)
        self._is_heterogeneous = problem.likelihood.is_panel
        self._has_subsets = problem.has_component_subsets
        # (class, component). Each person is in one latent class: a segment or a subset of tastes.
        self._class_incidence = problem.class_incidence

        self._term_indices = [index for index, term in enumerate(design.terms) if term != INTERCEPT]
        self._terms = pd.Index([design.terms[index] for index in self._term_indices], name="term")
        self._all_coef_draws = _compute_mean_coef(populations)
        self._coef_draws = self._all_coef_draws[..., self._term_indices]
        self._effect_scales = _compute_effect_scales(design)

    @property
    def is_tested(self) -> bool:
        """Whether the listed attributes and items have intervals that exclude 0."""
        return self._coefficient_draws.draws is not None

    def effects(self) -> pd.DataFrame:
        """Tabulate the coefficient and the standardized effect of every attribute.

        The effect is the change in utility from a binary attribute's lower value to its higher
        one, or over two standard deviations of any other attribute, so it is comparable across
        units. For a 0/1 attribute it equals the coefficient.

        Returns
        -------
        pandas.DataFrame
            One row per component and term, excluding the intercept, with ``coef`` in the original
            units and ``effect``. A fit adds the interval of the effect, ``lower`` and ``upper``.
        """
        return self._drop_estimate_intervals(self._tabulate_effects(is_contrast=False))

    def contrasts(self) -> pd.DataFrame:
        """Tabulate how each component's effects differ from their mean over the components.

        Returns
        -------
        pandas.DataFrame
            The rows of ``effects``, with the component's ``coef`` and the ``contrast``: its effect
            minus the mean effect. A fit adds the interval of the contrast, ``lower`` and ``upper``.

        Raises
        ------
        ValueError
            If the model has only one component.
        """
        return self._drop_estimate_intervals(self._tabulate_effects(is_contrast=True))

    def attributes(self, top: int = 10, *, contrast: bool | None = None) -> pd.DataFrame:
        """Rank each component's attributes by their most positive and most negative effects.

        A value whose interval includes 0 is omitted, and appears only in ``effects`` or
        ``contrasts``.

        Parameters
        ----------
        top : int, default 10
            Maximum number of attributes of each sign, per component.
        contrast : bool, optional
            Whether to rank the contrasts instead of the effects. The default is ``uses_contrasts``.

        Returns
        -------
        pandas.DataFrame
            The ``term`` and the columns of ``effects`` or ``contrasts``, indexed by component,
            ``side`` and ``rank``. The side is ``"top"`` for positive values and ``"bottom"`` for
            negative ones.
        """
        validate_integer("top", top, 1)
        is_contrast = self.uses_contrasts if contrast is None else contrast
        column = "contrast" if is_contrast else "effect"
        table = select_supported_rows(self._tabulate_effects(is_contrast)).reset_index()

        table = table[table[column] != 0].sort_values(column, key=abs, ascending=False)
        table["side"] = np.where(table[column] > 0, "top", "bottom")
        table["rank"] = table.groupby([self.label, "side"]).cumcount() + 1

        index_columns = [self.label, "side", "rank"]
        table = table[table["rank"] <= top]
        table = table.sort_values(index_columns, ascending=[True, False, True])
        return self._drop_estimate_intervals(table.set_index(index_columns))

    def items(self, top: int = 10) -> pd.DataFrame:
        """Rank the items that are most characteristic of each component.

        An item's contrast is its utility under the component, minus the mean over the components.
        Item effects cancel from it, so it does not measure popularity. An item is listed only under
        the component with its highest utility, and only if the interval of its contrast is above 0.

        Parameters
        ----------
        top : int, default 10
            Maximum number of items per component.

        Returns
        -------
        pandas.DataFrame
            The ``item``, its ``title`` if ``titles`` was given, and its ``contrast``, indexed by
            component and ``rank``. A fit adds the interval, ``lower`` and ``upper``.

        Raises
        ------
        ValueError
            If the model has only one component.
        """
        validate_integer("top", top, 1)
        self._validate_component_count(2, "Contrasts")
        item_labels, attributes = compute_item_attributes(self._result._problem.design)
        table = self._coefficient_draws.to_contrasts().tabulate_utilities(attributes, "contrast")
        table.index = pd.MultiIndex.from_product(
            [self._component_labels, item_labels.rename("item")]
        )
        # One component far below the others gives all of those a high contrast.
        is_highest = table["contrast"] == table["contrast"].groupby("item").transform("max")
        table = select_supported_rows(table[is_highest & (table["contrast"] > 0)]).reset_index()

        table = table.sort_values([self.label, "contrast"], ascending=[True, False], kind="stable")
        table["rank"] = table.groupby(self.label).cumcount() + 1
        table = table[table["rank"] <= top].set_index([self.label, "rank"])
        if self._titles is not None:
            table.insert(1, "title", self._titles.reindex(table["item"]).array)
        return self._drop_estimate_intervals(table)

    def signs(self, least: float = 0.25) -> pd.DataFrame:
        """List the attributes whose effects have opposite signs in two components.

        Parameters
        ----------
        least : float, default 0.25
            Threshold that ``strength`` must exceed, in utility units, since the estimates of a
            zero effect take both signs by chance. For a fit, ``lower`` must also be positive
            unless ``least=0``.

        Returns
        -------
        pandas.DataFrame
            One row per term, with each component's coefficient, sorted by decreasing
            ``strength``: the smaller absolute value of the most positive and the most negative
            effect. A fit adds its interval, ``lower`` and ``upper``, and the posterior
            ``probability`` that the signs differ.

        Raises
        ------
        ValueError
            If the model has only one component, or ``least`` is negative or not finite.
        """
        self._validate_component_count(2, "Signs that differ")
        if not isinstance(least, Real) or not 0 <= least < np.inf:
            raise ValueError(f"least= is a change in utility of 0 or more, not {least!r}.")

        effect_draws = self._coef_draws * self._effect_scales[self._term_indices]
        mean_effect = effect_draws.mean(axis=0)
        term_indices = np.arange(len(self._terms))
        # Every draw compares the same two components: those with the extreme mean effects.
        strength_draws = np.minimum(
            effect_draws[:, mean_effect.argmax(axis=0), term_indices],
            -effect_draws[:, mean_effect.argmin(axis=0), term_indices],
        )
        strength = np.minimum(mean_effect.max(axis=0), -mean_effect.min(axis=0))

        coef_columns = [f"{self.label}[{component}]" for component in self._component_labels]
        table = pd.DataFrame(self._coef_draws.mean(axis=0).T, self._terms, coef_columns)
        table = table.assign(strength=strength, **self._compute_interval_columns(strength_draws))
        if self.ci_prob:
            has_both_signs = (effect_draws.max(axis=1) > 0) & (effect_draws.min(axis=1) < 0)
            table["probability"] = has_both_signs.mean(axis=0)
            if least > 0:
                table = table[table["lower"] > 0]
        return table[table["strength"] > least].sort_values("strength", ascending=False)

    def holders(self) -> pd.DataFrame:
        """Count the persons in the training data who hold each taste or are in each segment.

        Returns
        -------
        pandas.DataFrame
            One row per component, with the number of ``persons`` and their ``share``. A fit adds
            the interval of the number, ``lower`` and ``upper``.

        Raises
        ------
        ValueError
            If the model has ``heterogeneous=False``.
        """
        self._validate_heterogeneous()
        table = self._build_count_table(self._class_incidence, self._component_labels)
        return table.assign(share=table["persons"] / self._person_count)

    def per_person(self) -> pd.DataFrame:
        """Count the persons by the number of tastes that they hold.

        Returns
        -------
        pandas.DataFrame
            One row per number of tastes, from 1, with the same columns as ``pairs``.

        Raises
        ------
        ValueError
            If the model has segments, or ``heterogeneous=False``.
        """
        self._validate_has_subsets()
        subset_sizes = pd.RangeIndex(1, len(self._component_labels) + 1, name="tastes")
        class_mask = self._class_incidence.sum(axis=1)[:, None] == subset_sizes.to_numpy()
        return self._build_independence_table(class_mask, subset_sizes)

    def pairs(self) -> pd.DataFrame:
        """Count the persons who hold each pair of tastes, with or without other tastes.

        Returns
        -------
        pandas.DataFrame
            One row per pair. ``persons`` is the count, and ``independent`` is its expectation
            under independent memberships, given the number of persons with each taste and that
            every person holds at least one. ``difference`` is ``persons`` minus ``independent``,
            and ``chance`` is its sampling standard deviation under independence, for this number
            of persons. A fit adds the intervals ``lower`` and ``upper`` of the count, and
            ``difference_lower`` and ``difference_upper``.

        Raises
        ------
        ValueError
            If the model has segments, ``heterogeneous=False``, or only one taste.
        """
        return self._build_cooccurrence_table(2, "Pairs")

    def triples(self) -> pd.DataFrame:
        """Count the persons who hold each triple of tastes, with or without other tastes.

        Returns
        -------
        pandas.DataFrame
            One row per triple, with the same columns as ``pairs``.

        Raises
        ------
        ValueError
            If the model has segments, ``heterogeneous=False``, or fewer than three tastes.
        """
        return self._build_cooccurrence_table(3, "Triples")

    @cached_property
    def _coefficient_draws(self) -> CoefficientDraws:
        """The mean coefficients of all terms. An estimate's draws come from its covariance."""
        draws: FloatArray | None = self._all_coef_draws
        if self.ci_prob is None:
            _, *populations = self._result._draw_parameters(_ESTIMATE_DRAW_COUNT).populations
            draws = _compute_mean_coef(populations) if populations else None
        return CoefficientDraws(self._all_coef_draws.mean(axis=0), draws, self._sign_test_ci_prob)

    def _tabulate_effects(self, is_contrast: bool) -> pd.DataFrame:
        """Tabulate the effects or their contrasts, with intervals wherever there are draws."""
        coefficients = self._coefficient_draws
        if is_contrast:
            self._validate_component_count(2, "Contrasts")
            coefficients = coefficients.to_contrasts()
        rows = np.diag(self._effect_scales)[self._term_indices]
        table = coefficients.tabulate_utilities(rows, "contrast" if is_contrast else "effect")
        table.insert(0, "coef", self._coef_draws.mean(axis=0).ravel())
        return table.set_axis(pd.MultiIndex.from_product([self._component_labels, self._terms]))

    def _drop_estimate_intervals(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` without its intervals, unless they are those of a posterior."""
        return table if self.ci_prob else table.drop(columns=["lower", "upper"], errors="ignore")

    @cached_property
    def _class_counts(self) -> FloatArray:
        """The weighted person counts (sample, class). An estimate has one row, the expectation."""
        problem = self._result._problem
        class_count = len(self._class_incidence)
        person_weight = problem.design.person_weight
        person_weight = person_weight / person_weight.mean()

        sampled_counts = []
        for draw in self._result._iter_conditional_parameters():
            class_probabilities = np.broadcast_to(
                problem.compute_class_weights(draw), (self._person_count, class_count)
            )
            if self.ci_prob is None:
                return np.asarray(person_weight @ class_probabilities)[None]

            # Sample each person's class by inverting its cumulative distribution function.
            cdf = class_probabilities.cumsum(axis=1)[:, :-1]
            for uniform in self._rng.random((_CLASS_SAMPLES_PER_DRAW, self._person_count, 1)):
                class_indices = (uniform >= cdf).sum(axis=1)
                sampled_counts.append(np.bincount(class_indices, person_weight, class_count))
        return np.array(sampled_counts, float)

    @cached_property
    def _independent_class_counts(self) -> FloatArray:
        """The expected counts (sample, class) under independence, given each sample's marginals."""
        unique_marginals, unique_indices = np.unique(
            self._class_counts @ self._class_incidence, axis=0, return_inverse=True
        )
        log_probabilities = [
            compute_subset_weights(convert_share_to_membership(marginals / self._person_count))[0]
            for marginals in unique_marginals
        ]
        return np.asarray(self._person_count * np.exp(log_probabilities)[unique_indices])

    def _build_count_table(self, class_mask: _ClassMask, index: pd.Index) -> pd.DataFrame:
        """Tabulate the number of persons in the classes of each row, with its interval."""
        person_counts = self._class_counts @ class_mask
        interval_columns = self._compute_interval_columns(person_counts)
        return pd.DataFrame({"persons": person_counts.mean(axis=0), **interval_columns}, index)

    def _build_independence_table(self, class_mask: _ClassMask, index: pd.Index) -> pd.DataFrame:
        """Tabulate each row's person count against its expectation under independence."""
        person_counts = self._class_counts @ class_mask
        difference = person_counts - self._independent_class_counts @ class_mask
        difference[abs(difference) < _DIFFERENCE_TOLERANCE * self._person_count] = 0
        null_sd = _compute_null_sd(
            self._independent_class_counts.mean(axis=0), self._class_incidence, class_mask
        )
        return self._build_count_table(class_mask, index).assign(
            independent=(person_counts - difference).mean(axis=0),
            difference=difference.mean(axis=0),
            **self._compute_interval_columns(difference, "difference_"),
            chance=null_sd,
        )

    def _build_cooccurrence_table(self, subset_size: int, table_name: str) -> pd.DataFrame:
        """Tabulate the persons who hold each combination of `subset_size` tastes."""
        self._validate_has_subsets()
        self._validate_component_count(subset_size, table_name)

        subsets = np.array(list(combinations(range(len(self._component_labels)), subset_size)))
        row_labels = [" & ".join(map(str, self._component_labels[subset])) for subset in subsets]
        class_mask = self._class_incidence[:, subsets].all(axis=-1)
        return self._build_independence_table(class_mask, pd.Index(row_labels, name="tastes"))

    def _compute_interval_columns(
        self, draws: FloatArray, prefix: str = ""
    ) -> dict[str, FloatArray]:
        """Return the interval bounds of `draws` (draw, row) by column name, if there are any."""
        if self.ci_prob is None:
            return {}
        lower, upper = np.quantile(draws, [(1 - self.ci_prob) / 2, (1 + self.ci_prob) / 2], axis=0)
        return {f"{prefix}lower": lower, f"{prefix}upper": upper}

    def _validate_component_count(self, min_count: int, table_name: str) -> None:
        component_count = len(self._component_labels)
        if component_count < min_count:
            raise ValueError(
                f"{table_name} need {min_count} {self.label}s, and this model has "
                f"{component_count}. Fit it with {self.label}s={min_count} or more."
            )

    def _validate_heterogeneous(self) -> None:
        if not self._is_heterogeneous:
            raise ValueError(
                "With heterogeneous=False every person holds every taste, so there are no "
                "memberships to count. Fit the model with heterogeneous=True."
            )

    def _validate_has_subsets(self) -> None:
        self._validate_heterogeneous()
        if not self._has_subsets:
            raise ValueError(
                f"Each person belongs to exactly one {self.label}, so {self.label}s never occur "
                "together. Use holders(), or fit MultiTaste."
            )

    def _format_component(self, component: Hashable, ranked_effects: pd.DataFrame) -> str:
        """Describe a component's share and its largest effects or contrasts in one line."""
        rows = ranked_effects[ranked_effects[self.label] == component]
        magnitude = rows["contrast" if self.uses_contrasts else "effect"].abs()
        rows = rows[magnitude >= _MIN_REPR_RELATIVE_EFFECT * magnitude.max()]

        clauses = []
        if self._is_heterogeneous:
            clauses.append(f"{self.holders()['share'][component]:.0%} of persons")
        verbs = ("more", "less") if self.uses_contrasts else ("likes", "dislikes")
        for side, verb in zip(("top", "bottom"), verbs, strict=True):
            if terms := list(rows["term"][rows["side"] == side]):
                clauses.append(f"{verb} {', '.join(terms)}")
        if rows.empty and self.uses_contrasts:
            clauses.append(f"no attribute clearly distinguishes it from the other {self.label}s")
        elif rows.empty:
            clauses.append("no clear effect")
        return f"  {self.label} {component}: {'; '.join(clauses)}"

    def _format_items(self, component: Hashable, ranked_items: pd.DataFrame) -> str:
        """List a component's most characteristic items in one line."""
        rows = ranked_items[ranked_items[self.label] == component]
        if rows.empty:
            return "    no item is clearly characteristic of it"
        return f"    items: {'; '.join(get_item_labels(rows))}"

    def _list_available_tables(self) -> list[str]:
        """Return the names of the table methods that apply to this model."""
        component_count = len(self._component_labels)
        has_subsets = self._is_heterogeneous and self._has_subsets
        availability = {
            "effects": True,
            "contrasts": component_count > 1,
            "attributes": True,
            "items": component_count > 1,
            "signs": component_count > 1,
            "holders": self._is_heterogeneous,
            "per_person": has_subsets,
            "pairs": has_subsets and component_count > 1,
            "triples": has_subsets and component_count > 2,
        }
        return [name for name, is_available in availability.items() if is_available]

    def __repr__(self) -> str:
        component_count = len(self._component_labels)
        noun = f"{self.label}s" if component_count > 1 else self.label
        intervals = f"{self.ci_prob * 100:g}% intervals" if self.ci_prob else "no intervals"
        lines = [f"TastePatterns({component_count} {noun}, {intervals})", *self.caveats]

        ranked_effects = self.attributes(_MAX_REPR_TERMS_PER_SIDE).reset_index()
        shows_items = self._titles is not None and component_count > 1
        ranked_items = self.items(_MAX_REPR_ITEMS).reset_index() if shows_items else None
        for component in self._component_labels:
            lines.append(self._format_component(component, ranked_effects))
            if ranked_items is not None:
                lines.append(self._format_items(component, ranked_items))

        if self.uses_contrasts:
            lines.append(f"Each {self.label} is described by its contrast with the average one.")
        if self.is_tested:
            subject = "Contrasts" if self.uses_contrasts else "Effects"
            lines.append(
                f"{subject} whose {self._sign_test_ci_prob * 100:g}% interval spans 0 are left out."
            )
        else:
            lines.append(UNTESTED_CAVEAT)

        table_calls = ", ".join(f"{name}()" for name in self._list_available_tables())
        return "\n".join([*lines, f"Tables: {table_calls}"])


def get_item_labels(table: pd.DataFrame) -> list[str]:
    """Return the title of each row of `TastePatterns.items`, or its id if it has no title."""
    ids = table["item"].astype(object)
    labels = table["title"].astype(object).fillna(ids) if "title" in table else ids
    return list(map(normalize_label, labels))


def _compute_mean_coef(populations: list[MixingDistribution]) -> FloatArray:
    """Return the mean coefficients (draw, component, term)."""
    return np.array([population.compute_utility_moments()[0] for population in populations])


def _list_caveats(result: Result) -> list[str]:
    """Return the convergence problems, estimation notes and redundant components of `result`."""
    if isinstance(result, Estimate):
        return list(dict.fromkeys([*result.notes, *result.redundant_components]))
    if not isinstance(result, Fit):
        return []

    reliability = assess_reliability(result)
    if reliability.is_trusted:
        return list(result.redundant_components)
    return [
        f"These patterns may be wrong ({reliability}). See diagnose().",
        *result.redundant_components,
    ]


def _compute_effect_scales(design: DesignMatrix) -> FloatArray:
    """Return the range of each binary term, and two standard deviations of any other term.

    The two scales agree for a balanced 0/1 term. For choice sets, the standard deviation is
    within tasks.
    """
    matrix = design.matrix
    if design.has_outside_option:
        matrix = matrix[design.unique_row_index[design.alt > 0]]

    minimum, maximum = compute_column_extrema(matrix)
    is_binary = has_two_values(matrix, np.arange(len(design.terms)))
    return np.where(is_binary, maximum - minimum, 2 * design.attribute_moments[1])


def _compute_null_sd(
    expected_counts: FloatArray, class_incidence: FloatArray, class_mask: _ClassMask
) -> FloatArray:
    """Return the standard deviation of each row's count under independent memberships.

    It is conditional on the total and on each taste's marginal count. In the normal limit, that
    is the residual standard deviation of a regression on those counts. `expected_counts` is
    (class,), and `class_incidence` is (class, taste).
    """
    class_sd = np.sqrt(expected_counts)[:, None]
    regressors = class_sd * np.column_stack([np.ones(len(class_incidence)), class_incidence])
    responses = class_sd * class_mask
    residuals = responses - regressors @ np.linalg.lstsq(regressors, responses)[0]
    return np.asarray(np.linalg.norm(residuals, axis=0).round(6))
