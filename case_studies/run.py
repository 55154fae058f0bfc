"""Execute the case study notebooks, and print the run time of each.

By default, each notebook runs in a separate Jupyter kernel and is saved with its new outputs. With
--small, the cells run in this process on small data sets, and no file is modified.
"""

import argparse
import ast
import io
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import nbformat
import pytensor
from nbclient import NotebookClient

import choicezoo as cz

NOTEBOOK_PATHS = sorted(Path(__file__).parent.glob("*.ipynb"))

_LAPLACE_OPTIONS = {"method": "laplace", "draws": 100, "random_seed": 0}
_SHORT_NUTS_OPTIONS = {
    "chains": 2,
    "tune": 15,
    "draws": 50,
    "cores": 1,
    "nuts_sampler": "pymc",
    "nuts": {"max_treedepth": 2, "early_max_treedepth": 2},
    "random_seed": 0,
    "progressbar": False,
}

# With --small, these override the constants that each notebook defines in its cell tagged "sizes".
SMALL_OVERRIDES = {
    "1_getting_started": {"SAMPLER_OPTIONS": _LAPLACE_OPTIONS, "REPLICATE_COUNT": 100},
    "2_red_bus_blue_bus": {
        "SAMPLER_OPTIONS": _LAPLACE_OPTIONS,
        "REPLICATE_COUNT": 100,
        "TASK_COUNT": 2000,
    },
    "3_who_differs": {
        "SAMPLER_OPTIONS": _LAPLACE_OPTIONS,
        "MIXED_SAMPLER_OPTIONS": _SHORT_NUTS_OPTIONS,
        "REPLICATE_COUNT": 100,
        "HOUSEHOLD_COUNT": 15,
        "SEGMENT_COUNT": 2,
        "REFIT_COUNT": 0,
        "DRAW_COUNT": 20,
    },
    "4_multi_taste_paper": {
        "SAMPLER_OPTIONS": _SHORT_NUTS_OPTIONS,
        "ESTIMATOR_OPTIONS": {"starts": 1},
        "REPLICATE_COUNT": 100,
        "STUDY_DESIGN": {"persons": 15, "shown": 80, "attributes": 6},
        "TEMPERATURES": [0.25],
        "REFIT_COUNT": 0,
    },
    "5_film_tastes": {
        "SAMPLER_OPTIONS": _SHORT_NUTS_OPTIONS,
        "ESTIMATOR_OPTIONS": {"starts": 1},
        "REPLICATE_COUNT": 100,
        "VIEWER_COUNT": 15,
        "FILM_COUNT": 60,
        "GENRE_COUNT": 3,
        "TASTE_COUNTS": [1, 2],
    },
    "6_where_to_have_dinner": {
        "SAMPLER_OPTIONS": _SHORT_NUTS_OPTIONS,
        "REPLICATE_COUNT": 100,
        "TRIP_COUNT": 300,
        "VENUE_COUNT": 30,
        "REFIT_COUNT": 0,
    },
    "7_coming_back_for_more": {
        "SAMPLER_OPTIONS": _LAPLACE_OPTIONS,
        "REPLICATE_COUNT": 100,
        "LISTENER_COUNT": 8,
        "PLAYS_PER_LISTENER": 80,
        "INCLUDE_QUALITY": False,
        "BLOCK_COUNT": 1,
    },
}

# Formats warnings without the source path, which is a temporary file of the kernel.
_KERNEL_STARTUP_CODE = (
    "import warnings; "
    "warnings.formatwarning = lambda text, kind, *_, **__: f'{kind.__name__}: {text}\\n'"
)


def run_full(path: Path) -> None:
    """Execute a notebook and save its outputs. If a cell raises, the file is not modified."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        timeout=None,
        record_timing=False,
        coalesce_streams=True,
        extra_arguments=[f"--IPKernelApp.exec_lines={_KERNEL_STARTUP_CODE}", "--log-level=ERROR"],
    ).execute()
    nbformat.write(notebook, path)


def run_small(path: Path) -> None:
    """Execute a notebook's code cells in this process, with its `SMALL_OVERRIDES`."""
    notebook = nbformat.read(path, as_version=4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    overrides = SMALL_OVERRIDES[path.stem]
    namespace = {}

    # Compilation would take much longer than these few steps, so PyTensor interprets the graphs.
    with (
        pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""),
        warnings.catch_warnings(),
        redirect_stdout(io.StringIO()),
    ):
        # These warnings are expected with short chains and small data sets.
        warnings.simplefilter("ignore", cz.ConvergenceWarning)
        warnings.simplefilter("ignore", cz.SeparationWarning)
        warnings.simplefilter("ignore", cz.ItemPopularityWarning)
        warnings.filterwarnings("ignore", "Profit is highest at")

        for cell_number, cell in enumerate(code_cells, 1):
            label = f"{path.name}, code cell {cell_number}"
            _execute_cell(cell.source, label, namespace)
            if "sizes" in cell.metadata.get("tags", ()):
                if undefined_names := overrides.keys() - namespace.keys():
                    raise NameError(f"{label} does not define {sorted(undefined_names)}.")
                namespace |= overrides


def _execute_cell(source: str, label: str, namespace: dict[str, object]) -> None:
    """Execute `source` and, as Jupyter does, render the value of a final expression."""
    module = ast.parse(source)
    final_expression = module.body.pop() if isinstance(module.body[-1], ast.Expr) else None
    exec(compile(module, label, "exec"), namespace)
    if final_expression:
        value = eval(compile(ast.Expression(final_expression.value), label, "eval"), namespace)
        _render_value(value)


def _render_value(value: object) -> None:
    repr(value)
    for method_name in ("_repr_html_", "_repr_png_"):
        if hasattr(value, method_name):
            getattr(value, method_name)()


def main() -> None:
    paths_by_number = {path.stem.partition("_")[0]: path for path in NOTEBOOK_PATHS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "studies", nargs="*", choices=list(paths_by_number), help="study numbers (default: all)"
    )
    parser.add_argument("--small", action="store_true", help="only check that every cell runs")
    arguments = parser.parse_args()

    run_notebook = run_small if arguments.small else run_full
    for number, path in paths_by_number.items():
        if not arguments.studies or number in arguments.studies:
            start_time = time.perf_counter()
            run_notebook(path)
            print(f"{path.name:32}{time.perf_counter() - start_time:5.0f} s", flush=True)


if __name__ == "__main__":
    main()
