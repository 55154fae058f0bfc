"""Validate the Python expression of one factor, and give its quoted columns unique aliases."""

import ast
import re
from numbers import Real
from typing import Any

import numpy as np
from formulaic.utils.code import sanitize_variable_names

from choicezoo.design.term_algebra import AmbiguousFormulaError

_ALIAS_PATTERN = re.compile(r"_quoted_([0-9a-f]+)_")
# A keyword of `center`, `scale` and `poly` that migrated formulas use. Term names omit it.
FIXED_STATE_KEYWORD = "fixed_state"
_FIXED_STATE_PATTERN = re.compile(rf", {FIXED_STATE_KEYWORD}=\[[^\]]*\]")
_BITWISE_OPERATORS = ast.BitAnd | ast.BitOr | ast.BitXor
_MAX_INTEGER_BITS = 1024  # the range of a float
_MAX_NUMPY_INTEGER_BITS = 64


def make_alias(column: str) -> str:
    """Return an identifier that encodes `column`, so that no two columns share one."""
    return f"_quoted_{column.encode().hex()}_"


def alias_columns(expression: str) -> tuple[str, dict[str, str]]:
    """Replace the names in backticks. Return the Python code, and the column of each alias."""
    # Formulaic finds the names. Its aliases are unique only within one expression.
    columns: dict[str, str] = {}
    code = sanitize_variable_names(expression, {}, columns, template="_formulaic_{}")

    unique_aliases = {
        alias: make_alias(column) for alias, column in columns.items() if alias != column
    }
    code = re.sub(r"\w+", lambda match: unique_aliases.get(match[0], match[0]), code)
    return code, {unique_alias: columns[alias] for alias, unique_alias in unique_aliases.items()}


def restore_columns(code: str) -> str:
    """Replace each alias with its column's name in backticks."""
    return _ALIAS_PATTERN.sub(lambda match: f"`{bytes.fromhex(match[1]).decode()}`", code)


def format_term_name(code: str) -> str:
    """Return the name of a term or a factor, from its code with or without aliases."""
    return restore_columns(_FIXED_STATE_PATTERN.sub("", code))


def validate_operators(expression: str) -> None:
    """Reject operators whose Python meaning differs from their apparent one.

    `expression` must be the original text, since normalization removes redundant parentheses.
    """
    for node in ast.walk(ast.parse(alias_columns(expression)[0], mode="eval")):
        ambiguity = _describe_ambiguity(node)
        if ambiguity:
            text = restore_columns(ast.unparse(node))
            raise AmbiguousFormulaError(f"A utility cannot contain {text!r}, since {ambiguity}")


def _describe_ambiguity(node: ast.AST) -> str | None:
    """Return the cause and the remedy if the operator at `node` is ambiguous, or else None."""
    match node:
        case ast.BinOp(left, ast.BitXor(), right) if not all(map(_is_logical, (left, right))):
            return "^ is an exclusive or inside a function. For a power, write I(x ** 2)."
        case ast.Compare(left, [_], [right]) if (
            _is_bitwise(left) and left.col_offset == node.col_offset
        ) or (_is_bitwise(right) and right.end_col_offset == node.end_col_offset):
            return (
                "& and | are applied before a comparison. Put each comparison in parentheses, as "
                "in I((time > 30) | wifi)."
            )
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right) if any(
            map(_is_constant, (left, right))
        ):
            return (
                "& and | join conditions, not constants. Write each comparison in full, as in "
                "I((stops == 1) | (stops == 2))."
            )
        case ast.BinOp(op=ast.Add() | ast.Sub()) | ast.UnaryOp(ast.USub()) if all(
            _is_boolean(child)
            for child in ast.iter_child_nodes(node)
            if isinstance(child, ast.expr)
        ):
            return (
                "comparisons add as true and false. Write 1 * (x > 0) to count one, or | for "
                "either."
            )
    return None


def _is_bitwise(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, _BITWISE_OPERATORS)


def _is_logical(node: ast.AST) -> bool:
    """Return whether `node` is a condition, or a column that may hold one."""
    return isinstance(node, ast.Name) or _is_bitwise(node) or _is_boolean(node)


def _is_boolean(node: ast.AST) -> bool:
    """Return whether `node` evaluates to the Boolean dtype. Indicator columns are integers."""
    match node:
        case ast.Compare() | ast.Constant(bool()):
            return True
        case ast.BinOp(left, ast.Mult(), right):
            return _is_boolean(left) and _is_boolean(right)
        case ast.BinOp(left, _, right) if _is_bitwise(node):
            return _is_boolean(left) or _is_boolean(right)
        case ast.Call(ast.Attribute(attr="where"), [_, *values]) | ast.Call(
            ast.Name("I") | ast.Attribute(attr="abs" | "maximum" | "minimum"), values
        ):
            return all(map(_is_boolean, values))
    return False


def _get_operands(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        return [*node.args, *(keyword.value for keyword in node.keywords)]
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


def _is_constant(node: ast.AST) -> bool:
    return not isinstance(node, ast.Name) and all(map(_is_constant, _get_operands(node)))


def validate_constants(node: ast.AST) -> None:
    """Reject constants that take unbounded time or memory to compute, such as 9 ** 9 ** 9.

    `node` must already be restricted to the permitted syntax, since parts of it are evaluated.
    """
    operands = _get_operands(node)
    for operand in operands:
        validate_constants(operand)

    is_too_large = False
    if isinstance(node, ast.BinOp) and _is_constant(node):
        is_too_large = _exceeds_float_range(node.op, *map(_evaluate_constant, operands))
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        # NumPy stores an integer beyond 64 bits as an object, with unbounded arithmetic.
        values = [_evaluate_constant(operand) for operand in operands if _is_constant(operand)]
        is_too_large = any(
            isinstance(value, int) and value.bit_length() > _MAX_NUMPY_INTEGER_BITS
            for value in values
        )

    if is_too_large:
        raise ValueError(
            f"A utility cannot contain {restore_columns(ast.unparse(node))!r}, since a constant in "
            "it is too large or is not a number. Write the constant as one number, such as 1e6."
        )


def _exceeds_float_range(operator: ast.operator, left: Any, right: Any) -> bool:
    """Return whether `operator` on the constants `left` and `right` could give a huge result."""
    if not (isinstance(left, Real) and isinstance(right, Real)):
        return not isinstance(operator, ast.Add)  # * and % expand text and lists without bound
    if not (isinstance(left, int) and isinstance(right, int)):
        return False
    if isinstance(operator, ast.Pow):
        return (left.bit_length() - 1) * right > _MAX_INTEGER_BITS
    return isinstance(operator, ast.LShift) and right > _MAX_INTEGER_BITS


def _evaluate_constant(node: ast.expr) -> Any:
    code = compile(ast.Expression(node), "<formula>", "eval")
    try:
        with np.errstate(all="ignore"):
            return eval(code, {"__builtins__": {}, "np": np, "I": lambda value: value})
    except (ArithmeticError, NameError, TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot compute the constant {ast.unparse(node)!r} in the utility: {error}. Write it "
            "as one number."
        ) from None
