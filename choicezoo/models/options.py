"""Options that several model classes share: how coefficients are parameterized and vary."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal

import numpy as np

from choicezoo.design.design_matrix import INTERCEPT, DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.design.encoders.person_covariates import validate_person_formula
from choicezoo.parameters.coefficient_transform import (
    BOUNDED_FAMILIES,
    MIXING_FAMILIES,
    SKEWED_FAMILIES,
    CoefficientTransform,
)
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.parameters.spec import (
    CORRELATION,
    NONNEGATIVE,
    PROBABILITY,
    REAL,
    ParameterSpec,
    PriorType,
)
from choicezoo.pymc_model.priors import Priors
from choicezoo.sampling.sampler import SamplerConfig
from choicezoo.utils.labels import format_values, make_unknown_name_error

type RandomArgument = bool | Iterable[str] | Mapping[str, str] | None
type CovariatesArgument = str | Mapping[str, str] | None
type RankArgument = int | Literal["full"] | None

FULL_RANK: Final = "full"
# A full matrix of more terms has too many parameters for the sampler's preconditioner.
_MAX_FULL_RANK_TERMS = 40
_DEFAULT_RANK = 5
WILDCARD = "*"  # matches every term that is not named
FIXED_DISTRIBUTION = "fixed"
_DEFAULT_PRICE_DISTRIBUTION = "-lognormal"  # of a random price in willingness-to-pay space

# The variables that several models share. `CoefficientOptions` prepends the component dimension.
_COEF = ParameterSpec(
    "coef",
    ("term",),
    REAL,
    PriorType.BY_LABEL,
    description="The change in an alternative's utility (its appeal) for one more unit of the "
    "term. Above 0, the term makes it more likely to be chosen.",
    is_coefficient=True,
)
_COEF_SD = ParameterSpec(
    "coef_sd",
    ("term",),
    NONNEGATIVE,
    PriorType.BY_LABEL,
    description="How much persons differ in that coefficient, as a standard deviation.",
    has_structural_zeros=True,
    defaults_to_zero=True,
)
_NORMAL_MEAN = ParameterSpec(
    "normal_mean",
    ("skewed_term",),
    REAL,
    PriorType.BY_LABEL,
    description="The mean of the normal distribution that underlies a skewed coefficient.",
    is_coefficient=True,
)
_NORMAL_SD = ParameterSpec(
    "normal_sd",
    ("skewed_term",),
    NONNEGATIVE,
    PriorType.BY_LABEL,
    description="The standard deviation of the normal distribution that underlies a skewed "
    "coefficient.",
)
_COEF_CORR = ParameterSpec(
    "coef_corr",
    ("term", "term_2"),
    CORRELATION,
    PriorType.HYPERPARAMETER,
    description="The correlation of two coefficients across persons, from -1 to 1.",
    hyperparameter_description="LKJ's eta",
    has_structural_zeros=True,
)
_COEF_SHIFT = ParameterSpec(
    "coef_shift",
    ("term", "covariate"),
    REAL,
    PriorType.HYPERPARAMETER,
    description="How a coefficient changes with one more unit of a person's characteristic.",
    hyperparameter_description="the standard deviation of a standardized covariate effect",
    has_structural_zeros=True,
    defaults_to_zero=True,
    is_coefficient=True,
)
_MEMBERSHIP_COEF = ParameterSpec(
    "membership_coef",
    ("membership_term",),
    REAL,
    PriorType.HYPERPARAMETER,
    description="How a person's characteristic changes the log-odds of that segment or taste.",
    hyperparameter_description="the standard deviation of a standardized membership coefficient",
    is_coefficient=True,
)


def make_share_spec(component_dim: str, prior_type: PriorType) -> ParameterSpec:
    """Return the spec of `share`, the fraction of the population in each component."""
    return ParameterSpec(
        "share",
        (component_dim,),
        PROBABILITY,
        prior_type,
        description="The fraction of the population in that segment, or with that taste.",
        is_component_share=True,
    )


def copy_argument(value: Any) -> Any:
    """Copy a mapping or iterable argument, so that the caller cannot mutate it later."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(value)
    return value


