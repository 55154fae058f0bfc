"""Derivatives of any model's log-likelihood in the group effects, from the likelihood's kernels.

The model sees the effects only as a constant added to the utility of each unique row. The gradient
in those constants gives the *row scores*, and their finite differences give the curvature.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from scipy.linalg import hadamard
from scipy.sparse import eye_array
from scipy.special import log_softmax

from choicezoo.design.group_effects import INTERCEPT_TERM, EffectBlock, GroupEffectIndex
from choicezoo.estimation.group_effects.information import (
    EffectDesign,
    EffectInformation,
    LogitInformation,
)
from choicezoo.estimation.group_effects.logit import to_effective_weights
from choicezoo.estimation.group_effects.posterior import EffectPosterior
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.utils.numerics import TINY
from choicezoo.utils.typing import FloatArray

# The likelihood's parameters, before conditioning on the choices and without group parameters. Each
# person's likelihood is the mean over the elements, so there is one unless the model needs several.
type ParameterDraws = Sequence[LikelihoodParameters]

_FIRST_DIFFERENCE_STEP = 1e-6  # in units of utility
_RELATIVE_RIDGE = 1e-6  # times the default prior precision of the coefficients
_INFORMATION_RATIO_RANGE = (0.02, 1e4)
# The number of gradients per iteration that may measure the information: the second limit over the
# cost of one, as rows times components, and at least the first.
_MIN_GRADIENT_BUDGET = 24
_MAX_MEASUREMENT_COST = 50_000_000
_PROBE_COUNTS = (2, 4, 8, 16)


@dataclass(frozen=True, eq=False)
class OffsetLikelihood:
    """A model's likelihood as a function of `offsets` (unique row,), which add to the utilities.

    Attributes
    ----------
    likelihood
        The likelihood, with one group effect for each unique row.
    stage_likelihood
        The same, with each stage of a response as a task.
    design
        The actual group effects, under effective weights.
    weight_ratio
        The weights of `likelihood` over those of `design`.
    """

    likelihood: Likelihood
    stage_likelihood: Likelihood
    design: EffectDesign
    weight_ratio: float

    @classmethod
    def from_likelihood(cls, likelihood: Likelihood) -> Self:
        """Repack `likelihood`, whose design must have group effects."""
        design = likelihood.design
        row_count = design.unique_row_count
        block = EffectBlock(INTERCEPT_TERM, "row", pd.RangeIndex(row_count), 1.0, False)
        index = GroupEffectIndex(
            eye_array(row_count, format="csr"), (block,), np.zeros(0, np.int64)
        )
        stage_likelihood = likelihood = likelihood.with_design(design.with_group_effects(index))
        if design.later_responses is not None:
            stage_likelihood = likelihood.with_design(likelihood.design.expand_stages()[0])
        effective_design = to_effective_weights(design)
        weight_ratio = float(design.weight.sum() / effective_design.weight.sum())
        effect_design = EffectDesign.from_design(effective_design)
        return cls(likelihood, stage_likelihood, effect_design, weight_ratio)

    def with_offsets(self, offsets: FloatArray) -> Likelihood:
        """Return the likelihood with constant `offsets`, for code without group effects."""
        return self.likelihood.with_fixed_group_parameters(np.append(1.0, offsets))

    def compute_probabilities(self, draws: ParameterDraws, offsets: FloatArray) -> FloatArray:
        """Return the probability of each row of `design`, given each person's choices."""
        likelihood = self.with_offsets(offsets)
        if likelihood.is_panel:
            gradients = (likelihood.compute_gradient(parameters) for parameters in draws)
            logliks, posteriors = zip(*((g.loglik, g.posterior) for g in gradients), strict=True)
            log_weights = np.log(np.add(posteriors, TINY)) + log_softmax(logliks, axis=0)[..., None]
            draws = [
                parameters._replace(log_weight=log_weight)
                for parameters, log_weight in zip(draws, log_weights, strict=True)
            ]
        stages = replace(
            self.stage_likelihood,
            design=self.stage_likelihood.design.with_group_effects(likelihood.design.group_effects),
        )
        probability = sum(map(stages.compute_packed_probabilities, draws))
        return np.asarray(probability)[self.stage_likelihood.packed_row_index].clip(0, 1)

    def compute_row_scores(self, draws: ParameterDraws, offsets: FloatArray) -> FloatArray:
        """Return the gradient in `offsets`, under the weights of `design`."""
        likelihood = self.likelihood
        if len(draws) > 1:  # only in a panel, which has no nests
            scores = self.design.compute_row_scores(self.compute_probabilities(draws, offsets))
            return self.design.sum_by_unique_row(scores)

        values = np.concatenate([draws[0].structural_parameters, [1.0], offsets])
        gradient = likelihood.compute_gradient(draws[0]._replace(structural_parameters=values))
        return gradient.structural_parameters[-len(offsets) :] / self.weight_ratio


