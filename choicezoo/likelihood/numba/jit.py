"""Numba decorators that compile and cache the kernels, and indirect calls to them from graphs."""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import cgutils
from numba.extending import intrinsic

# Numba invalidates a cached function only when the file that defines it changes, not when a callee
# does. So the cache key includes a digest of every source file in this directory.
SOURCE_DIGEST = sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` to be inlined into the kernels that call it.

    The Numba runtime is disabled, which removes reference counting, so `function` cannot allocate
    arrays. It cannot be called from Python.
    """
    return numba.njit(
        function,
        _nrt=False,
        forceinline=True,
        error_model="numpy",
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )


def jit_entry_point[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` as an entry point that releases the GIL and is cached on disk."""
    function.__qualname__ += f"_{SOURCE_DIGEST}"
    return numba.njit(function, cache=True, nogil=True, error_model="numpy")


def make_indirect_call(function: Any, *argument_types: Any) -> Any:
    """Return an intrinsic that calls the jitted `function` through a named symbol.

    The intrinsic takes one tuple of arguments, of `argument_types`. Read-only arrays, which nutpie
    supplies, are accepted without a copy.

    A direct call would copy the kernel into every layer of a PyMC model's compiled graph and
    optimize it again in each. The symbol is the same in every process, so the caller can be cached.
    """
    function.compile(argument_types)
    compiled = function.overloads[argument_types]
    return_type = compiled.signature.return_type
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)

    signature_digest = sha256(str(argument_types).encode()).hexdigest()[:12]
    symbol = f"choicezoo_{function.py_func.__qualname__}_{signature_digest}"
    binding.add_symbol(symbol, address)

    @intrinsic
    def call_symbol(typing_context: Any, arguments: Any) -> Any:
        actual_layouts = [getattr(argument, "layout", "C") for argument in arguments]
        expected_layouts = [getattr(numba_type, "layout", "C") for numba_type in argument_types]
        if actual_layouts != expected_layouts:
            return None  # Numba reports a typing error

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit_call(context, builder, symbol, return_type, argument_types, values[0])

        return return_type(arguments), generate_code

    return call_symbol


def emit_call(
    context: Any,
    builder: Any,
    symbol: str,
    return_type: Any,
    argument_types: Any,
    argument_tuple: Any,
) -> Any:
    """Emit a call to the jitted function named `symbol`, and propagate its exceptions."""
    convention = context.call_conv
    function_type = convention.get_function_type(return_type, argument_types)
    function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
    arguments = cgutils.unpack_tuple(builder, argument_tuple)

    status, result = convention.call_function(
        builder, function, return_type, argument_types, arguments
    )
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result
