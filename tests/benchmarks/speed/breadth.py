"""Time the public calls on several data shapes, at a typical size and at ten times that size.

Usage: python -m tests.benchmarks.speed.breadth [SHAPE ...]

SHAPE is alternatives, terms, short, uneven, others or commands. Each cell of the output is
"seconds at 1x / seconds at 10x (additional MB at 10x)".
"""

import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

import numpy as np
import pandas as pd
import psutil

import choicezoo as cz

COLUMN_ROLES = {"choice": "chosen", "alt": "alt", "task": "task", "person": "person"}
SAMPLER_OPTIONS = {"chains": 2, "draws": 150, "tune": 100, "random_seed": 0, "progressbar": False}
# Persons, tasks per person (None for a log-normal count), alternatives and terms.
DATA_SHAPES = {
    "alternatives": (100, 8, 40, 4),
    "terms": (150, 10, 4, 40),
    "short": (1000, 2, 4, 4),
    "uneven": (150, None, 4, 4),
}


def measure_call(function):
    """Return the result of `function()`, its duration in seconds and its RSS increase in MB."""
    process = psutil.Process()
    finished = Event()
    baseline_rss = process.memory_info().rss
    max_rss_increase = 0

    def poll_memory():
        nonlocal max_rss_increase
        while not finished.wait(0.02):
            max_rss_increase = max(max_rss_increase, process.memory_info().rss - baseline_rss)

    thread = Thread(target=poll_memory, daemon=True)
    thread.start()
    start_time = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start_time
    finished.set()
    thread.join()
    return result, seconds, max_rss_increase / 1e6


def record_call(cells, scale, label, function):
    """Measure `function()`, add the measurement to `cells[label]`, and return the call's result."""
    result, seconds, megabytes = measure_call(function)
    duration = f"{seconds:.2g}" if seconds < 10 else f"{seconds:.0f}"
    if scale == 1:
        cells[label] = duration
    else:
        cells[label] += f" / {duration} ({megabytes:.0f})"
    return result


def simulate_table(person_count, tasks_per_person, alternative_count, term_count, rng):
    if tasks_per_person is None:
        tasks_per_person = np.ceil(rng.lognormal(1.5, 1.5, person_count)).astype(int)
    person = np.repeat(np.arange(person_count), tasks_per_person)
    x = rng.normal(size=(len(person), alternative_count, term_count)).round(3)
    mean_coef = np.r_[-1, np.linspace(-1, 1, term_count - 1) / np.sqrt(term_count)]
    coef = np.tile(mean_coef, (person_count, 1))
    coef[:, :3] += 0.5 * rng.normal(size=(person_count, 3))
    choices = (np.matvec(x, coef[person]) + rng.gumbel(size=x.shape[:2])).argmax(axis=1)

    task, alt = np.divmod(np.arange(len(person) * alternative_count), alternative_count)
    table = pd.DataFrame(x.reshape(-1, term_count)).add_prefix("x").rename(columns={"x0": "price"})
    table["price"] += 6
    chosen = (choices[task] == alt).astype(int)
    return table.assign(person=person[task], task=task, alt=alt, chosen=chosen)


def benchmark_choice_models(shape_name, scale, time_call, directory):
    person_count, tasks_per_person, alternative_count, term_count = DATA_SHAPES[shape_name]
    rng = np.random.default_rng(0)
    table = simulate_table(
        scale * person_count, tasks_per_person, alternative_count, term_count, rng
    )
    path = directory / "choices.csv"
    table.to_csv(path, index=False)
    utility = " + ".join(table.columns[:term_count])

    data = time_call("from_long, a CSV", lambda: cz.ChoiceData.from_long(path, **COLUMN_ROLES))
    time_call("split", lambda: data.split(random_seed=0))

    mixed_logit = cz.MixedLogit(utility, random=["price", "x1", "x2"])
    models = {
        "MNL": cz.MNL(utility),
        "NestedLogit": cz.NestedLogit(utility, {"pair": [0, 1]}),
        "LatentClass": cz.LatentClass(utility, 2),
        "MixedLogit": mixed_logit,
    }
    estimates = {
        name: time_call(f"{name}.estimate", partial(model.estimate, data, random_seed=0))
        for name, model in models.items()
    }
    time_call("hausman_mcfadden", lambda: cz.iia.hausman_mcfadden(data, utility, drop=0))
    time_call(
        "MNL.fit, Laplace", lambda: cz.MNL(utility).fit(data, method="laplace", random_seed=0)
    )
    minimal_options = SAMPLER_OPTIONS | {"draws": 10, "tune": 2}
    time_call("MixedLogit.fit, compiling", lambda: mixed_logit.fit(data, **minimal_options))
    fit = time_call("MixedLogit.fit, 2 x 150", lambda: mixed_logit.fit(data, **SAMPLER_OPTIONS))

    scenario_table = table.copy()
    scenario_table.loc[table["alt"] == 0, "price"] += 1
    calls = {
        "predict": fit.predict,
        "score, new persons": lambda: fit.score(persons="new"),
        "persons": fit.persons,
        "simulate": fit.simulate,
        "ppc": fit.ppc,
        "cross_check": lambda: fit.cross_check(estimates["MixedLogit"]),
        "loo by task": lambda: fit.loo(refits=0),
        "loo by person": lambda: fit.loo("person", refits=0),
        "wtp": lambda: fit.wtp("price"),
        "importance": fit.importance,
        "elasticities": lambda: fit.elasticities("price"),
        "scenario": lambda: fit.scenario(cz.ChoiceData.from_long(scenario_table, **COLUMN_ROLES)),
        "demand": lambda: fit.demand(0, price="price", cost=3),
        "save": lambda: fit.save(directory / "fit.nc"),
        "load": lambda: cz.load(directory / "fit.nc"),
    }
    for label, function in calls.items():
        time_call(label, function)


