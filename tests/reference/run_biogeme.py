"""Write biogeme.json in this directory: nested logits on Swissmetro, latent classes on Electricity.

In an environment that has Biogeme:

    CHOICEZOO_REFERENCE_DATA=DIRECTORY OMP_NUM_THREADS=1 python tests/reference/run_biogeme.py

Biogeme runs in a temporary directory, so it leaves no other files.
"""

import contextlib
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from biogeme import models
from biogeme.biogeme import BIOGEME
from biogeme.database import Database
from biogeme.expressions import Beta, PanelLikelihoodTrajectory, Variable, exp, log
from biogeme.nests import (
    NestsForCrossNestedLogit,
    NestsForNestedLogit,
    OneNestForCrossNestedLogit,
    OneNestForNestedLogit,
)
from biogeme.parameters import Parameters

TERMS = ["pf", "cl", "loc", "wk", "tod", "seas"]

# The codes of Swissmetro's alternatives.
TRAIN = 1
SM = 2
CAR = 3


def make_parameter(name, initial_value=0.0, lower=None, upper=None):
    return Beta(name, initial_value, lower, upper, 0)


def estimate_case(database, loglik, description):
    """Maximize `loglik`, and return the case's JSON record."""
    biogeme = BIOGEME(
        database,
        loglik,
        parameters=Parameters(),
        generate_html=False,
        generate_yaml=False,
        save_iterations=False,
        number_of_threads=1,
    )
    biogeme.model_name = "reference"
    fit = biogeme.estimate()

    estimates = {name: float(value) for name, value in fit.get_beta_values().items()}
    covariances = {
        "hessian": fit.rao_cramer_variance_covariance_matrix,
        "robust": fit.robust_variance_covariance_matrix,
    }
    se_arrays = {kind: np.sqrt(np.diag(covariance)) for kind, covariance in covariances.items()}
    newton_step = np.abs(covariances["hessian"] @ fit.gradient / se_arrays["hessian"]).max()
    if not (fit.algorithm_has_converged and newton_step < 0.01) or fit.is_any_bound_active():
        raise RuntimeError(
            f"No interior optimum (Newton step of {newton_step:.2g} standard errors): {description}"
        )

    se = {
        kind: dict(zip(fit.beta_names, values.tolist(), strict=True))
        for kind, values in se_arrays.items()
    }
    case = {
        "tool": f"Biogeme {version('biogeme')}",
        "model": description,
        "newton_step_in_se": newton_step,
        "loglik": fit.final_loglikelihood,
        "aic": fit.akaike_information_criterion,
        "bic": fit.bayesian_information_criterion,
        "bic_sample_size": fit.sample_size,
        "estimates": estimates,
        "se": se,
    }

    # The dissimilarity is lambda = 1 / mu. By the delta method, se(lambda) = se(mu) / mu^2.
    mu_names = {
        name.replace("mu_", "lambda_"): name for name in estimates if name.startswith("mu_")
    }
    if mu_names:
        case["derived"] = {
            "estimates": {name: 1 / estimates[mu] for name, mu in mu_names.items()},
            "se": {
                kind: {name: errors[mu] / estimates[mu] ** 2 for name, mu in mu_names.items()}
                for kind, errors in se.items()
            },
        }
    if database.is_panel():
        case["note"] = "The robust errors have one score a person, so they are clustered."
    return case


