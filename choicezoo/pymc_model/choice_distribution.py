"""Declare the observed variable `choice` and its log-probability.

Its values are indices into the coordinate `alt`, or 1 and 0 for binary choices. If tasks are
independent given the model's variables, it has a value and a log-probability for each task. If a
person's segment or tastes are marginalized out, it has a row for each person, padded with -1, and a
log-probability for each person. A ranked or best-worst response has a value for each stage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.abstract import _logprob
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Constant, Op, node_rewriter
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key
from pytensor.raise_op import Assert
from pytensor.tensor.math import Sum
from pytensor.tensor.rewriting.basic import register_canonicalize

from choicezoo.data.responses import is_malformed_response
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.likelihood.catalog.factored import FactoredLikelihood, FactoredParameters
from choicezoo.likelihood.catalog.layout import create_catalog_design
from choicezoo.likelihood.catalog.ops import FactoredLogLikelihoodOp, make_data_inputs
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.likelihood.numba.buffer import serialize_packed_design
from choicezoo.likelihood.numba.ops import LogLikelihoodOp, Tensor, make_object_mode_call
from choicezoo.likelihood.numba.parallel import count_chunks
from choicezoo.pymc_model.random_variable import PythonRandomVariable
from choicezoo.utils.ragged import offsets_to_group_indices
from choicezoo.utils.typing import BoolArray, IntArray

_MIN_CATALOG_ITEMS = 50  # with fewer, a mixed logit gains too little to compile another kernel


@dataclass(frozen=True, eq=False)
class _ResponseCodec:
    """Converts between the design's responses (task, stage) and values of `choice`.

    A response is a row index within its task. `value_mask` has the shape of `choice`, and is false
    for its padding. `is_by_person` says whether the first axis is the person, and not the task.
    """

    design: DesignMatrix
    value_mask: BoolArray
    is_by_person: bool

    def encode_responses(self, responses: IntArray) -> IntArray:
        """Return the value of `choice` that represents `responses`."""
        value = np.full(self.value_mask.shape, -1)
        codes_by_stage = [
            self.design.encode_choices(stage_responses) for stage_responses in responses.T
        ]
        value[self.value_mask] = np.transpose(codes_by_stage)[_get_stage_mask(self.design)]
        return value

    def decode_responses(self, value: IntArray) -> IntArray:
        """Return the responses that `value` represents, or raise ValueError if it is invalid."""
        design = self.design
        codes = np.asarray(value, np.int64)[self.value_mask]
        stage_mask = _get_stage_mask(design)
        task_index = offsets_to_group_indices(design.task_offsets)
        task_codes = np.full(stage_mask.shape, -1)
        task_codes[stage_mask] = codes

        if design.is_binary:
            responses = np.clip(task_codes - 1, -1, 0)
        else:
            rows_by_stage = [
                design.find_best_rows((design.alt == stage_codes[task_index]).astype(float))
                for stage_codes in task_codes.T
            ]
            responses = np.where(stage_mask, np.transpose(rows_by_stage), -1)

        if is_malformed_response(responses).any() or not np.array_equal(
            self.encode_responses(responses)[self.value_mask], codes
        ):
            raise ValueError("A value of 'choice' is not an available alternative of its task.")
        return responses


def _get_stage_mask(design: DesignMatrix) -> BoolArray:
    """Return whether each task's response has each stage, with shape (task, stage)."""
    is_first_stage = np.arange(design.responses.shape[1]) == 0
    return (design.responses >= 0) | is_first_stage


def declare_observed_choices(
    likelihood: Likelihood,
    parameters: LikelihoodParameters | FactoredParameters,
    thread_count: int = 1,
    temperature: float | None = None,
) -> Tensor:
    """Add `choice` to the current model.

    `parameters` holds tensors. A large likelihood's gradient uses up to `thread_count` threads.
    `FactoredParameters` need the `temperature` of their smooth maximum.
    """
    design = likelihood.design
    model = pm.modelcontext(None)
    parameters = type(parameters)(*map(pt.as_tensor, parameters))
    component_count = parameters.log_weight.type.shape[1]  # None if it is not static

    factored = None
    if isinstance(parameters, FactoredParameters):
        factored = FactoredLikelihood.from_likelihood(likelihood, temperature)
    elif likelihood.is_panel and component_count == 1 and _has_catalog(likelihood):
        factored = FactoredLikelihood.from_likelihood(likelihood, temperature)
        zeros = (pt.zeros((1, len(design.terms))), pt.zeros((len(design.persons), 1)))
        parameters = FactoredParameters(zeros[0], parameters.coef[:, 0], zeros[1], *parameters[1:])

    value_mask = _get_stage_mask(design)
    dims = ["task", "stage"]
    is_by_person = likelihood.is_panel and component_count != 1
    if is_by_person:
        value_counts = np.bincount(design.person, value_mask.sum(axis=1))
        value_mask = np.arange(value_counts.max()) < value_counts[:, None]
        dims = ["person", "position"]
    elif design.later_responses is None:
        value_mask = value_mask[:, 0]
        dims = ["task"]
    for dim, size in zip(dims, value_mask.shape, strict=True):
        if dim != "person":
            model.add_coord(dim, np.arange(size))

    codec = _ResponseCodec(design, value_mask, is_by_person)
    thread_count = min(thread_count, count_chunks(likelihood.packed, component_count or 2))
    variable = _ChoiceRV(likelihood, factored, codec, thread_count).make_variable(*parameters)
    if design.chosen is None:
        return model.register_rv(variable, "choice", dims=dims, default_transform=None)
    observed = codec.encode_responses(design.responses)
    return model.register_rv(variable, "choice", observed=observed, dims=dims)