def benchmark_specialized_models(scale, time_call, directory):
    study = cz.datasets.multi_taste_study(persons=50 * scale, uneven=True, random_seed=1)
    model = cz.MultiTaste(study.utility, 3)
    estimate = time_call("MultiTaste.estimate", lambda: model.estimate(study.data, random_seed=0))
    time_call("taste_patterns", lambda: cz.taste_patterns(estimate).pairs())
    time_call("recommend", lambda: cz.recommend(estimate))

    nested_data = cz.datasets.nine_items(tasks=10_000 * scale, random_seed=0)
    time_call("iia.rates", lambda: cz.iia.rates(nested_data))
    time_call("iia.learn_tree", lambda: cz.iia.learn_tree(nested_data))

    trips, venues = cz.datasets.dinners(trips=2000 * scale, venues=1000, random_seed=0)
    trip_options = {"venue": "venue", "origin": ("from_lat", "from_lon"), "venues": venues}
    trip_data = time_call("from_trips", lambda: cz.ChoiceData.from_trips(trips, **trip_options))
    estimate = time_call(
        "GeographicChoice.estimate", lambda: cz.GeographicChoice().estimate(trip_data)
    )
    time_call("GeographicChoice score, full choice set", estimate.score)

    plays = cz.datasets.listening(persons=30 * scale, random_seed=0)
    event_roles = {"person": "listener", "item": "song", "time": "minute"}
    event_data = time_call("from_events", lambda: cz.ChoiceData.from_events(plays, **event_roles))
    estimate = time_call("RepeatChoice.estimate", lambda: cz.RepeatChoice().estimate(event_data))
    time_call("RepeatChoice ppc", estimate.ppc)


def benchmark_commands(scale, time_call, directory):
    def time_command(*arguments):
        command = [Path(sys.executable).with_name("choicezoo"), *map(str, arguments)]
        time_call(
            arguments[0],
            lambda: subprocess.run(command, cwd=directory, check=True, capture_output=True),
        )

    table = simulate_table(100 * scale, 8, 4, 4, np.random.default_rng(0))
    table.to_csv(directory / "choices.csv", index=False)
    role_arguments = []
    for role, column in COLUMN_ROLES.items():
        role_arguments += [f"--{role}", column]
    sampler_arguments = ["--chains", 2, "--draws", 150, "--tune", 100]
    utility = "price + x1 + x2 + x3"

    time_command("--help")
    time_command(
        "compare", "choices.csv", "--utility", utility, *role_arguments, *sampler_arguments
    )
    time_command("demo", "--persons", 10 * scale, *sampler_arguments)


def print_markdown_table(columns, shape_names):
    print("| Call |", " | ".join(shape_names), "|")
    print("|---" * (len(shape_names) + 1) + "|")
    for label in columns[shape_names[0]].index:
        print(f"| {label} |", " | ".join(columns[name][label] for name in shape_names), "|")


def main():
    warnings.simplefilter("ignore")
    jobs = {name: partial(benchmark_choice_models, name) for name in DATA_SHAPES}
    jobs |= {"others": benchmark_specialized_models, "commands": benchmark_commands}

    columns = {}
    for shape_name in sys.argv[1:] or jobs:
        cells = {}
        for scale in (1, 10):
            with TemporaryDirectory() as directory:
                jobs[shape_name](scale, partial(record_call, cells, scale), Path(directory))
        columns[shape_name] = pd.Series(cells)
        print(columns[shape_name].rename(shape_name), flush=True)

    for group in (DATA_SHAPES, ["others"], ["commands"]):
        if shape_names := [name for name in group if name in columns]:
            print_markdown_table(columns, shape_names)


if __name__ == "__main__":
    main()