def estimate_swissmetro_cases(data_directory):
    table = pd.read_csv(data_directory / "swissmetro.dat", sep="\t")
    table = table.query("PURPOSE in (1, 3) and CHOICE != 0")
    columns = {"choice": table["CHOICE"]}
    utility = {}
    availability = {}
    time = make_parameter("time")
    cost = make_parameter("cost")
    for code, alt in {TRAIN: "train", SM: "sm", CAR: "car"}.items():
        pays_cost = (table["GA"] == 0) | (code == CAR)  # GA is an annual season ticket
        is_offered = (table["SP"] != 0) | (code == SM)
        columns[f"time_{alt}"] = table[f"{alt.upper()}_TT"] / 100
        columns[f"cost_{alt}"] = (table[f"{alt.upper()}_CO"] / 100).where(pays_cost, 0)
        columns[f"available_{alt}"] = table[f"{alt.upper()}_AV"].where(is_offered, 0)
        constant = 0 if code == SM else make_parameter(f"asc_{alt}")
        utility[code] = constant + time * Variable(f"time_{alt}") + cost * Variable(f"cost_{alt}")
        availability[code] = Variable(f"available_{alt}")
    database = Database("swissmetro", pd.DataFrame(columns).reset_index(drop=True))

    mu_existing = make_parameter("mu_existing", 1.0, 1, 10)
    mu_public = make_parameter("mu_public", 1.0, 1, 10)
    alpha = make_parameter("alpha_train_existing", 0.5, 0, 1)
    nests = NestsForNestedLogit(list(utility), (OneNestForNestedLogit(mu_existing, [TRAIN, CAR]),))
    overlapping_nests = NestsForCrossNestedLogit(
        list(utility),
        (
            OneNestForCrossNestedLogit(mu_existing, {TRAIN: alpha, SM: 0, CAR: 1}),
            OneNestForCrossNestedLogit(mu_public, {TRAIN: 1 - alpha, SM: 1, CAR: 0}),
        ),
    )

    choice = Variable("choice")
    terms = "constants (base sm) and generic time and cost"
    return {
        "swissmetro_mnl": estimate_case(
            database, models.loglogit(utility, availability, choice), f"MNL with {terms}."
        ),
        "swissmetro_nested": estimate_case(
            database,
            models.lognested(utility, availability, nests, choice),
            f"Nested logit with {terms}, the nest existing = (train, car), and mu = 1 / lambda.",
        ),
        "swissmetro_cross_nested": estimate_case(
            database,
            models.logcnl(utility, availability, overlapping_nests, choice),
            f"Cross-nested logit with {terms}, nests existing = (train, car) and public = (train, "
            "sm), and G = sum_m (sum_j (alpha_jm exp(V_j))^mu_m)^(1 / mu_m), where mu = 1 / lambda "
            "and train's alpha in public is 1 - alpha_train_existing.",
        ),
    }


def read_electricity(data_directory):
    """Return a panel database with one row per task."""
    long_table = pd.read_csv(data_directory / "electricity.csv")
    long_table["tasks_cl"] = long_table.groupby("id")["cl"].transform("mean")
    wide_table = long_table.pivot(index="chid", columns="alt", values=TERMS)
    wide_table.columns = [f"{term}{alt}" for term, alt in wide_table.columns]
    chosen_rows = long_table.query("choice == 1").set_index("chid")[["id", "alt", "tasks_cl"]]
    database = Database("electricity", chosen_rows.join(wide_table).reset_index(drop=True))
    database.panel("id")
    return database


def build_task_probability(coef_by_term):
    utility = {
        alt: sum(coef * Variable(f"{term}{alt}") for term, coef in coef_by_term.items())
        for alt in range(1, 5)
    }
    return models.logit(utility, None, Variable("alt"))


def estimate_latent_class_case(data_directory):
    cases = json.loads((data_directory / "reference.json").read_text())["cases"]
    initial_values = cases["electricity_latent_class_2"]["fits"][1]["estimates"]
    parameters = {name: make_parameter(name, value) for name, value in initial_values.items()}

    def build_class_likelihood(class_number):
        coef_by_term = {term: parameters[f"class{class_number}_{term}"] for term in TERMS}
        return PanelLikelihoodTrajectory(build_task_probability(coef_by_term))

    first_likelihood = build_class_likelihood(1)
    second_likelihood = build_class_likelihood(2)
    covariate_effect = make_parameter("class2_share_tasks_cl") * Variable("tasks_cl")
    odds = exp(parameters["class2_share_logit"] + covariate_effect)
    return estimate_case(
        read_electricity(data_directory),
        log((first_likelihood + odds * second_likelihood) / (1 + odds)),
        "Panel latent class logit with 2 segments, where the log odds of class 2 to class 1 are "
        "class2_share_logit + class2_share_tasks_cl * tasks_cl, and tasks_cl is the person's mean "
        "of cl over all their rows, not centred.",
    )


def main():
    data_directory = Path(os.environ["CHOICEZOO_REFERENCE_DATA"]).resolve()
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        cases = estimate_swissmetro_cases(data_directory)
        cases["latent_class_covariate"] = estimate_latent_class_case(data_directory)

    text = json.dumps({"cases": cases}, indent=1, allow_nan=False)
    Path(__file__).with_name("biogeme.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
