"""The base class of posterior fits and point estimates: prediction, scoring and simulation."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from choicezoo.data.choice_data import ChoiceData, validate_choice_data
from choicezoo.data.read_table import TableLike, read_table
from choicezoo.design.design_matrix import DesignMatrix, PersonCovariates
from choicezoo.diagnostics.predictive_check import ColumnNames, run_predictive_checks
from choicezoo.diagnostics.redundant_components import find_redundant_components
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.parameters.population import QMC_DRAW_COUNT, MixingDistribution, draw_qmc_normal
from choicezoo.postestimation.group_offsets import GroupOffsets
from choicezoo.postestimation.market_data import build_market_data
from choicezoo.postestimation.mixin import PostEstimationMixin
from choicezoo.problem.parameter_draws import ParameterDraws
from choicezoo.problem.posterior_draws import get_thinned_indices
from choicezoo.problem.problem import ModelProtocol, Problem
from choicezoo.results.group_effects import tabulate_group_effects
from choicezoo.serialization.result_file import write_result
from choicezoo.utils.diagnostic import Diagnostics
from choicezoo.utils.labels import get_label_indices
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import FloatArray, IntArray, RandomSeed
from choicezoo.utils.validation import validate_probability

# "known" conditions on each person's fitted choices, and "new" integrates over the population.
type PersonConditioning = Literal["known", "new"]

MAX_PREDICTION_DRAWS = 1024  # maximum number of draws that a prediction averages over
_TIE_TOLERANCE = 1e-12  # relative difference below which two probabilities are tied


class Result(PostEstimationMixin):
    """Base class of `Fit` and `Estimate`, with the methods that they share.

    A result is returned by a model's ``fit`` or ``estimate``, or by ``cz.load``. It predicts,
    scores and simulates choices, and computes post-estimation quantities such as willingness to
    pay, elasticities and market shares.

    Parameters
    ----------
    problem : Problem
        The model bound to its encoded data. The library supplies it.

    Attributes
    ----------
    model : Model
        The model that was fitted.
    data : ChoiceData
        The data that the model was fitted to.
    redundant_components : tuple of str
        A message for each segment or taste that is empty or a duplicate.

    See Also
    --------
    Fit : A posterior distribution.
    Estimate : A point estimate with standard errors.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    @property
    def model(self) -> ModelProtocol:
        """The model that was fitted."""
        return self._problem.model

    @property
    def data(self) -> ChoiceData:
        """The data that the model was fitted to."""
        return self._problem.data

    def __format__(self, spec: str) -> str:
        """Format the one-line `repr`, because `str` gives a table that does not fit a sentence."""
        return format(repr(self), spec)

    @abstractmethod
    def _get_populations(self) -> list[MixingDistribution]:
        """Return the mixing distribution of each thinned draw, or that of the point estimate."""

    @abstractmethod
    def _iter_conditional_parameters(
        self, max_draw_count: int = MAX_PREDICTION_DRAWS
    ) -> Iterator[LikelihoodParameters]:
        """Yield draws of the fitted persons' parameters, conditional on their choices."""

    def _draw_parameters(self, draw_count: int) -> ParameterDraws:
        populations = self._get_populations()
        thinned = [
            populations[index] for index in get_thinned_indices(len(populations), draw_count)
        ]
        return ParameterDraws(
            self._problem,
            thinned,
            self._iter_conditional_parameters,
            has_point_estimate=len(populations) == 1,
        )

    @abstractmethod
    def _get_moments(self, name: str) -> tuple[FloatArray, FloatArray]:
        """Return a variable's posterior mean and sd, or its estimate and standard error."""

    def _summarize_variable(self, name: str, ci_prob: float) -> dict[str, FloatArray]:
        """Return a variable's `mean`, `sd`, and the `lower` and `upper` bounds of its interval."""
        mean, sd = self._get_moments(name)
        half_width = ndtri((1 + ci_prob) / 2) * sd
        return {"mean": mean, "sd": sd, "lower": mean - half_width, "upper": mean + half_width}

    @abstractmethod
    def _get_state(self) -> tuple[dict[str, Any], xr.DataTree]:
        """Return the metadata and the arrays to save, other than the model and the data."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, the data and the result to one NetCDF file.

        Parameters
        ----------
        path : str or path-like
            The file to write. A leading ``~`` is expanded.

        See Also
        --------
        load : Read the file back.
        """
        write_result(Path(path).expanduser(), self._problem, *self._get_state())

    @property
    def redundant_components(self) -> tuple[str, ...]:
        """Messages on the segments or tastes that are empty or duplicates, one for each.

        A message gives the finding and then its remedy. The tuple is empty if the data support
        every component, and for a model without segments or tastes.
        """
        return tuple(map(str, self._redundancy_diagnostics))

    @cached_property
    def _redundancy_diagnostics(self) -> Diagnostics:
        if not self._problem.component_dim:
            return ()
        return find_redundant_components(self._problem, self._get_populations())

    def _iter_unconditional_parameters(
        self, covariates: PersonCovariates
    ) -> Iterator[LikelihoodParameters]:
        """Yield draws of the parameters of new persons who have these covariates."""
        populations = self._get_populations()
        if populations[0].sd is None:
            return (population.transform_noise(covariates) for population in populations)
        qmc_draws = draw_qmc_normal(QMC_DRAW_COUNT, populations[0].mean.shape, 0)[:, None]
        return (
            population.transform_noise(covariates, noise)
            for noise, population in zip(qmc_draws, cycle(populations))
        )

    def _compute_predictions(
        self, data: ChoiceData, persons: PersonConditioning
    ) -> tuple[DesignMatrix, FloatArray, FloatArray]:
        """Return the design matrix, each row's probability and each choice's log-probability."""
        _validate_persons(persons)
        design = self._problem.encoder.transform(data)
        if persons == "new" and design.group_effects and design.has_person_effects:
            design = design.with_group_effects(design.group_effects.with_new_persons())
        likelihood = self.model.create_likelihood(design)

        fitted_indices = np.full(len(design.persons), -1)  # -1 marks a new person
        has_person_ids = (
            data.tasks.roles.person is not None and self.data.tasks.roles.person is not None
        )
        if persons == "known" and has_person_ids and likelihood.is_panel:
            fitted_indices = get_label_indices(design.persons, self._problem.design.persons)
        if (fitted_indices < 0).all():
            return design, *likelihood.predict_probabilities(
                self._iter_unconditional_parameters(design.person_covariates)
            )

        probability, loglik = likelihood.predict_probabilities(
            draw.select_persons(fitted_indices) for draw in self._iter_conditional_parameters()
        )
        if (fitted_indices < 0).any():
            new_probability, new_loglik = likelihood.predict_probabilities(
                self._iter_unconditional_parameters(design.person_covariates)
            )
            has_new_person = fitted_indices[design.person] < 0  # by task
            probability = np.where(
                has_new_person[offsets_to_group_indices(design.task_offsets)],
                new_probability,
                probability,
            )
            loglik = np.where(has_new_person, new_loglik, loglik)
        return design, probability, loglik

    def predict(
        self, data: ChoiceData | TableLike | None = None, *, persons: PersonConditioning = "known"
    ) -> pd.DataFrame:
        """Predict the choice probability of each alternative in each task.

        A posterior's predictions are averaged over up to 1,024 evenly spaced draws. A level of a
        group term that the fitted data lack, such as a new item, is integrated over.

        Parameters
        ----------
        data : ChoiceData or table, optional
            The tasks to predict, by default the fitted data. A plain table is read as
            ``scenario`` reads it, and its persons are new unless it has the person column.
        persons : {"known", "new"}, default "known"
            With ``"known"``, predictions are conditional on each person's fitted choices, and an
            unseen person id is treated as new. With ``"new"``, all predictions are
            unconditional: they integrate over the population distribution.

        Returns
        -------
        pandas.DataFrame
            The rows of ``data.to_frame()`` with a ``probability`` column, which is 0 for an
            unavailable alternative. With sampled alternatives, it is the probability within the
            task's full choice set.

        Raises
        ------
        ValueError
            If `data` already has a ``probability`` column, or has sampled alternatives without
            access to the full choice sets.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> predictions = cz.MNL("alt + time + cost").estimate(data).predict()
        >>> list(predictions.columns)
        ['person', 'trip', 'mode', 'time', 'cost', 'chosen', 'probability']
        """
        _validate_persons(persons)
        if data is None:
            data = self.data
        if not isinstance(data, ChoiceData):
            table = read_table(data)
            if self.data.tasks.roles.person not in table:
                persons = "new"  # the placeholder id must not match a fitted person's
            data = build_market_data(self._problem, table, None)

        frame = data.to_frame()
        if "probability" in frame:
            raise ValueError("The data already have a column 'probability'. Rename it.")
        probability = np.zeros(len(frame))
        if data.listed:
            probability[data.tasks.rows] = self._predict_sampled_rows(data, persons)
        else:
            probability[data.tasks.rows] = self._compute_predictions(data, persons)[1]
        return frame.assign(probability=probability)

    def _predict_sampled_rows(self, data: ChoiceData, persons: PersonConditioning) -> FloatArray:
        """Return each sampled row's probability within its task's full choice set."""
        blocks = _iter_full_choice_sets(data)
        alts = data.tasks.alts

        def compute_row_keys(block: ChoiceData) -> IntArray:
            """Encode each row's task and alternative as one integer."""
            alt_indices = get_label_indices(block.tasks.alts, alts)[block.tasks.alt]
            task_indices = block.source_task_indices[
                offsets_to_group_indices(block.tasks.task_offsets)
            ]
            return np.asarray(task_indices * (len(alts) + 1) + alt_indices)

        sampled_keys = pd.Index(compute_row_keys(data))
        probability = np.empty(len(sampled_keys))
        for block in blocks:
            row_indices = sampled_keys.get_indexer(pd.Index(compute_row_keys(block)))
            is_sampled = row_indices >= 0
            probability[row_indices[is_sampled]] = self._compute_predictions(block, persons)[1][
                is_sampled
            ]
        return probability

    def score(
        self, data: ChoiceData | None = None, *, persons: PersonConditioning = "known"
    ) -> pd.Series:
        """Compute the log predictive probability and the accuracy on observed choices.

        The predicted choice is the alternative with the highest probability, and tied
        alternatives share the prediction equally. On picks (binary choices), the prediction is
        positive where its probability exceeds 0.5. Tasks with sampled alternatives are scored
        within their full choice sets.

        Parameters
        ----------
        data : ChoiceData, optional
            The tasks to score, with their choices. The default is the fitted data.
        persons : {"known", "new"}, default "known"
            Whether predictions are conditional on each person's fitted choices, as in `predict`.

        Returns
        -------
        pandas.Series
            ``loglik``, the weighted sum of the tasks' log predictive probabilities on the scale
            of the user's weights, and ``accuracy``. Picks also have ``precision``, ``recall``,
            ``f1`` and ``true_positives``.

        Raises
        ------
        ValueError
            If `data` has no choices.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> train, test = data.split(test=0.2, random_seed=0)
        >>> list(cz.MNL("alt + time + cost").estimate(train).score(test).index)
        ['loglik', 'accuracy']
        """
        if data is None:
            data = self.data
        validate_choice_data(data)
        if data.tasks.chosen is None:
            raise ValueError("These data have no choices to score. Use predict.")

        if not data.tasks.is_binary:
            block_sums = [
                self._sum_scores(block, persons) for block in _iter_full_choice_sets(data)
            ]
            loglik, correct_weight, total_weight = np.sum(block_sums, axis=0)
            return pd.Series({"loglik": loglik, "accuracy": correct_weight / total_weight})

        design, probability, loglik = self._compute_predictions(data, persons)
        weight = design.weight
        scores: dict[str, Any] = {"loglik": weight @ loglik}

        is_predicted = probability > 0.5
        is_positive = data.tasks.chosen == 0
        true_positives = weight @ (is_predicted & is_positive)
        predicted_positives = weight @ is_predicted
        actual_positives = weight @ is_positive
        f1_denominator = predicted_positives + actual_positives

        scores["accuracy"] = np.average(is_predicted == is_positive, weights=weight)
        scores["precision"] = (
            true_positives / predicted_positives if predicted_positives else np.nan
        )
        scores["recall"] = true_positives / actual_positives if actual_positives else np.nan
        scores["f1"] = 2 * true_positives / f1_denominator if f1_denominator else np.nan
        return pd.Series(scores | {"true_positives": true_positives})

    def _sum_scores(self, data: ChoiceData, persons: PersonConditioning) -> FloatArray:
        """Return the sums over choice sets of log-probability, correct predictions and weight.

        All three are weighted, on the scale of the user's weights.
        """
        design, probability, loglik = self._compute_predictions(data, persons)
        task_offsets = design.task_offsets[:-1]
        weight = design.weight * data.tasks.weight_scale

        max_probability = np.maximum.reduceat(probability, task_offsets)[
            offsets_to_group_indices(design.task_offsets)
        ]
        is_maximum = probability >= max_probability * (1 - _TIE_TOLERANCE)
        tie_count = np.add.reduceat(is_maximum, task_offsets, dtype=float)
        accuracy = is_maximum[task_offsets + design.responses[:, 0]] / tie_count
        return np.array([weight @ loglik, weight @ accuracy, weight.sum()])

    def simulate(
        self, data: ChoiceData | None = None, *, random_seed: RandomSeed = None, **options: Any
    ) -> ChoiceData:
        """Simulate choices by new persons, from one draw of the population parameters.

        Parameters
        ----------
        data : ChoiceData, optional
            The tasks to simulate choices for, by default the fitted data.
        random_seed : int or numpy.random.Generator, optional
            Seed for the selection of the draw, the persons and the choices.
        **options
            Model-specific simulation options, as for the model's ``simulate``.

        Returns
        -------
        ChoiceData
            The tasks, with the simulated choices.
        """
        if data is None:
            data = self.data
        rng = np.random.default_rng(random_seed)
        validate_choice_data(data)
        populations = self._get_populations()
        population = populations[rng.integers(len(populations))]
        if group_effects := self._problem.design.group_effects:
            values = group_effects.resample_person_effects(population.structural_parameters, rng)
            population = population._replace(structural_parameters=values)
        return self.model.simulate_choices(self._problem, population, data, rng, **options)

    def ppc(
        self,
        *,
        persons: PersonConditioning = "new",
        by: ColumnNames = (),
        along: ColumnNames | None = None,
        draws: int = 500,
        random_seed: RandomSeed = 0,
    ) -> pd.DataFrame:
        """Compare statistics of the fitted choices with those of replicated choices.

        This is a posterior predictive check. An `Estimate` replicates choices at its point
        estimate.

        Parameters
        ----------
        persons : {"new", "known"}, default "new"
            With ``"new"``, each replicate draws its persons from the population distribution,
            which tests that distribution too. With ``"known"``, persons are drawn conditional on
            their fitted choices.
        by : str or sequence of str, default ()
            Columns whose values group the choice shares.
        along : str or sequence of str, optional
            Numeric columns whose quantile bins group the choice shares. The default is the
            numeric terms of the utility.
        draws : int, default 500
            Number of replicates, from 100 to 10,000.
        random_seed : int or numpy.random.Generator, default 0
            Seed for the replicates.

        Returns
        -------
        pandas.DataFrame
            A row for each ``check`` and ``statistic``, with the ``observed`` value, the
            ``replicated`` mean, its 89% interval ``lower`` to ``upper``, the standardized
            difference ``z``, a two-sided ``p_value``, and ``flagged``, whose family-wise error
            rate is about 1%. If a column of the utility depends on earlier choices, a ``note``
            column says which checks apply.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> checks = cz.MNL("alt + time + cost").estimate(data).ppc(draws=100)
        >>> list(checks.columns)
        ['observed', 'replicated', 'lower', 'upper', 'z', 'p_value', 'flagged']
        """
        _validate_persons(persons)
        iter_conditional = self._iter_conditional_parameters if persons == "known" else None
        rng = np.random.default_rng(random_seed)
        return run_predictive_checks(
            self._problem, self._get_populations(), iter_conditional, by, along, draws, rng
        )

    def group_effects(self, *, ci_prob: float = 0.89) -> pd.DataFrame:
        """Tabulate the effects of the utility's group terms, such as ``(1 | item)``.

        An effect is a level's deviation from the term's coefficient, in units of utility per unit
        of the term. ``summary`` has the effects' standard deviation, ``group_sd``. The item
        qualities of ``GeographicChoice`` and ``RepeatChoice`` are listed as the items' intercepts.

        Parameters
        ----------
        ci_prob : float, default 0.89
            The probability of the equal-tailed intervals.

        Returns
        -------
        pandas.DataFrame
            A row for each ``term``, such as ``"1|item"`` or ``"price|store"``, and ``level``, with
            the columns ``mean``, ``sd``, ``lower`` and ``upper``. For an `Estimate`, they are the
            estimate, its standard error and a normal interval, or NaN if it has no errors.

        Raises
        ------
        ValueError
            If the model has neither a group term nor qualities.
        """
        validate_probability("ci_prob", ci_prob)
        table = tabulate_group_effects(
            self._problem, lambda name: self._summarize_variable(name, ci_prob)
        )
        table.attrs["ci_prob"] = ci_prob
        return table

    def persons(self) -> pd.DataFrame:
        """Compute each person's expected coefficients and membership probabilities.

        The values are individual-level: they are conditional on the person's fitted choices.

        Returns
        -------
        pandas.DataFrame
            A row for each person. A column such as ``segment[1]`` or ``taste[1]`` has the
            probability that the person belongs to that segment or has that taste. A column such
            as ``price``, or ``taste[1]:price`` in a multi-taste model, has the expected
            coefficient. It includes the term's group effects, averaged over the person's rows.
        """
        problem = self._problem
        design = problem.design

        coef_sum: Any = 0.0
        class_weight_sum: Any = 0.0
        draw_count = 0
        group_offsets = GroupOffsets.from_problem(problem)
        for draw in self._iter_conditional_parameters():
            draw = group_offsets.add_to(draw)
            if problem.has_component_subsets:  # a person has coefficients for every component
                coef_sum = coef_sum + draw.coef
            else:
                coef_sum = coef_sum + np.vecmat(np.exp(draw.log_weight), draw.coef)
            class_weight_sum = class_weight_sum + problem.compute_class_weights(draw)
            draw_count += 1

        membership_sum = class_weight_sum @ problem.class_incidence
        component_names = [
            f"{problem.component_dim}[{label}]" for label in problem.component_labels
        ]
        coef_names = list(design.terms)
        if problem.has_component_subsets:
            coef_names = [f"{name}:{term}" for name in component_names for term in coef_names]

        blocks = [membership_sum[:, : len(component_names)], coef_sum.reshape(len(coef_sum), -1)]
        sums = np.hstack(
            [np.broadcast_to(block, (len(design.persons), block.shape[1])) for block in blocks]
        )
        roles = self.data.tasks.roles
        index = design.persons.rename(roles.person or roles.task)
        return pd.DataFrame(sums / draw_count, index, component_names + coef_names)


def _iter_full_choice_sets(data: ChoiceData) -> Iterator[ChoiceData]:
    """Return an iterator over blocks of tasks, in which every alternative is listed."""
    if data.listed and data.source is None:
        raise ValueError(
            "These tasks keep only a sample of their alternatives, but a choice probability needs "
            "the full choice set. Pass data that list every alternative, or read them with "
            "from_catalogue."
        )
    return data.iter_blocks()


def _validate_persons(persons: PersonConditioning) -> None:
    if persons not in ("known", "new"):
        raise ValueError(f"persons must be 'known' or 'new', not {persons!r}.")
