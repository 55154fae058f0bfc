"""The multi-taste model with item effects on real picks.

Usage: python -m tests.benchmarks.real_picks DATA_DIRECTORY COMMAND DATASET PERSONS ITEMS [ARGUMENT]

DATASET is recipes, books or movielens. The data are the first PERSONS persons and the ITEMS items
that they picked most. 10% of the items are withheld whole, and 20% of the remaining choices are
held out. Posteriors have default settings, and are kept in the directory REAL_PICKS_CACHE if that
variable is set.

seeds [COUNT]   Fit three tastes from COUNT seeds, and compare the tastes between seeds.
rivals [NAMES]  Score rival models on the held-out choices. NAMES is a comma-separated subset.
loo [NAMES]     Rank the same posteriors by PSIS-LOO.
tables [PATH]   Tables 3 to 5 of Liu and Dzyabura (2017), and Figures 2 to 5 in the directory PATH.
time [TASTES]   Time one posterior, and report its peak memory.
"""

import os
import resource
import sys
import time
import warnings
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

import choicezoo as cz
from choicezoo.parameters.taste_contrasts import correlate_contrasts

ITEM_EFFECTS = " + (1 | item)"
WITHHELD_ITEM_FRACTION = 0.1


class Study:
    """One data set, split into training choices, held-out choices and withheld items."""

    def __init__(self, directory, name, person_count, item_count):
        self.label = f"{name}_{person_count}x{item_count}"
        catalog = pd.read_csv(directory / f"{name}_items.csv")
        if name == "movielens":
            picks = pd.read_csv(directory / "movielens_ratings.csv")
            picks = picks.rename(columns={"user": "person"})[["person", "item"]]
            catalog = catalog.filter(regex="^(item|title|g_.*)$")
        else:
            picks = pd.read_csv(directory / f"{name}_picks.csv")
            catalog = catalog.drop(columns="popularity")  # a count from outside the sample

        picks = picks[picks["person"].rank(method="dense") <= person_count]
        items = picks["item"].value_counts().sort_index().nlargest(item_count).index
        catalog = catalog[catalog["item"].isin(items)]
        catalog = catalog.rename(
            columns=lambda column: column if column in ("item", "title") else f"x_{column}"
        )
        self.utility = "columns('x_*')"
        data = cz.ChoiceData.from_picks(
            picks[picks["item"].isin(items)], person="person", item="item", items=catalog
        )

        is_withheld = np.random.default_rng(0).random(len(data.tasks.alts)) < WITHHELD_ITEM_FRACTION
        self.withheld = data.with_items(is_withheld)
        self.train, self.test = data.with_items(~is_withheld).split(test=0.2, random_seed=0)

    def fit_model(self, name, model, seed=0):
        """Return the default posterior of `model`, and print its run time and diagnostics."""
        cache = os.environ.get("REAL_PICKS_CACHE")
        path = cache and Path(cache, f"{self.label}_{name}_{seed}.nc")
        if path and path.exists():
            return cz.load(path)

        start_time = time.perf_counter()
        fit = model.fit(self.train, random_seed=seed, progressbar=False)
        seconds = time.perf_counter() - start_time
        summary = fit.summary()
        print(
            f"{name}, seed {seed}: {seconds:.0f} s, converged {fit.converged}, "
            f"{len(fit.modes)} mode(s), R-hat median {summary['r_hat'].median():.3f} and maximum "
            f"{summary['r_hat'].max():.3f}, minimum bulk ESS {summary['ess_bulk'].min():.0f} "
            f"({summary['ess_bulk'].idxmin()}), "
            f"{fit.idata['sample_stats']['n_steps'].mean().item():.0f} steps per draw",
            flush=True,
        )
        if path:
            fit.save(path)
        return fit

    def create_model(self, taste_count):
        return cz.MultiTaste(self.utility + ITEM_EFFECTS, taste_count)

    def iter_rivals(self, names):
        """Yield the name and the result of the multi-taste posterior and of each of `names`."""
        utility = self.utility + ITEM_EFFECTS
        models = {
            "mixed": cz.MixedLogit(utility),
            "correlated": cz.MixedLogit(utility, correlated=True),
            "tastes1": self.create_model(1),
            "paper": cz.MultiTaste(self.utility, 3),
        }
        estimators = {"imml": self.create_model(3), "paper_imml": models["paper"]}
        yield "tastes3", self.fit_model("tastes3", self.create_model(3))
        for name in names.split(",") if names else [*models, *estimators]:
            if name in models:
                yield name, self.fit_model(name, models[name])
            else:
                yield name, estimators[name].estimate(self.train, random_seed=0)