@dataclass(frozen=True, eq=False)
class CoefficientOptions:
    """A model's coefficient options, before they are resolved against a design matrix.

    Attributes
    ----------
    component_dims
        Dimensions of `coef` that precede "term": (), ("segment",) or ("taste",).
    wtp_space
        Name of the price term in willingness-to-pay space, or None.
    random
        Names of the random terms, or their mixing distributions by name. True selects every term,
        and None or False selects none.
    correlated
        Whether the random coefficients are correlated.
    covariates
        Formula of the person covariates that shift the means, or such formulas by term name.
    membership
        Formula of the person covariates of segment or taste membership.
    has_component_subsets
        Whether a person holds a subset of the components, and not exactly one of them.
    rank
        The number of factors of a covariance that is diagonal plus low rank, or "full". None
        chooses between them by the number of correlated terms.
    """

    component_dims: tuple[str, ...] = ()
    wtp_space: str | None = None
    random: RandomArgument = None
    correlated: bool = False
    covariates: CovariatesArgument = None
    membership: str | None = None
    has_component_subsets: bool = False
    rank: RankArgument = field(default=FULL_RANK, kw_only=True)

    def validate(self) -> None:
        """Raise for the invalid options that can be detected without data."""
        if self.wtp_space is not None and not isinstance(self.wtp_space, str):
            raise TypeError(
                "wtp_space= must be the name of the price term, such as 'price', not "
                f"{self.wtp_space!r}."
            )
        for term, distribution in self.distributions.items():
            if distribution not in (*MIXING_FAMILIES, FIXED_DISTRIBUTION):
                raise make_unknown_name_error(
                    "family",
                    distribution,
                    (*MIXING_FAMILIES, FIXED_DISTRIBUTION),
                    f"random[{term!r}]",
                )

        for formula in self.covariate_formulas.values():
            validate_person_formula(formula, "covariates")
        if self.membership is not None:
            validate_person_formula(self.membership, "membership")

        if not self.has_random_coefficients and (self.correlated or self.covariate_formulas):
            option = "correlated=True" if self.correlated else "covariates="
            raise ValueError(
                f"{option} needs random coefficients. Pass random=. To shift a fixed coefficient, "
                "add an interaction to the utility, as in 'price:income'."
            )

    @property
    def distributions(self) -> dict[str, str]:
        """Mixing distribution by name in `random`: a term, a factor or the wildcard."""
        random: Any = [WILDCARD] if self.random is True else self.random or ()
        if isinstance(random, str):
            random = [random]
        if isinstance(random, Mapping):
            distributions = dict(random)
        else:
            distributions = dict.fromkeys(random, "normal")

        has_price_distribution = isinstance(random, Mapping) and self.wtp_space in random
        if (
            self.wtp_space is not None
            and not has_price_distribution
            and distributions.get(self.wtp_space, distributions.get(WILDCARD, FIXED_DISTRIBUTION))
            != FIXED_DISTRIBUTION
        ):
            distributions[self.wtp_space] = _DEFAULT_PRICE_DISTRIBUTION
        return distributions

    @property
    def has_random_coefficients(self) -> bool:
        """Whether any coefficient is random."""
        return bool(set(self.distributions.values()) - {FIXED_DISTRIBUTION})

    @property
    def covariate_formulas(self) -> dict[str, str]:
        """Covariate formula by the name of the terms that it shifts."""
        if self.covariates is None or isinstance(self.covariates, Mapping):
            return dict(self.covariates or {})
        return {WILDCARD: self.covariates}

    @property
    def _has_skewed_terms(self) -> bool:
        """Whether `random` names a lognormal or censored distribution."""
        return not set(self.distributions.values()).isdisjoint(SKEWED_FAMILIES)

    def create_parameter_specs(self) -> list[ParameterSpec]:
        """Describe the population-level variables that these options define."""
        specs = [_COEF]
        if self._has_skewed_terms:
            specs = [
                replace(_COEF, derived_from=_NORMAL_MEAN.name),
                replace(_COEF_SD, derived_from=_NORMAL_SD.name),
                _NORMAL_MEAN,
                _NORMAL_SD,
            ]
        elif self.has_random_coefficients:
            specs.append(_COEF_SD)

        if self.correlated:
            specs.append(replace(_COEF_CORR, rank=None if self.rank == FULL_RANK else self.rank))
        elif self.component_dims and self.has_random_coefficients:
            # An estimator may add correlations within each component.
            specs.append(
                replace(_COEF_CORR, prior_type=PriorType.NONE, is_absent_from_posterior=True)
            )
        if self.covariate_formulas:
            specs.append(_COEF_SHIFT)
        if self.membership is not None:
            specs.append(_MEMBERSHIP_COEF)
        return [replace(spec, dims=(*self.component_dims, *spec.dims)) for spec in specs]

    def get_coords(self, design: DesignMatrix, priors: Priors) -> dict[str, list[Any]]:
        """Return the labels of the dimensions that these options add.

        Raise if `priors` sets `coef` or `coef_sd` of a lognormal or censored term.
        """
        skewed_terms = [
            design.terms[index] for index in self.resolve_terms(design).transform.skewed_indices
        ]
        for name, normal_name in (("coef", "normal_mean"), ("coef_sd", "normal_sd")):
            prior = priors.get(name)
            if isinstance(prior, Mapping):
                invalid_terms = [term for term in skewed_terms if term in prior]
            elif prior is not None and normal_name not in priors:  # one prior for every term
                invalid_terms = skewed_terms
            else:
                invalid_terms = []
            if invalid_terms:
                raise ValueError(
                    f"The {name} of {format_values(invalid_terms)} is derived from its underlying "
                    f"normal. Set the prior of that normal instead, in priors[{normal_name!r}]."
                )

        coords = {
            "term_2": design.terms,
            "skewed_term": skewed_terms,
            "covariate": design.person_covariates.covariate_terms,
            "membership_term": design.person_covariates.membership_terms,
        }
        specs = self.create_parameter_specs()
        used_dims = {
            dim for spec in specs if not spec.is_absent_from_posterior for dim in spec.dims
        }
        return {dim: list(labels) for dim, labels in coords.items() if dim in used_dims}

    def validate_price_term(self, design: DesignMatrix, encoder: FormulaEncoder) -> None:
        """Raise if a term other than `wtp_space` depends on the price's columns."""
        if self.wtp_space is None:
            return

        term_columns = dict(zip(design.terms, map(set, encoder.get_term_columns()), strict=True))
        price_columns = term_columns.pop(self.wtp_space)
        if design.group_effects:
            labels = (block.label for block in design.group_effects.blocks)
            term_columns |= zip(labels, map(set, encoder.get_block_columns()), strict=True)
        dependent_terms = [
            term
            for term, columns in term_columns.items()
            if price_columns and price_columns <= columns
        ]
        if dependent_terms:
            raise ValueError(
                f"wtp_space= needs price in a single term, but {format_values(dependent_terms)} "
                "depends on it too. Remove that term, and let the price coefficient vary with "
                "covariates= or by segment."
            )

    def get_sampler_defaults(self, design: DesignMatrix) -> SamplerConfig:
        """Return the default sampler settings for a model with random coefficients."""
        # The likelihood of a lognormal coefficient falls steeply in the upper tail, which needs a
        # smaller step size.
        has_lognormal_terms = len(self.resolve_terms(design).transform.lognormal_indices) > 0
        return SamplerConfig(tune=200, target_accept=0.9 if has_lognormal_terms else 0.8)

    def resolve_terms(self, design: DesignMatrix) -> RandomCoefficientSpec:
        """Resolve the names in these options to term indices of `design`."""
        terms = design.terms
        person_covariates = design.person_covariates
        if self.wtp_space is not None and self.wtp_space not in terms:
            raise make_unknown_name_error("term", self.wtp_space, terms, "wtp_space=")

        distributions = _resolve_term_names(
            self.distributions, design, range(len(terms)), "random="
        )
        distributions = {
            index: name for index, name in distributions.items() if name != FIXED_DISTRIBUTION
        }
        has_skewed_terms = bool(set(distributions.values()) & set(SKEWED_FAMILIES))
        if (self._has_skewed_terms, self.has_random_coefficients) != (
            has_skewed_terms,
            bool(distributions),
        ):
            raise ValueError(
                "random= has an entry that other entries override for all of its terms. Remove it."
            )
        random_indices = np.array(sorted(distributions), np.int64)

        covariate_terms = person_covariates.covariate_terms
        covariate_mask = np.zeros((len(terms), len(covariate_terms)), bool)
        formulas = _resolve_term_names(
            self.covariate_formulas, design, random_indices, "covariates="
        )
        for index, formula in formulas.items():
            if index not in distributions:
                raise ValueError(
                    f"covariates= shifts {terms[index]!r}, which is not random. Add it to random=, "
                    "or add an interaction to the utility, as in 'price:income'."
                )
            covariate_mask[index] = np.isin(
                covariate_terms, person_covariates.formula_terms[formula]
            )
        if self.has_component_subsets and not design.has_zero_utility_option and INTERCEPT in terms:
            # Only differences between the tastes' intercepts are identified.
            covariate_mask[terms.index(INTERCEPT)] = False

        transform = CoefficientTransform(
            tuple(distributions.get(index, "normal") for index in range(len(terms))),
            None if self.wtp_space is None else terms.index(self.wtp_space),
        )

        correlated_indices = None
        if self.correlated:
            correlated_indices = np.setdiff1d(
                random_indices, transform.find_term_indices(*BOUNDED_FAMILIES)
            )
            if len(correlated_indices) < min(len(random_indices), 2):
                raise ValueError(
                    "Uniform and triangular terms are independent, which leaves correlated=True "
                    "nothing to correlate. Omit it, or use other mixing distributions."
                )
        rank = None if correlated_indices is None else self._resolve_rank(len(correlated_indices))
        return RandomCoefficientSpec(
            transform, random_indices, correlated_indices, covariate_mask, self.component_dims, rank
        )

    def _resolve_rank(self, correlated_count: int) -> int | None:
        """Return the number of factors for `correlated_count` terms, or None for a full matrix."""
        if self.rank is None:
            return _DEFAULT_RANK if correlated_count > _MAX_FULL_RANK_TERMS else None
        if self.rank == FULL_RANK:
            return None
        if self.rank >= correlated_count:
            raise ValueError(
                f"rank={self.rank} must be below the number of correlated terms, which is "
                f"{correlated_count}. Lower it, or pass rank='full'."
            )
        return int(self.rank)


def _resolve_term_names(
    values_by_name: dict[str, str],
    design: DesignMatrix,
    wildcard_indices: Iterable[int],
    argument: str,
) -> dict[int, str]:
    """Key `values_by_name` by term index. `argument` names the option in error messages.

    A term's name, such as alt[bus]:income, overrides its factor's, such as alt:income. Both
    override the wildcard, which matches `wildcard_indices`.
    """
    values_by_index: dict[int, str] = {}
    if WILDCARD in values_by_name:
        values_by_index = dict.fromkeys(map(int, wildcard_indices), values_by_name[WILDCARD])

    for name in values_by_name:
        if name not in (WILDCARD, *design.terms, *design.term_groups):
            raise make_unknown_name_error("term", name, design.terms, argument)

    for names in (design.term_groups, design.terms):
        values_by_index |= {
            index: values_by_name[name]
            for index, name in enumerate(names)
            if name in values_by_name
        }
    return values_by_index
