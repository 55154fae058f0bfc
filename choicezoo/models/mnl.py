"""The multinomial logit model."""

from dataclasses import dataclass

import numpy as np

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.estimation.fixed_coefficients import estimate_mnl
from choicezoo.estimation.laplace_em.em import fit_penalized_mnl
from choicezoo.estimation.partitioned_newton import PartitionedObjectiveSpec
from choicezoo.estimation.point_estimate import PilotEstimate
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.models.base import Model
from choicezoo.pymc_model.coefficients import declare_coefficients
from choicezoo.pymc_model.context import ModelBuildContext
from choicezoo.results.estimate import Estimate
from choicezoo.utils.typing import RandomSeed


@dataclass(frozen=True, eq=False)
class MNL(Model):
    """Multinomial logit model, with one coefficient vector for all persons.

    An alternative with terms ``x`` is chosen with probability proportional to ``exp(x @ coef)``.
    On binary choices (picks) this is the binary logit, with an ``Intercept``. The only
    population-level variable is ``coef(term)``.

    Parameters
    ----------
    utility : str
        Formula of the systematic utility, such as ``"alt + time + cost"``. The term ``alt``
        adds alternative-specific constants.
    base : hashable, optional
        Label of the reference alternative, whose constant is fixed at 0.
    priors : dict, optional
        Priors by variable name, in the units of the data. A value is a PreliZ distribution or a
        dict of distributions by label. Omitted variables keep their default priors.
    wtp_space : str, optional
        Name of the price term. If given, the other coefficients are parameterized as
        willingness to pay, in units of that term.

    References
    ----------
    McFadden, D. (1974). Conditional logit analysis of qualitative choice behavior. In
    *Frontiers in Econometrics*.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> estimate = cz.MNL("alt + time + cost", base="car").estimate(data)
    >>> estimate.params["term"].values.tolist()
    ['alt[bus]', 'alt[rail]', 'time', 'cost']
    """

    def create_likelihood(self, design: DesignMatrix) -> Likelihood:
        return Likelihood.from_design(design, is_panel=False)

    def _declare_variables(self, context: ModelBuildContext) -> LikelihoodParameters:
        return LikelihoodParameters(
            declare_coefficients(context, self._coefficient_options.resolve_terms(context.design))
        )

    def _fit_pilot(
        self, likelihood: Likelihood, rng: np.random.Generator, start: None
    ) -> PilotEstimate:
        mode = fit_penalized_mnl(likelihood)
        return PilotEstimate({"coef": mode.mean[0]}, mode.information[0])

    def _get_partitioned_objective(self, starts: int | None) -> PartitionedObjectiveSpec | None:
        return PartitionedObjectiveSpec()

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

        Warns
        -----
        SeparationWarning
            If a term predicts some choices perfectly, so that there is no finite maximum.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> estimate = cz.MNL("time + cost").estimate(data)
        >>> estimate.summary().index.tolist()
        ['coef[time]', 'coef[cost]']
        """
        return self._compute_estimate(
            data, lambda likelihood, random_spec: estimate_mnl(likelihood, random_spec.transform)
        )