class ModelOptimum(NamedTuple):
    """The optimum of a model's own parameters, given the effects.

    `compute_gradient`, if the estimator has one, returns the gradient in those parameters at this
    optimum, under a likelihood with other offsets.
    """

    draws: ParameterDraws
    compute_gradient: Callable[[Likelihood], FloatArray] | None = None


class ModelObjective(Protocol):
    """A model's log-likelihood and gradient in its own parameters, as read from `likelihood`."""

    likelihood: Likelihood

    def __call__(self, theta: FloatArray) -> tuple[Any, FloatArray]: ...

    def to_likelihood_parameters(self, theta: FloatArray) -> LikelihoodParameters: ...


def to_model_optimum(objective: ModelObjective, theta: FloatArray) -> ModelOptimum:
    """Describe `objective` at `theta`."""

    def compute_gradient(likelihood: Likelihood) -> FloatArray:
        other_objective = copy(objective)
        other_objective.likelihood = likelihood
        return other_objective(theta)[1]

    return ModelOptimum([objective.to_likelihood_parameters(theta)], compute_gradient)


class ProfileLikelihood:
    """The expansion of a model's log-likelihood in the effects, at `optimum`.

    `effects` (effect,) are the posterior means, and `previous` is the latest covariance.

    Attributes
    ----------
    offsets, row_scores : (unique row,).
    is_logit : whether the model is a plain logit, whose information is known in closed form.
    is_measured : whether `information` is the model's own, by finite differences. Otherwise it is
        that of a logit times a factor for each block, as in all mixtures, whose own is indefinite.
    coef_shift : (term, effect), the shift of all coefficients that imitates each effect best.
    """

    def __init__(
        self,
        likelihood: OffsetLikelihood,
        optimum: ModelOptimum,
        effects: FloatArray,
        variance_offsets: FloatArray,
        previous: EffectPosterior,
    ) -> None:
        self.likelihood = likelihood
        self.optimum = optimum
        self.effects = effects
        self.variance_offsets = variance_offsets
        self.terms = likelihood.design.stages.matrix
        self.multipliers = likelihood.design.index.matrix
        self.offsets = self.multipliers @ effects + variance_offsets
        self.row_scores = likelihood.compute_row_scores(optimum.draws, self.offsets)
        probability = likelihood.compute_probabilities(optimum.draws, self.offsets)
        logit = LogitInformation(likelihood.design, probability)

        model = likelihood.likelihood
        component_count = len(optimum.draws) * optimum.draws[0].log_weight.shape[1]
        self._gradient_budget = _MAX_MEASUREMENT_COST // (model.packed_size * component_count)
        sets, is_complete = likelihood.design.components
        gradient_count = sets[-1].shape[1] + self.terms.shape[1]
        is_affordable = gradient_count <= max(self._gradient_budget, _MIN_GRADIENT_BUDGET)
        self.is_logit = component_count == 1 and model.nesting is None
        self.is_measured = model.nesting is not None and is_complete and is_affordable

        self.information = (
            self._measure_information(logit) if self.is_measured else logit.to_effect_information()
        )
        term_information = self.information.terms + _RELATIVE_RIDGE * previous.coef_precision
        self.coef_shift = np.linalg.solve(term_information, self.information.cross.T)
        if not (self.is_logit or self.is_measured):
            self.information = logit.to_effect_information(self._measure_ratio(logit, previous))

    def compute_score_change(self, utility_change: FloatArray) -> FloatArray:
        """Return the derivative of `row_scores` along `utility_change` (unique row,)."""
        step_size = _FIRST_DIFFERENCE_STEP / (abs(utility_change).max() + 1e-100)
        offsets = self.offsets + step_size * utility_change
        scores = self.likelihood.compute_row_scores(self.optimum.draws, offsets)
        return np.asarray((scores - self.row_scores) / step_size)

    def to_net_utility(self, effects: FloatArray) -> FloatArray:
        """Return the utility (unique row,) of `effects` that no shift of `coef` can imitate."""
        return np.asarray(self.multipliers @ effects - self.terms @ (self.coef_shift @ effects))

    def _measure_information(self, logit: LogitInformation) -> EffectInformation:
        """Difference the scores along each term, and along one member of all sets at a time."""
        design = logit.design
        sets = design.components[0]
        blocks = [np.zeros((*members.shape, members.shape[1])) for members in sets]
        for position in range(sets[-1].shape[1]):
            probe = np.zeros(design.index.effect_count)
            for members in sets:
                probe[members[:, position : position + 1]] = 1
            product = -self.compute_score_change(self.multipliers @ probe) @ self.multipliers
            for members, block in zip(sets, blocks, strict=True):
                block[..., position : position + 1] = product[members][..., None]
        blocks = [(block + block.mT) / 2 for block in blocks]
        matrix = design.assemble_blocks(blocks)

        term_count = self.terms.shape[1]
        cross = np.zeros((design.index.effect_count, term_count))
        terms = np.zeros((term_count, term_count))
        for term in range(term_count):
            score_change = self.compute_score_change(design.stages.get_columns(term))
            cross[:, term] = -score_change @ self.multipliers
            terms[:, term] = -score_change @ self.terms

        effect_blocks = design.index.effect_blocks
        ratio = np.bincount(effect_blocks, matrix.diagonal())
        ratio /= np.bincount(effect_blocks, logit.effect_diagonal) + TINY
        ratio = ratio.clip(*_INFORMATION_RATIO_RANGE)[effect_blocks]
        return EffectInformation(blocks, matrix.dot, cross, (terms + terms.T) / 2, logit, ratio)

    def _measure_ratio(self, logit: LogitInformation, previous: EffectPosterior) -> FloatArray:
        """Return the model's information about each block relative to the logit's.

        Nests raise it, and heterogeneity lowers it. It is measured by central differences over one
        posterior standard deviation of each effect, with fixed random signs.
        """
        index = previous.index
        signs = np.random.default_rng(0).choice([-1, 1], index.effect_count)
        noise = signs * np.sqrt(previous.covariance.diagonal())
        ratios = np.ones(len(index.blocks))
        for block in range(len(ratios)):
            probe = np.where(index.effect_blocks == block, noise, 0)
            total = probe @ logit.multiply(probe[:, None])[:, 0]
            net = total - probe @ logit.cross_information @ (self.coef_shift @ probe)
            if net > 1e-4 * total > 0:  # otherwise the terms span the block
                change = self.to_net_utility(probe)
                lower, upper = (
                    self.likelihood.compute_row_scores(self.optimum.draws, self.offsets + step)
                    for step in (-change, change)
                )
                ratios[block] = (lower - upper) @ change / (2 * net)
        return ratios.clip(*_INFORMATION_RATIO_RANGE)

    def _draw_probes(self, posterior: EffectPosterior) -> FloatArray:
        """Return vectors (probe, effect) whose mean outer product is the conditional covariance.

        That is exact within a set that has no more members than there are probes, and otherwise
        true in expectation.
        """
        design = posterior.design
        sets = design.components[0]
        # More probes than members lower the error between sets, which a panel's persons connect.
        required_count = max(sets[-1].shape[1], 1 if self.is_measured else 4)
        count = next(
            (count for count in _PROBE_COUNTS if count >= required_count), _PROBE_COUNTS[-1]
        )
        while count > max(self._gradient_budget // 4, _PROBE_COUNTS[0]):
            count //= 2

        rng = np.random.default_rng(0)
        columns = np.empty(design.index.effect_count, np.int64)
        for members in sets:
            first_columns = rng.integers(count, size=(len(members), 1))
            columns[members] = (first_columns + np.arange(members.shape[1])) % count
        noise = hadamard(count)[columns] * rng.choice([-1, 1], (len(columns), 1))
        return np.asarray((design.assemble_blocks(posterior.factors) @ noise).T)

    def compute_gradient_corrections(
        self, posterior: EffectPosterior, variance_offsets: FloatArray
    ) -> tuple[FloatArray | float, FloatArray | float]:
        """Return the model's gradient and the row scores, averaged over `posterior`.

        Their values under `variance_offsets` are subtracted, which leaves 0 in a logit. Without
        these corrections, dissimilarities and the spread between persons are underestimated.
        """
        compute_gradient = self.optimum.compute_gradient
        if self.is_logit or compute_gradient is None:
            return 0.0, 0.0

        def compute_gradients(utility_change: FloatArray) -> FloatArray:
            offsets = self.offsets - self.variance_offsets + utility_change
            row_scores = self.likelihood.compute_row_scores(self.optimum.draws, offsets)
            return np.append(compute_gradient(self.likelihood.with_offsets(offsets)), row_scores)

        probes = self._draw_probes(posterior)
        total = sum(compute_gradients(self.multipliers @ probe) for probe in (*probes, *-probes))
        corrections = total / (2 * len(probes)) - compute_gradients(variance_offsets)
        return corrections[: -len(self.offsets)], corrections[-len(self.offsets) :]