def compare_seeds(study, seed_count="3"):
    coef_by_seed = []
    for seed in range(int(seed_count)):
        fit = study.fit_model("tastes3", study.create_model(3), seed)
        coef_by_seed.append(fit.select_mode(1).idata["posterior"]["coef"].mean(("chain", "draw")))
        print(fit.cross_check(), flush=True)

    for first, second in combinations(range(len(coef_by_seed)), 2):
        correlation = correlate_contrasts(
            fit._problem.design, coef_by_seed[first].to_numpy(), coef_by_seed[second].to_numpy()
        )
        matched = correlation[linear_sum_assignment(correlation, maximize=True)]
        print(f"Seeds {first} and {second}: the matched tastes correlate at {matched.round(3)}")
    print(cz.taste_patterns(fit, titles="title"))


def compare_rivals(study, names=""):
    """Print each model's held-out log-likelihood. Differences have errors clustered by person."""
    reference = {}
    for name, result in study.iter_rivals(names):
        cells = []
        for label, data in {"held out": study.test, "withheld items": study.withheld}.items():
            table = result.predict(data)
            probability = table["probability"].where(table["picked"] == 1, 1 - table["probability"])
            loglik = np.log(probability).groupby(table["person"]).sum()
            difference = loglik - reference.setdefault(label, loglik)
            error = difference.std() * np.sqrt(len(difference))
            cells.append(f"{label} {loglik.sum():.0f} ({difference.sum():+.0f}, se {error:.0f})")
        print(f"{name}: {', '.join(cells)}", flush=True)


def compare_by_loo(study, names="mixed,correlated"):
    for name, fit in study.iter_rivals(names):
        loo = fit.loo(refits=0)
        if name == "tastes3":
            reference = loo.elpd_i
        difference = (loo.elpd_i - reference).to_numpy()
        print(
            f"{name}: elpd {loo.elpd:.0f} ({difference.sum():+.0f}, se "
            f"{difference.std() * np.sqrt(len(difference)):.0f}), p {loo.p:.0f}, "
            f"{(loo.pareto_k > loo.good_k).sum().item()} high Pareto k",
            flush=True,
        )


def print_paper_tables(study, output_directory="."):
    utility = study.utility + ITEM_EFFECTS
    models = {
        "null": cz.Null(),
        "logit": cz.MNL(utility),
        "cluster + logit": cz.ClusterLogit(study.utility),
        "mixed logit": study.create_model(1),
        **{f"IMML, K = {count}": study.create_model(count) for count in range(2, 7)},
    }
    estimates = {}
    scores = {}
    for name, model in models.items():
        start_time = time.perf_counter()
        estimates[name] = model.estimate(study.train, random_seed=0)
        seconds = time.perf_counter() - start_time
        scores[name] = {**estimates[name].score(study.test), "seconds": seconds}
        print(name, scores[name], estimates[name].notes, file=sys.stderr, flush=True)
    print(f"Table 3\n{pd.DataFrame(scores).T.round(4).to_string()}")

    coef = estimates["IMML, K = 4"].params["coef"].to_pandas().T
    coef["mixed logit"] = estimates["mixed logit"].params["coef"][0].to_pandas()
    attributes = coef.drop("Intercept")
    rankings = {
        name: column.sort_values(ascending=False).index for name, column in attributes.items()
    }
    ranks = [*range(10), *range(len(attributes) - 10, len(attributes))]
    print(f"\nTable 4\n{pd.DataFrame(rankings).iloc[ranks].to_string()}")
    print(f"\nTable 5\n{attributes.filter(regex='^x_butter$', axis=0).round(2).to_string()}")

    patterns = cz.taste_patterns(estimates["IMML, K = 4"], titles="title")
    print(patterns)
    plots = (cz.plot.per_person, cz.plot.holders, cz.plot.pairs, cz.plot.triples)
    for number, plot in enumerate(plots, 2):
        plot(patterns).savefig(Path(output_directory, f"figure_{number}.png"))


def time_posterior(study, taste_count="4"):
    study.fit_model(f"tastes{taste_count}", study.create_model(int(taste_count)))
    print(f"Maximum RSS: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


def main():
    warnings.simplefilter("ignore", cz.ConvergenceWarning)  # `fit_model` prints the diagnostics
    warnings.simplefilter("ignore", cz.ItemPopularityWarning)
    directory, command, name, person_count, item_count, *arguments = sys.argv[1:]
    study = Study(Path(directory), name, int(person_count), int(item_count))
    print(repr(study.train), flush=True)
    commands = {
        "seeds": compare_seeds,
        "rivals": compare_rivals,
        "loo": compare_by_loo,
        "tables": print_paper_tables,
        "time": time_posterior,
    }
    commands[command](study, *arguments)


if __name__ == "__main__":
    main()