def _has_catalog(likelihood: Likelihood) -> bool:
    """Return whether the catalog kernel applies to a mixed logit on these data."""
    design = likelihood.design
    if design.unique_row_count < _MIN_CATALOG_ITEMS or likelihood.nesting is not None:
        return False
    return len(create_catalog_design(design).responses) > 0


class _ChoiceRV(PythonRandomVariable):
    """The distribution of all responses, given the fields of `LikelihoodParameters`.

    With a `factored` likelihood, the inputs are the fields of `FactoredParameters`.
    """

    name = "Choice"
    dtype = "int64"

    def __init__(
        self,
        likelihood: Likelihood,
        factored: FactoredLikelihood | None,
        codec: _ResponseCodec,
        thread_count: int,
    ) -> None:
        self.likelihood = likelihood
        self.factored = factored
        self.codec = codec
        self.shape = codec.value_mask.shape
        self.thread_count = thread_count

    def to_likelihood_parameters(self, values: Sequence[Any]) -> LikelihoodParameters:
        """Convert the numeric values of the inputs."""
        if self.factored is None:
            return LikelihoodParameters(*values)
        return self.factored.expand_parameters(FactoredParameters(*values))

    def draw_value(self, rng: np.random.Generator, *parameters: Any) -> IntArray:
        return self.codec.encode_responses(
            self.likelihood.simulate_responses(self.to_likelihood_parameters(parameters), rng)
        )


@_logprob.register(_ChoiceRV)
def _compute_choice_logp(
    op: _ChoiceRV, values: list[Tensor], rng: Any, *parameters: Tensor, **_: Any
) -> Tensor:
    [value] = values
    likelihood = op.likelihood
    data_inputs = []
    if isinstance(value, Constant):
        likelihood = likelihood.with_responses(op.codec.decode_responses(value.data))
        if op.factored is None:
            data_inputs = [pytensor.shared(serialize_packed_design(likelihood.packed), borrow=True)]
        else:
            data_inputs = make_data_inputs(op.factored.with_likelihood(likelihood))

    pointwise_op = _PointwiseLogLikelihood(likelihood, op, len(parameters))
    return pointwise_op(value, *parameters, *data_inputs)


class _PointwiseLogLikelihood(Op):
    """The log-probability of each task or person, from the value of `choice` and the parameters.

    For a constant value, the inputs end with the packed data. A sampler needs only the sum of the
    output, which a rewrite can then replace with one `LogLikelihoodOp`.
    """

    def __init__(
        self, likelihood: Likelihood, distribution: _ChoiceRV, parameter_count: int
    ) -> None:
        self.likelihood = likelihood
        self.distribution = distribution
        self.codec = distribution.codec
        self.data_index = 1 + parameter_count

    def has_packed_data(self, inputs: Sequence[Any]) -> bool:
        return len(inputs) > self.data_index

    def make_node(self, *inputs: Tensor) -> Apply:
        output = pt.tensor(dtype="float64", shape=self.codec.value_mask.shape[:1])
        return Apply(self, list(inputs), [output])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        values = inputs[1 : self.data_index]
        for variable, value in zip(node.inputs[1:], values, strict=False):
            variable.type.filter(value)  # PyMC passes a trace's values without checking shapes
        parameters = self.distribution.to_likelihood_parameters(values)

        likelihood = self.likelihood
        if not self.has_packed_data(inputs):
            likelihood = likelihood.with_responses(self.codec.decode_responses(inputs[0]))
        if self.codec.is_by_person:
            outputs[0][0] = likelihood.compute_gradient(parameters).loglik
        else:
            task_loglik = likelihood.compute_conditional_loglik(parameters)[
                likelihood.packed_index.task
            ]
            outputs[0][0] = likelihood.task_frequency * task_loglik

    def make_total_outputs(self, inputs: list[Tensor]) -> list[Tensor]:
        """Return the outputs of the equivalent `LogLikelihoodOp`. The first is this Op's sum."""
        if self.distribution.factored is not None:
            return FactoredLogLikelihoodOp()(*inputs[1:])
        return LogLikelihoodOp(self.distribution.thread_count)(*inputs[1:])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[1 <= index < self.data_index] for index in range(len(node.inputs))]

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        message = "'choice' has a gradient only for observed choices that all count equally."
        if not self.has_packed_data(inputs):
            raise NotImplementedError(message)

        [cotangent] = cotangents
        total_outputs = self.make_total_outputs(inputs)
        common_cotangent = Assert(message)(cotangent[0], pt.eq(cotangent, cotangent[0]).all())
        total_op = total_outputs[0].owner.op
        gradients = total_op.pullback(inputs[1:], total_outputs, [common_cotangent])
        return [disconnected_type(), *gradients]


@register_funcify_and_cache_key(_PointwiseLogLikelihood)
def _compile_pointwise_log_likelihood(op: Op, node: Apply, **_: Any) -> tuple[Any, None]:
    return make_object_mode_call(op, node), None


@register_canonicalize
@node_rewriter([Sum])
def fuse_choice_sum(fgraph: Any, node: Apply) -> list[Tensor] | None:
    """Rewrite the scalar sum of the pointwise log-likelihood as one `LogLikelihoodOp`."""
    summand_node = node.inputs[0].owner
    if not (summand_node and isinstance(summand_node.op, _PointwiseLogLikelihood)):
        return None
    if not summand_node.op.has_packed_data(summand_node.inputs) or node.outputs[0].ndim:
        return None
    return summand_node.op.make_total_outputs(summand_node.inputs)[:1]
