"""Maximum likelihood estimation in passes over Parquet files.

One pass finds the factor levels, one computes the moments and draws a sample, and each iteration of
Newton's method takes one more.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.fixed_columns import FixedColumnEncoder
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.estimation import partitioned_newton
from choicezoo.estimation.fixed_coefficients import FixedCoefficientObjective
from choicezoo.estimation.point_estimate import PointEstimate
from choicezoo.models import validation
from choicezoo.models.base import Model
from choicezoo.models.workflow import create_problem_from_design
from choicezoo.parameters.nest_identification import NestJacobian, combine_qr_factors
from choicezoo.parameters.spec import ParameterDict
from choicezoo.partitions.encoding import (
    ColumnMoments,
    concatenate_partitions,
    find_identified_columns_from_moments,
    select_tasks_covering_levels,
    validate_partitioned_formula,
)
from choicezoo.partitions.parquet_files import ParquetFiles
from choicezoo.partitions.weights import rescale_weights, resolve_weight_type
from choicezoo.problem.covariance import (
    StandardErrorKind,
    compute_mean_variance,
    compute_sandwich_factor,
    select_survey_se_kind,
    validate_se_kind,
)
from choicezoo.results.estimate import Estimate
from choicezoo.results.partitioned import PartitionedEstimate
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics
from choicezoo.utils.executors import ExecutorLike, use_executor, validate_executor
from choicezoo.utils.labels import format_values
from choicezoo.utils.typing import FloatArray
from choicezoo.utils.warnings import ConvergenceWarning, SeparationWarning, issue_warning

SAMPLE_ROW_COUNT = 200_000  # the expected size of the sample, in rows of the long format
# In units of utility. Under separation, every Newton step adds about 1 without ever converging.
_MIN_SEPARATION_STEP = 0.1
_MIN_REPORTED_STEP_FRACTION = 0.05  # of the largest step, for a term to be named as separated
# A term's range over its root sum of squares. A rare level is below this, unlike an outlier.
_MAX_SPAN_RATIO = 100.0


class _DataSummary(NamedTuple):
    """The totals of one or more files, and a few tasks that represent their factor levels."""

    level_data: ChoiceData  # tasks that together contain every factor level
    row_count: int
    person_count: int  # persons with a nonzero weight
    weighted_task_count: int  # tasks with a nonzero weight
    total_weight: float  # on the user's scale

    @property
    def weight_scale(self) -> float:
        """The mean of the positive survey weights, or 1 for frequency weights."""
        return (
            self.total_weight / self.weighted_task_count
            if self.level_data.tasks.has_survey_weights
            else 1.0
        )


def estimate_from_files(
    files: ParquetFiles,
    model: Model,
    se: StandardErrorKind | None,
    start_count: int | None,
    executor: ExecutorLike,
    rng: np.random.Generator,
) -> PartitionedEstimate:
    """Maximize the likelihood of `model` over all `files`. See `Partitions.estimate`."""
    objective_spec = _get_objective_spec(model, start_count)
    initial_fingerprints = files.get_fingerprints()
    if se is not None:
        validate_se_kind(se)
    files = resolve_weight_type(files, validate_executor(executor))
    summary = _summarize_files(files, model, executor)

    default_se: StandardErrorKind = "hessian"
    if summary.level_data.tasks.has_survey_weights:
        default_se = select_survey_se_kind(summary.person_count, summary.weighted_task_count)
    se = se or default_se
    if se == "clustered" and summary.person_count < 2:
        raise ValueError("Clustered errors need two or more persons. Use se='robust'.")

    full_encoder, full_design = FormulaEncoder.fit_transform_all_columns(
        model.utility, summary.level_data, model.base
    )
    model._get_coords(full_design)  # rejects a nest of unknown alternatives before the next pass
    moments, sample = _compute_moments_and_sample(
        files, model, full_encoder, summary, executor, rng
    )

    column_indices = find_identified_columns_from_moments(full_encoder, full_design, moments)
    encoder, design = FixedColumnEncoder.from_columns(
        model.utility, summary.level_data, model.base, column_indices
    )
    problem = create_problem_from_design(model, summary.level_data, encoder, design)
    coef_transform = model._coefficient_options.resolve_terms(design).transform
    robust_gram = (
        moments.robust_cross_products[np.ix_(column_indices, column_indices)] / moments.total_weight
    )
    weight_scale = summary.weight_scale

    def encode_data(data: ChoiceData) -> DesignMatrix:
        file_design = encoder.transform(rescale_weights(data, weight_scale))
        # Gives every file the same coordinates.
        vars(file_design.robust_moments)["gram"] = robust_gram
        return file_design

    def create_objective(data: ChoiceData) -> FixedCoefficientObjective:
        return objective_spec.create_objective(model.create_likelihood(encode_data(data)))

    def compute_derivatives(theta: FloatArray) -> partitioned_newton.LikelihoodDerivatives:
        file_derivatives = files.map_files(
            lambda _, data: partitioned_newton.compute_likelihood_derivatives(
                create_objective(data), theta
            ),
            executor,
        )
        return partitioned_newton.sum_derivatives(file_derivatives)

    def unpack_params(theta: FloatArray) -> ParameterDict:
        coef, membership_logits, free_nest_values = pilot.unpack_parameters(theta)
        if problem.component_dim:
            coef_params = {"coef": coef_transform.to_latent_mean(coef)}
            return coef_params | pilot.membership.to_params(membership_logits)

        nest_params: ParameterDict = {}
        if objective_spec.to_nest_params is not None:
            nest_params = objective_spec.to_nest_params(
                objective_spec.nest_parameterization.to_structural_parameters(free_nest_values)
            )
        return {"coef": coef_transform.to_latent_mean(coef[0])} | nest_params

    with threadpool_limits(1), use_executor(executor):
        pilot = create_objective(sample)
        _validate_nest_identification(objective_spec, model, pilot, files, encode_data, executor)
        initial_theta, bounds, start_diagnostics = objective_spec.find_start(pilot, rng)
        optimum, last_step, pass_count = partitioned_newton.run_newton(
            compute_derivatives, initial_theta, bounds
        )

    @cache
    def compute_middle_factor(kind: StandardErrorKind) -> FloatArray:
        theta = optimum.theta
        score_products = files.map_files(
            lambda _, data: partitioned_newton.compute_score_products(
                create_objective(data), theta, kind == "clustered"
            ),
            executor,
        )
        whitened_products = (
            optimum.covariance_factor.T @ sum(score_products) @ optimum.covariance_factor
        )
        return compute_sandwich_factor(
            whitened_products, summary.person_count, kind, optimum.diagnostics
        )

    design_effect = 1.0
    if default_se != "hessian":
        design_effect = compute_mean_variance(compute_middle_factor(default_se))
    if se != "hessian":
        optimum = replace(
            optimum, covariance_factor=optimum.covariance_factor @ compute_middle_factor(se)
        )
    if files.get_fingerprints() != initial_fingerprints:
        raise RuntimeError(
            "The files changed during the estimate. Run it again when nothing is writing to them."
        )

    term_scale = np.sqrt(np.diag(robust_gram))
    max_span = _MAX_SPAN_RATIO * term_scale * np.sqrt(moments.total_weight)
    term_span = np.ptp(moments.extrema[:, column_indices], axis=0).clip(term_scale, max_span)
    utility_steps = abs(pilot.unpack_parameters(last_step)[0]).max(axis=0) * term_span
    separation_diagnostics: Diagnostics = ()
    if not problem.component_dim and pass_count != partitioned_newton.MAX_DATA_PASSES:
        separation_diagnostics = _detect_separation(design.terms, utility_steps)

    method = "maximum likelihood"
    if objective_spec.start_count:
        method = f"EM from {objective_spec.start_count} starts"
    diagnostics = start_diagnostics + separation_diagnostics
    point = optimum.to_point_estimate(
        method, unpack_params, pilot.to_likelihood_parameters(optimum.theta), diagnostics
    )
    point = (
        _sort_segments(point) if problem.component_dim else objective_spec.mark_active_bounds(point)
    )
    for diagnostic in point.diagnostics:
        category = SeparationWarning if diagnostic.name == "separation" else ConvergenceWarning
        issue_warning(str(diagnostic), category)

    # The covariance factor of `point` is already of the kind `se`.
    inner_estimate = Estimate(problem, point, "hessian")
    return PartitionedEstimate(
        inner_estimate, moments.total_weight, pass_count, se, weight_scale, design_effect
    )


def _validate_nest_identification(
    objective_spec: partitioned_newton.PartitionedObjectiveSpec,
    model: Model,
    sample_objective: FixedCoefficientObjective,
    files: ParquetFiles,
    encode_data: Callable[[ChoiceData], DesignMatrix],
    executor: ExecutorLike,
) -> None:
    """Reject nest parameters that neither the sample nor all files together identify."""
    jacobian = NestJacobian(
        model.create_likelihood,
        objective_spec.nest_parameterization,
        sample_objective.unwhitening_matrix,
    )
    sample_design = sample_objective.likelihood.design
    if objective_spec.raise_unidentified_error and len(
        jacobian.find_unidentified_parameters(sample_design)
    ):
        factors = files.map_files(
            lambda _, data: jacobian.compute_factor(encode_data(data)), executor
        )
        factor = reduce(lambda first, second: combine_qr_factors([first, second]), factors)
        objective_spec.raise_unidentified_error(jacobian.find_null_parameters(factor))


def _get_objective_spec(
    model: Any, start_count: int | None
) -> partitioned_newton.PartitionedObjectiveSpec:
    """Return the partitioned objective of `model`, or raise an error if it has none."""
    if not isinstance(model, Model):
        raise TypeError(f"estimate takes a model, such as cz.MNL(utility), not {model!r}.")

    if model._group_terms:
        raise ValueError(
            f"The group term {model._group_terms[0]} needs all the data at once. Remove it, or "
            "read a sample of the persons as a ChoiceData."
        )
    objective_spec = model._get_partitioned_objective(start_count)
    if objective_spec is None:
        raise ValueError(
            f"This {type(model).__name__} needs all the data at once. Partitions take MNL, "
            "NestedLogit, CrossNestedLogit, or LatentClass without random= and membership=. For "
            "other models, read a sample of the persons as a ChoiceData."
        )
    if start_count is not None and model.component_dim is None:
        raise ValueError("starts= is for segments, and this model has none. Omit starts=.")
    return objective_spec


def _summarize_files(files: ParquetFiles, model: Model, executor: ExecutorLike) -> _DataSummary:
    """Compute the totals and factor levels in one pass, and verify that no person is split."""

    def summarize_file(_: int, data: ChoiceData) -> tuple[_DataSummary, int]:
        validate_partitioned_formula(model.utility, data)
        tasks = data.tasks
        summary = _DataSummary(
            level_data=select_tasks_covering_levels(data, model.utility, model.base),
            row_count=len(tasks.rows),
            person_count=int(np.count_nonzero(np.bincount(tasks.person, tasks.weight))),
            weighted_task_count=int(np.count_nonzero(tasks.weight)),
            total_weight=float(tasks.weight.sum() * tasks.weight_scale),
        )
        return summary, len(tasks.persons)

    file_results = files.map_files(summarize_file, executor)
    first_summary, id_count = next(file_results)
    level_data, row_count, person_count, task_count, total_weight = first_summary
    for file_summary, file_id_count in file_results:
        row_count += file_summary.row_count
        person_count += file_summary.person_count
        id_count += file_id_count
        task_count += file_summary.weighted_task_count
        total_weight += file_summary.total_weight

        if level_data.tasks.persons.isin(file_summary.level_data.tasks.persons).any():
            # This raises, before the task ids could collide.
            files.validate_disjoint_persons(id_count, executor)
        level_data = concatenate_partitions([level_data, file_summary.level_data])
        level_data = select_tasks_covering_levels(level_data, model.utility, model.base)

    files.validate_disjoint_persons(id_count, executor)
    return _DataSummary(level_data, row_count, person_count, task_count, total_weight)


def _compute_moments_and_sample(
    files: ParquetFiles,
    model: Model,
    encoder: FormulaEncoder,
    summary: _DataSummary,
    executor: ExecutorLike,
    rng: np.random.Generator,
) -> tuple[ColumnMoments, ChoiceData]:
    """Compute the moments of all columns and draw a random sample, in one pass.

    The sampling unit is the person for a panel likelihood, and otherwise the task.
    """
    seed = int(rng.spawn(1)[0].integers(2**32))
    is_panel = model.component_dim is not None  # a person has the same component in every task
    sampling_fraction = SAMPLE_ROW_COUNT / summary.row_count
    weight_scale = summary.weight_scale

    def process_file(
        file_index: int, data: ChoiceData
    ) -> tuple[ColumnMoments, ChoiceData | None, str]:
        design = encoder.transform(rescale_weights(data, weight_scale))
        tasks = data.tasks
        error_message = ""
        if is_panel:
            validation.check_person_weights(data)
            try:
                model._validate_data(data, design)
            except ValueError as error:  # raised later, and only if every file fails this check
                error_message = str(error)

        task_unit = tasks.person if is_panel else np.arange(len(tasks.person))
        file_rng = np.random.default_rng([seed, file_index])
        is_unit_sampled = file_rng.random(task_unit[-1] + 1) < sampling_fraction
        if file_index == 0:
            is_unit_sampled[task_unit[tasks.weight.argmax()]] = True  # the sample is never empty
        is_task_sampled = is_unit_sampled[task_unit]
        sample = (
            data._select_tasks(is_task_sampled) if tasks.weight[is_task_sampled].any() else None
        )
        return ColumnMoments.from_design(design), sample, error_message

    file_results = files.map_files(process_file, executor)
    moments, first_sample, error_message = next(file_results)
    samples = [first_sample]
    for file_moments, file_sample, file_error_message in file_results:
        moments = moments.merge_moments(file_moments)
        samples.append(file_sample)
        if not file_error_message:
            error_message = ""

    if error_message:
        raise ValueError(error_message)
    return moments, concatenate_partitions([sample for sample in samples if sample is not None])


def _sort_segments(point: PointEstimate) -> PointEstimate:
    """Sort the segments by decreasing share, since the order on the sample may differ."""
    order = np.argsort(-point.params["share"])
    params, se, covariance_factor = (
        {name: value[order] for name, value in (arrays or {}).items()}
        for arrays in (point.params, point.se, point.covariance_factor)
    )
    conditional_parameters = point.conditional_parameters._replace(
        coef=point.conditional_parameters.coef[:, order],
        log_weight=point.conditional_parameters.log_weight[:, order],
    )
    return replace(
        point,
        params=params,
        se=se,
        covariance_factor=covariance_factor,
        conditional_parameters=conditional_parameters,
    )


def _detect_separation(terms: tuple[str, ...], utility_steps: FloatArray) -> Diagnostics:
    """Return a diagnostic if the coefficients still diverge after the log-likelihood has converged.

    `utility_steps` is the change in each term's utility that the last Newton step would cause.
    """
    largest_step = utility_steps.max()
    if largest_step < _MIN_SEPARATION_STEP:
        return ()

    diverging_terms = (
        terms[index]
        for index in np.argsort(-utility_steps)
        if utility_steps[index] > _MIN_REPORTED_STEP_FRACTION * largest_step
    )
    diagnostic = Diagnostic.from_failure(
        "separation",
        "Some choices are predicted perfectly, so the data do not bound the coefficients of "
        f"{format_values(diverging_terms, 8)}.",
        "Remove or merge those terms.",
    )
    return (diagnostic,)
