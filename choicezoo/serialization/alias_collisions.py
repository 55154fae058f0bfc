"""List the possible interpretations of a format 1 or 2 formula whose column aliases collided.

Those formats fitted one transform state for `scale(`cost ($)`)` and `scale(`cost (%)`)`, from
whichever call came first under the hash seed. A candidate passes that state to the other calls with
`fixed_state=`.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from formulaic.parser.types import Factor, Term
from formulaic.utils.code import format_expr, sanitize_variable_names

from choicezoo.design import formula
from choicezoo.design.expressions import FIXED_STATE_KEYWORD, alias_columns, restore_columns

type TransformStates = dict[str, dict[str, Any]]  # by aliased call


def find_colliding_calls(terms: Iterable[Term]) -> list[list[str]]:
    """Return each group of aliased calls that shared one state."""
    calls_by_key: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for term in terms:
        for factor in term.factors:
            for call in map(format_expr, _parse_factor(factor)[1]):
                previous_key = sanitize_variable_names(restore_columns(call), {}, {})
                calls_by_key[format_expr(previous_key)][call] = None
    return [list(calls) for calls in calls_by_key.values() if len(calls) > 1]


def iter_state_candidates(terms: Sequence[Term], states: TransformStates) -> Iterator[list[Term]]:
    """Yield `terms` once for each choice of the call that came first in each group."""
    groups = find_colliding_calls(terms)
    for first_calls in product(*groups):
        fixed_states = {
            call: states[first_call]
            for group, first_call in zip(groups, first_calls, strict=True)
            for call in group
            if call != first_call
        }
        yield [Term(_fix_states(factor, fixed_states) for factor in term.factors) for term in terms]


def _parse_factor(factor: Factor) -> tuple[ast.AST | None, list[ast.Call]]:
    """Return the AST of a factor's aliased code, or None, and its calls to stateful transforms."""
    if factor.eval_method is not Factor.EvalMethod.PYTHON:
        return None, []
    tree = ast.parse(alias_columns(factor.expr)[0], mode="eval")
    return tree, formula.find_stateful_calls(tree)


def _fix_states(factor: Factor, states: TransformStates) -> Factor:
    """Return `factor` with `fixed_state=` added to each call that has an entry in `states`."""
    tree, calls = _parse_factor(factor)
    if tree is None:
        return factor

    # Look up all states first, since modifying a nested call changes the key of the outer one.
    call_states = [(call, states.get(format_expr(call))) for call in calls]
    for call, state in call_states:
        if state is not None:
            state_items = [(name, _to_literal(value)) for name, value in state.items()]
            state_node = ast.parse(repr(state_items), mode="eval").body
            call.keywords.append(ast.keyword(FIXED_STATE_KEYWORD, state_node))
    return Factor(restore_columns(ast.unparse(tree)), eval_method="python")


def _to_literal(value: Any) -> float | tuple[float, ...] | None:
    """Convert a value of a transform state to built-in types whose repr is a Python literal."""
    if isinstance(value, dict):  # `poly` keys its coefficients by degree
        return tuple(float(value[degree]) for degree in sorted(value))
    return None if value is None else float(value)
