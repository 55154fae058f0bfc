"""Compare models of which films each MovieLens user rated.

Usage: python -m tests.benchmarks.movielens DATA_DIRECTORY posteriors|estimates [PERSONS]

`posteriors` ranks four models by PSIS-LOO. `estimates` computes the held-out scores of Table 3 of
Liu and Dzyabura (2017) on these data. The data are the 1,000 most-rated films of MovieLens
ml-latest-small (Harper and Konstan 2015).
"""

import sys
import time
from pathlib import Path

import pandas as pd

import choicezoo as cz

UTILITY = "columns('g_*')"


def compare_posteriors(data):
    models = {
        "mnl": cz.MNL(UTILITY),
        "mixed": cz.MixedLogit(UTILITY),
        "latent class": cz.LatentClass(UTILITY, segments=3),
        "multi-taste": cz.MultiTaste(UTILITY, tastes=3),
    }
    fits = {}
    for name, model in models.items():
        start_time = time.perf_counter()
        fit = model.fit(data, random_seed=0, progressbar=False)
        fits[name] = fit
        print(f"\n{name}: {fit} in {time.perf_counter() - start_time:.0f} s")

        check = fit.cross_check()
        if "z" in check.table:
            print(f"{check.verdict} Maximum |z|: {check.table['z'].abs().max():.2f}.", flush=True)
        else:
            print(check, flush=True)

    multi_taste_fit = fits["multi-taste"]
    print(multi_taste_fit.idata["posterior"]["coef"].mean(("chain", "draw")).to_pandas().T.round(2))
    print(multi_taste_fit.summary().filter(like="share", axis=0))

    start_time = time.perf_counter()
    print(cz.compare(fits).round(1).to_string())
    print(f"LOO took {time.perf_counter() - start_time:.0f} s")


def compare_estimates(data):
    train, test = data.split(random_seed=0)
    models = {
        "null": (cz.Null(), {}),
        "logit": (cz.MNL(UTILITY), {}),
        "mixed logit": (cz.MixedLogit(UTILITY), {}),
        "cluster + logit": (cz.ClusterLogit(UTILITY), {}),
        "latent class, 4": (cz.LatentClass(UTILITY, 4), {}),
    }
    for method in ("imml", "laplace"):
        for taste_count in range(2, 7):
            model = cz.MultiTaste(UTILITY, taste_count)
            models[f"{method}, K = {taste_count}"] = model, {"method": method}

    rows = {}
    for name, (model, options) in models.items():
        start_time = time.perf_counter()
        estimate = model.estimate(train, random_seed=0, **options)
        rows[name] = {"seconds": time.perf_counter() - start_time, **estimate.score(test)}
        print(name, rows[name], file=sys.stderr, flush=True)
    print(pd.DataFrame(rows).T.round(4).to_string())


def main():
    data_directory = Path(sys.argv[1])
    compare_models = {"posteriors": compare_posteriors, "estimates": compare_estimates}[sys.argv[2]]
    ratings = pd.read_csv(data_directory / "movielens_ratings.csv")
    films = pd.read_csv(data_directory / "movielens_items.csv")
    if len(sys.argv) > 3:
        ratings = ratings[ratings["user"].rank(method="dense") <= int(sys.argv[3])]

    positive_responses = ratings[["user", "item"]]
    data = cz.ChoiceData.from_picks(positive_responses, person="user", item="item", items=films)
    print(data)
    compare_models(data)


if __name__ == "__main__":
    main()
