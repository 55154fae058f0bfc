"""Reproduce Tables 2 and 7 of Liu and Dzyabura (2017), and print them with the published values.

Usage: python -m tests.benchmarks.paper_tables [RUNS]

Each cell is the mean (standard deviation) over the replications.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import choicezoo as cz
from choicezoo.posterior.label_switching import match_components
from tests.benchmarks.recovery import compute_recovery_metrics

SCORE_NAMES = ["loglik", "accuracy", "precision", "recall", "f1"]
TERMS = ["Intercept", *(f"x{index}" for index in range(1, 7))]
# The published values, as "means | standard deviations".
TABLE_2 = {
    "IMML": "-2021.34 .8947 .86 .6457 .7278 | 122.2 .0102 .0258 .0307 .0282",
    "logit": "-2587.95 .8028 .6759 .2647 .379 | 125.11 .0106 .0354 .0367 .0389",
    "cluster + logit": "-2567.36 .8062 .6434 .338 .4408 | 139.98 .0134 .0362 .0615 .0573",
    "latent class": "-2275.42 .8301 .7636 .3752 .489 | 126.93 .0081 .0344 .0269 .0278",
    "mixed logit": "-2426.14 .8173 .6798 .4082 .4874 | 117.89 .0084 .0251 .0249 .024",
}
TABLE_7 = {
    "logit": "-3.61 1.12 1.11 1.11 1.1 1.12 1.13 | .09 .09 .08 .08 .08 .1 .09",
    "mixed logit": "-3.9 1.22 1.18 1.17 1.19 1.19 1.21 | .1 .12 .11 .13 .11 .13 .13",
    "cluster + logit 1": "-3.53 1.08 1.07 1.06 1.07 1.25 1.32 | .45 .26 .19 .21 .2 .27 .34",
    "cluster + logit 2": "-3.47 1.04 1.09 1.24 1.23 .94 1.09 | .5 .26 .27 .34 .34 1.58 .37",
    "cluster + logit 3": "-3.54 1.3 1.24 1.1 1.08 1.09 1.02 | .44 .36 .26 .27 .25 .26 .26",
    "latent class 1": "-4.13 1.88 1.84 1.86 1.86 .07 .08 | .33 .19 .32 .24 .26 .36 .36",
    "latent class 2": "-4.11 .05 .03 1.89 1.87 1.86 1.86 | .18 .3 .27 .18 .18 .22 .26",
    "latent class 3": "-4.07 1.84 1.84 .06 .07 1.82 1.84 | .19 .28 .27 .29 .33 .24 .24",
    "IMML 1": "-8.48 5.11 5.11 .19 .23 -.04 -.03 | 4.46 1.34 1.28 2.78 2.76 1.5 1.42",
    "IMML 2": "-8.67 -.03 -.08 5.38 5.39 .09 .07 | 6.62 .79 .68 2.16 2.31 2.03 1.97",
    "IMML 3": "-8.31 -.06 -.07 -.15 -.17 5.3 5.31 | 3.91 .91 .93 .53 .61 1.59 1.59",
}


def run_replication(seed):
    """Return the held-out scores, the coefficients and the other metrics of one replication."""
    warnings.simplefilter("ignore", cz.ConvergenceWarning)  # counted in the "warned" metrics
    study = cz.datasets.multi_taste_study(random_seed=seed)
    train, test = study.data.split(random_seed=seed)
    models = {
        "IMML": cz.MultiTaste(study.utility, 3),
        "null": cz.Null(),
        "logit": cz.MNL(study.utility),
        "cluster + logit": cz.ClusterLogit(study.utility),
        "latent class": cz.LatentClass(study.utility, 3),
        "mixed logit": cz.MixedLogit(study.utility),
    }
    estimates = {name: model.estimate(train, random_seed=seed) for name, model in models.items()}
    scores = {name: estimate.score(test)[SCORE_NAMES] for name, estimate in estimates.items()}

    # Each segment corresponds to one pair of tastes, so match it to the mean of that pair.
    true_coef = study.truth["coef"].to_numpy()
    pair_means = (true_coef + np.roll(true_coef, -1, axis=0)) / 2
    segment_coef = estimates["latent class"].params["coef"]
    segment_order = match_components(segment_coef.to_numpy(), pair_means)

    coef = {name: estimates[name].params["coef"].to_pandas() for name in ("logit", "mixed logit")}
    component_tables = {
        "cluster + logit": estimates["cluster + logit"].coefficients(),
        "latent class": segment_coef[segment_order].to_pandas(),
        "IMML": study.aligned(estimates["IMML"].params)["coef"].to_pandas(),
    }
    for name, table in component_tables.items():
        for index in range(min(len(table), 3)):
            coef[f"{name} {index + 1}"] = table.iloc[index]

    metrics = compute_recovery_metrics(study, estimates["IMML"], test)
    metrics["iterations"] = len(estimates["IMML"].trace)
    metrics["clusters"] = len(estimates["cluster + logit"].coefficients())
    for name, estimate in estimates.items():
        metrics[f"{name} warned"] = float(bool(estimate.notes or estimate.redundant_components))
    return pd.DataFrame(scores), pd.DataFrame(coef).loc[TERMS], metrics


def format_comparison(tables, published_rows, decimal_counts):
    """Format the means and standard deviations of `tables`, each above its published row."""

    def format_cells(means, sds):
        return [
            f"{mean:.{decimals}f} ({sd:.{decimals}f})"
            for mean, sd, decimals in zip(means, sds, decimal_counts, strict=True)
        ]

    grouped = pd.concat(tables).groupby(level=0, sort=False)
    means = grouped.mean()
    sds = grouped.std()

    rows = {}
    for name in dict.fromkeys([*published_rows, *means]):
        if name in means:
            rows[name, "choicezoo"] = format_cells(means[name], sds[name])
        if name in published_rows:
            mean_text, sd_text = published_rows[name].split("|")
            rows[name, "published"] = format_cells(
                map(float, mean_text.split()), map(float, sd_text.split())
            )
    return pd.DataFrame(rows, means.index).T.to_string()


def main():
    replication_count = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    seeds = range(1, replication_count + 1)
    replications = Parallel(-1)(map(delayed(run_replication), seeds))
    scores, coef, metrics = zip(*replications, strict=True)

    print(f"Table 2: held-out scores\n{format_comparison(scores, TABLE_2, [0, 3, 3, 3, 3])}")
    print(f"\nTable 7: coefficients\n{format_comparison(coef, TABLE_7, [2] * len(TERMS))}")
    print(f"\nIMML\n{pd.DataFrame(metrics).agg(['mean', 'std', 'min', 'max']).T.round(3)}")


if __name__ == "__main__":
    main()
