"""Raise each person's marginal likelihood to the power of their survey weight.

Weighting the likelihood conditional on the individual-level coefficients would overstate the
information in a person's choices, and create spurious heterogeneity. So `choice` counts each person
once, which keeps the draws of their coefficients exact, and a potential adds (weight - 1) times
their marginal log-likelihood.

Over segments and tastes that is an exact sum. Over random coefficients it is simulated, with a few
fixed draws from the person's approximate posterior. The factors (weight - 1) average 0 over
the tasks, so the simulation bias that persons have in common largely cancels.
"""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type, grad_not_implemented
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.likelihood.numba.buffer import serialize_packed_design
from choicezoo.likelihood.numba.ops import (
    KERNEL_VERSION,
    Tensor,
    cast_to_float64,
    get_numba_types,
    make_gradient_call,
    make_shared_variable,
    run_gradient,
    validate_first_order,
)


class SimulatedPersons(NamedTuple):
    """Importance draws of every person's coefficients, as functions of the population."""

    coef: Tensor  # (draw, person, component, term)
    log_weight: Tensor  # (draw, person)
    draw_count: int


def declare_survey_weights(
    likelihood: Likelihood, parameters: LikelihoodParameters, simulated: SimulatedPersons | None
) -> None:
    """Add the potential `survey_weights` to the current model.

    `parameters` holds the tensors that `choice` reads. `simulated` is None if the coefficients are
    not random.
    """
    design = likelihood.design
    person_count = likelihood.group_count
    coef, log_weight, structural_parameters = map(pt.as_tensor, parameters)
    if simulated is None:
        coef = pt.broadcast_to(coef, (person_count, *tuple(coef.shape)[1:]))
        simulated = SimulatedPersons(coef[None], 0.0, 1)

    # Replicate the data, so that each pair (draw, person) is a separate person for the kernel.
    draw_count = simulated.draw_count
    task_indices = np.tile(np.arange(len(design.person)), draw_count)
    person_indices = (person_count * np.arange(draw_count)[:, None] + design.person).ravel()
    replicated_likelihood = likelihood.with_design(
        design.select_tasks(task_indices, person_indices, design.weight[task_indices])
    )

    log_weight = pt.broadcast_to(log_weight, (draw_count, person_count, log_weight.shape[1]))
    conditional_loglik = _PersonLogLikelihood()(
        pt.join_dims(simulated.coef, 0, 2),
        pt.join_dims(log_weight, 0, 2),
        structural_parameters,
        pytensor.shared(serialize_packed_design(replicated_likelihood.packed), borrow=True),
    )[0].reshape((draw_count, person_count))
    marginal_loglik = pt.logsumexp(conditional_loglik + simulated.log_weight, axis=0)

    person_weight = likelihood.group_weight
    excess_weight = np.where(person_weight > 0, person_weight - 1, 0)
    pm.Potential("survey_weights", (make_shared_variable(excess_weight) * marginal_loglik).sum())


class _PersonLogLikelihood(Op):
    """Each person's log-likelihood, with its gradients for the coefficients and the log weights.

    The inputs are those of `LogLikelihoodOp`, but the coefficients and the log weights must have a
    row for each person.
    """

    __props__ = ()

    def make_node(self, *inputs: Tensor) -> Apply:
        inputs = (*cast_to_float64(inputs[:3]), *inputs[3:])
        return Apply(self, list(inputs), [pt.dvector(), *(value.type() for value in inputs[:2])])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        for output, value in zip(outputs, run_gradient(inputs, 1)[:3], strict=True):
            output[0] = value

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index < 3] * 3 for index in range(4)]

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        validate_first_order(cotangents)
        _, coef_gradient, log_weight_gradient = outputs
        cotangent = cotangents[0][:, None]
        return [
            cotangent[:, None] * coef_gradient,
            cotangent * log_weight_gradient,
            grad_not_implemented(self, 2, inputs[2]),
            disconnected_type(),
        ]


@register_funcify_default_op_cache_key(_PersonLogLikelihood)
def _compile_person_log_likelihood(op: Op, node: Apply, **_: Any) -> tuple[Any, int]:
    call_gradient = make_gradient_call(get_numba_types(node.inputs))

    @numba_njit
    def compute_loglik(coef: Any, log_weight: Any, structural_parameters: Any, packed: Any) -> Any:
        return call_gradient(coef, log_weight, structural_parameters, packed)[:3]

    return compute_loglik, KERNEL_VERSION
