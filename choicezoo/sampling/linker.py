"""A PyTensor linker whose function releases the GIL and is reproducible across cache states.

Numba copies each Op's function into its callers as a weak symbol and optimizes it again, so under
PyTensor's fast math the copies round differently. The JIT binds a weak symbol to the first copy
that the process loaded, which depends on what it has compiled. With this linker, the graph calls
private copies, so a cold and a warm cache give bitwise identical results.
"""

from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import pytensor
from llvmlite import binding
from numba.extending import intrinsic
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key, numba_njit
from pytensor.link.numba.linker import NumbaLinker

from choicezoo.likelihood.numba.jit import SOURCE_DIGEST, emit_call

_WRAPPER_SOURCE = "def run_graph(*arguments): return call_private_copy(arguments)"
_CACHE_VERSION = sha256(SOURCE_DIGEST.encode() + Path(__file__).read_bytes()).hexdigest()[:12]


class SamplerLinker(NumbaLinker):
    """A Numba linker that wraps a private copy of the graph in a cached `nogil` function."""

    def fgraph_convert(self, fgraph: Any, **options: Any) -> tuple[Any, str | None]:
        return numba_funcify_and_cache_key(fgraph, **options)

    def jit_compile(self, function_and_key: tuple[Any, str | None]) -> Any:
        function, cache_key = function_and_key
        if cache_key is not None:
            cache_key = f"{cache_key}_choicezoo_{_CACHE_VERSION}_{pytensor.config.numba__fastmath}"

        namespace = {"__name__": __name__, "call_private_copy": _make_private_call(function)}
        wrapper = compile_numba_function_src(
            _WRAPPER_SOURCE, "run_graph", namespace, cache_key=cache_key
        )
        is_cached = cache_key is not None and pytensor.config.numba__cache
        return numba_njit(wrapper, final_function=True, cache=is_cached, nogil=True)


def _make_private_call(function: Any) -> Any:
    """Return an intrinsic that calls a copy of the jitted `function` with a tuple of arguments."""

    @intrinsic
    def call_private_copy(typing_context: Any, arguments: Any) -> Any:
        argument_types = tuple(arguments)
        function.compile(argument_types)
        compiled = function.overloads[argument_types]
        return_type = compiled.signature.return_type

        def generate_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            module = binding.parse_assembly(function.inspect_llvm(argument_types))
            entry_function = module.get_function(compiled.fndesc.llvm_func_name)
            suffix = uuid4().hex
            for definition in module.functions:
                # Numba's optimizer recognizes its reference counting functions by name.
                if not definition.is_declaration and not definition.name.startswith("NRT_"):
                    # The JIT also binds other modules' weak symbols to internal ones, whose calling
                    # convention LLVM may have changed. So each copy needs a unique name.
                    definition.name = f"{definition.name}_{suffix}"
                    definition.linkage = "internal"

            entry_function.linkage = "external"
            symbol = entry_function.name
            context.active_code_library.add_llvm_module(module)
            return emit_call(context, builder, symbol, return_type, argument_types, values[0])

        return return_type(arguments), generate_call

    return call_private_copy
