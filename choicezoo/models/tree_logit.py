"""The tree model of Benson, Kumar and Tomkins: a softmax at each level, and no inclusive value."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.estimation.fixed_coefficients import estimate_tree_logit, fit_tree_logit_pilot
from choicezoo.estimation.point_estimate import PilotEstimate
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.likelihood.nest_tree import NestMapping, NestTree, normalize_nests
from choicezoo.likelihood.nesting import Nesting
from choicezoo.models.base import Model
from choicezoo.parameters.nest_parameters import TreeNestUtilities
from choicezoo.problem.problem import MixingDistributionFactory
from choicezoo.pymc_model.coefficients import declare_coefficients
from choicezoo.pymc_model.context import ModelBuildContext
from choicezoo.results.estimate import Estimate
from choicezoo.utils.labels import get_label_indices, normalize_label
from choicezoo.utils.typing import RandomSeed


@dataclass(frozen=True, eq=False)
class TreeLogit(Model):
    """Tree model that chooses a branch at each level by fixed weights, with no inclusive value.

    Starting at the root, a person chooses among the branches that have an available alternative.
    The model uses no attributes. ``coef(term)`` holds each alternative's log odds against ``base``
    when all alternatives are available. A branch's weight is the sum of ``exp(coef)`` over all of
    its alternatives, whether they are available or not.

    Parameters
    ----------
    nests : dict
        Members of each nest, by nest name, as in ``NestedLogit``. ``iia.learn_tree`` can learn
        them from data.
    base : hashable, optional
        Label of the reference alternative, whose constant is fixed at 0.
    priors : dict, optional
        Prior of ``coef`` under the key ``"coef"``: a PreliZ distribution, or a dict of
        distributions by term.

    References
    ----------
    Benson, A. R., Kumar, R. and Tomkins, A. (2016). On the relevance of irrelevant alternatives.

    Examples
    --------
    >>> import choicezoo as cz
    >>> data = cz.datasets.nine_items(tasks=1000, random_seed=0)
    >>> model = cz.TreeLogit({"ABC": ["A", "B", "C"], "DE": ["D", "E"]})
    >>> model.estimate(data).params["coef"].shape
    (8,)
    """

    utility: str = field(default="alt", init=False, repr=False)
    nests: NestMapping = field(default_factory=dict)
    wtp_space: None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "nests", normalize_nests(self.nests))
        self._tree.validate_unique_alternatives()

    @cached_property
    def _tree(self) -> NestTree:
        return NestTree.from_nests(self.nests)

    @cached_property
    def _nesting(self) -> Nesting:
        # Each alternative has one route, with no allocation (-1).
        routes_by_alt = {normalize_label(alt): ((nest, -1),) for alt, _, nest in self._tree.leaves}
        return replace(self._tree.create_nesting(routes_by_alt), has_inclusive_value=False)

    def _encode_data(self, data: ChoiceData) -> tuple[FormulaEncoder, DesignMatrix]:
        self._tree.validate_alternatives(data.tasks.alts, data.tasks.is_binary)
        return super()._encode_data(data)

    def _create_nest_utilities(self, design: DesignMatrix) -> TreeNestUtilities:
        """Collect each nested alternative's row of `design`, and the nests that contain it."""
        leaf_alts, _, leaf_nests = zip(*self._tree.leaves, strict=True)
        available_alts, first_rows = np.unique(design.alt, return_index=True)
        alt_indices = get_label_indices(leaf_alts, design.alts[available_alts])
        nest_indices = np.array(leaf_nests)

        is_included = (alt_indices >= 0) & (nest_indices >= 0)
        alt_terms = design.get_rows(first_rows[alt_indices[is_included]])
        return TreeNestUtilities(alt_terms, self._tree.ancestor_matrix[nest_indices[is_included]].T)

    def create_likelihood(self, design: DesignMatrix) -> Likelihood:
        return Likelihood.from_design(
            design, is_panel=False, nesting=self._nesting, keeps_utility_levels=True
        )

    def create_distribution_factory(self, design: DesignMatrix) -> MixingDistributionFactory:
        random_spec = self._coefficient_options.resolve_terms(design)
        nest_utilities = self._create_nest_utilities(design)
        return lambda params: random_spec.to_distribution(
            params, structural_parameters=nest_utilities.to_structural_parameters(params["coef"])
        )

    def _declare_variables(self, context: ModelBuildContext) -> LikelihoodParameters:
        coef = declare_coefficients(
            context, self._coefficient_options.resolve_terms(context.design)
        )
        utilities = self._create_nest_utilities(context.design).to_structural_parameters(
            coef[0, 0], pt
        )
        return LikelihoodParameters(
            coef, structural_parameters=pt.specify_shape(utilities, self._nesting.parameter_count)
        )

    def _fit_pilot(
        self, likelihood: Likelihood, rng: np.random.Generator, start: None
    ) -> PilotEstimate:
        return fit_tree_logit_pilot(likelihood, self._create_nest_utilities(likelihood.design))

    def estimate(self, data: ChoiceData, *, random_seed: RandomSeed = None) -> Estimate:
        """Estimate the coefficients by maximum likelihood.

        Parameters
        ----------
        data : ChoiceData
            Choice tasks with observed choices.
        random_seed : int or numpy.random.Generator, optional
            Unused, since the estimator is deterministic.

        Returns
        -------
        Estimate
            The coefficients, with standard errors from the Hessian.
        """
        return self._compute_estimate(
            data,
            lambda likelihood, _: estimate_tree_logit(
                likelihood, self._create_nest_utilities(likelihood.design)
            ),
        )
