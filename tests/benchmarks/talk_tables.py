"""Held-out likelihood of the geographic and repeat models on New York trips and bread purchases.

Usage: python -m tests.benchmarks.talk_tables DATA_DIRECTORY trips|bread [posterior]

The two tables correspond to those in Andrew Tomkins's talk "When Big Data Meets Discrete Choice".
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import choicezoo as cz


def score_models(models, train, test):
    """Return the mean held-out log-likelihoods over the full choice set, and the estimates."""
    estimates = {name: model.estimate(train) for name, model in models.items()}
    mean_loglik = {
        name: estimate.score(test)["loglik"] / len(test.tasks.person)
        for name, estimate in estimates.items()
    }
    return pd.Series(mean_loglik, name="loglik"), estimates


def compare_geographic_models(data_directory):
    """Print the table for the trips, and return the model and data for the optional posterior."""
    venues = pd.read_csv(data_directory / "nyc_food_venues.csv")
    data = cz.ChoiceData.from_trips(
        data_directory / "nyc_food_trips.csv",
        venue="venue",
        origin=("origin_lat", "origin_lon"),
        venues=venues,
    )
    curve_types = {
        "distance": ("bucketed", None),
        "rank": (None, "bucketed"),
        "log-normal": ("lognormal", "lognormal"),
        "bucketed": ("bucketed", "bucketed"),
    }
    models = {
        name: cz.GeographicChoice(distance=distance, rank=rank, quality=False)
        for name, (distance, rank) in curve_types.items()
    }
    models["log-normal, quality"] = cz.GeographicChoice()
    models["bucketed, quality"] = cz.GeographicChoice(distance="bucketed", rank="bucketed")

    loglik, estimates = score_models(models, *data.split(random_seed=0))
    loglik = pd.concat([pd.Series({"uniform": -np.log(len(venues))}), loglik])
    likelihood_ratio = np.exp(loglik) * len(venues)
    print(pd.DataFrame({"loglik": loglik, "ratio to uniform": likelihood_ratio}).round(3))
    print(estimates["log-normal"].summary(), cz.lognormal(estimates["log-normal"]), sep="\n")

    full_data_estimate = models["bucketed, quality"].estimate(data)
    ratings = venues.set_index("venue")["rating"]
    rated_venues = cz.quality(full_data_estimate).join(ratings).dropna()
    print(f"quality_sd {full_data_estimate.params['quality_sd'].item():.2f}")
    for min_visit_count in (0, 5):
        subset = rated_venues[rated_venues["chosen"] >= min_visit_count]
        quality_correlation = subset["quality"].corr(subset["rating"], "spearman")
        visit_correlation = subset["chosen"].corr(subset["rating"], "spearman")
        print(
            f"{len(subset)} venues with {min_visit_count}+ visits: Spearman correlation of the "
            f"rating with quality {quality_correlation:.3f}, with visits {visit_correlation:.3f}"
        )
    return models["log-normal, quality"], data


def compare_repeat_models(data_directory):
    """Print the table for bread, and return the model and data for the optional posterior."""
    models = {
        "popularity": cz.MNL("np.log(popularity)"),
        "purchase count": cz.RepeatChoice(recency="flat", quality=False, time=False),
        "quality": cz.RepeatChoice(recency=None, time=False),
        "recency": cz.RepeatChoice(quality=False, time=False),
        "recency, quality": cz.RepeatChoice(time=False),
        "recency, time": cz.RepeatChoice(quality=False),
        "all three": cz.RepeatChoice(),
        "parametric recency": cz.RepeatChoice(recency="pleco", quality=False, time=False),
        "parametric, all three": cz.RepeatChoice(recency="pleco"),
    }
    data = cz.ChoiceData.from_events(
        data_directory / "grocery_bread.csv", person="user", item="item", time="minute"
    )
    print(data)

    loglik, estimates = score_models(models, *data.split())
    likelihood_ratio = np.exp(loglik - loglik["all three"])
    print(pd.DataFrame({"loglik": loglik, "ratio to all three": likelihood_ratio}).round(3))

    checks = estimates["parametric, all three"].ppc(draws=100)
    print(checks.loc[["repeat share", "lifetime", "boredom"]].round(3).to_string())
    return models["parametric, all three"], data


def main():
    comparisons = {"trips": compare_geographic_models, "bread": compare_repeat_models}
    model, data = comparisons[sys.argv[2]](Path(sys.argv[1]))

    if "posterior" in sys.argv:
        start_time = time.perf_counter()
        fit = model.fit(data, chains=2, draws=500, random_seed=0, progressbar=False)
        print(fit, f"{time.perf_counter() - start_time:.0f} s", sep="\n")
        print(fit.diagnose().to_string(), fit.cross_check(), sep="\n")


if __name__ == "__main__":
    main()
