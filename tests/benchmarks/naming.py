"""Count how far a checkout follows the naming and docstring conventions.

Usage: python -m tests.benchmarks.naming CHECKOUT

A function counts as a verb and a noun if its name has two or more words, the first of which is in
VERBS, which includes the conventional prefixes `as`, `from`, `to` and `with`. Special methods and
properties are not counted.
"""

import ast
import importlib
import inspect
import json
import runpy
import sys
from pathlib import Path

from numpydoc.docscrape import NumpyDocString

VERBS = """
abbreviate accept add adjust aggregate alias align allocate annotate append apply approximate are as
assess assign average backpropagate backtrack bind broadcast build cache call can cast center check
choose classify clip cluster coerce collect combine compare compile complete compute concatenate
condition confirm connect continue convert copy count create crosses declare decode decompose
deduplicate describe deserialize detect diagnose discount do draw embed emit encode ensure estimate
evaluate exceeds expand exponentiate extend extract factorize fill finalize find fit fix flatten
format from funcify fuse gather generate get grade group has increase index infer insert integrate
invert is issue iter jit join label limit list load locate log make map mark match matches maximize
may measure merge migrate minimize mix multiply need needs negate normalize open pack pad parse
perturb predict prepare print process project query quote raise rank read reassign record refine
refit reflect register reissue reject relabel remove render renumber reorder repair replace
replicate require requires rescale resolve restore retain reweight run sample scan scatter score
screen search sel select serialize set shade should simulate slice smooth solve sort split stack
standardize start store submit subtract suggests sum summarize switch tabulate take thin to
transform translate transpose trim try unpack update use validate visit warn weight whiten widen
with wrap write
""".split()  # noqa: SIM905
VAGUE_NAMES = {"own", "each", "at", "found", "kept", "some", "given", "held", "whole"}


def parse_file(path):
    if path.suffix == ".py":
        return ast.parse(path.read_text(encoding="utf-8"))
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ast.parse("\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code"))


def iter_nodes(paths):
    for path in paths:
        yield from ast.walk(parse_file(path))


def get_bound_name(node):
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, ast.arg):
        return node.arg
    return node.name if isinstance(node, ast.FunctionDef) else None


def is_counted_function(node):
    if not isinstance(node, ast.FunctionDef) or node.name.endswith("_"):
        return False
    return not any("property" in ast.unparse(decorator) for decorator in node.decorator_list)


def is_verb_and_noun(name):
    words = name.strip("_").split("_")
    return len(words) > 1 and words[0] in VERBS


def list_public_callables(checkout):
    """Return the exported functions and classes of `checkout`, and their documented methods."""
    sys.path.insert(0, str(checkout))
    package = importlib.import_module("choicezoo")
    sphinx_config = runpy.run_path(checkout / "docs/conf.py")
    internal_names = sphinx_config.get("INTERNAL_MEMBERS") or sphinx_config["INTERNAL"].split()

    exports = [getattr(package, name) for name in package.__all__]
    for module in filter(inspect.ismodule, list(exports)):
        exports += [getattr(module, name) for name in module.__all__]
    methods = [
        getattr(method, "__func__", method)
        for cls in filter(inspect.isclass, exports)
        for name, method in inspect.getmembers(cls, callable)
        if name[0] != "_" and name not in internal_names
    ]
    return {
        member
        for member in [*filter(callable, exports), *methods]
        if getattr(member, "__module__", "").startswith("choicezoo")
    }


def get_parameter_names(member):
    """Return the names of the parameters, or none for a constructor from another library."""
    if inspect.isclass(member) and not getattr(member.__init__, "__module__", "").startswith(
        "choicezoo"
    ):
        return set()
    return set(inspect.signature(member).parameters) - {"self", "cls"}


def has_documented_parameters(member):
    """Return whether the docstring lists every parameter. A class may list them as attributes."""
    docstring = NumpyDocString(inspect.getdoc(member) or "")
    entries = docstring["Parameters"] + docstring["Attributes"]
    documented_names = {name.strip(" *") for entry in entries for name in entry.name.split(",")}
    return get_parameter_names(member) <= documented_names


def main(checkout):
    source_paths = sorted(checkout.glob("choicezoo/**/*.py"))
    other_paths = [*checkout.glob("tests/**/*.py"), *checkout.glob("case_studies/*.*py*")]
    public_callables = list_public_callables(checkout)

    public_names = {member.__name__ for member in public_callables}
    function_names = [node.name for node in iter_nodes(source_paths) if is_counted_function(node)]
    internal_names = [name for name in function_names if name not in public_names]
    for label, names in (("All", function_names), ("Non-public", internal_names)):
        print(f"{label} functions that are a verb and a noun:", end=" ")
        print(f"{sum(map(is_verb_and_noun, names))} of {len(names)}")

    bound_names = map(get_bound_name, iter_nodes(source_paths + other_paths))
    print("Bindings of vague names:", sum(name in VAGUE_NAMES for name in bound_names))

    with_parameters = list(filter(get_parameter_names, public_callables))
    documented_count = sum(map(has_documented_parameters, with_parameters))
    print(f"Public callables with documented parameters: {documented_count} of", end=" ")
    print(len(with_parameters))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
