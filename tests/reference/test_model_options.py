"""Model options, compared with the xlogit, Biogeme and mlogit estimates in this directory.

Run with `-n0 -s` to print the differences.
"""

import json

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from tests.reference.rankings import simulate_rankings
from tests.support.paths import REPOSITORY_ROOT
from tests.support.reference_cases import (
    ELECTRICITY_UTILITY,
    REFERENCE_CASES,
    read_electricity,
    read_swissmetro,
)

pytestmark = pytest.mark.filterwarnings("error::choicezoo.ConvergenceWarning")

REFERENCE_DIRECTORY = REPOSITORY_ROOT / "tests" / "reference"
ELECTRICITY_TERMS = ELECTRICITY_UTILITY.split(" + ")

# xlogit takes its 1,500 draws from the population distribution, so it has the larger simulation
# error. On these data, its estimates vary by up to 0.7 standard errors with the number of draws.
SIMULATION_TOLERANCES = (0.3, 0.05, 1.0)


def read_reference_case(tool, case_name):
    """Return the case's JSON record, and a table of its estimates and standard errors by kind."""
    case = json.loads((REFERENCE_DIRECTORY / f"{tool}.json").read_text())["cases"][case_name]
    derived = case.get("derived", {"estimates": {}, "se": {}})
    columns = {"estimate": case["estimates"] | derived["estimates"]}
    for se_kind, se in case["se"].items():
        columns[se_kind] = se | derived["se"].get(se_kind, {})
    return case, pd.DataFrame(columns)


def assert_matches_reference(
    estimate,
    tool,
    case_name,
    name_map,
    *,
    tolerances=(0.02, 0.02, 0.01),
    se_kinds=("hessian",),
    scale_factors=None,
):
    """Compare `estimate` with the case `case_name` of `tool`.

    Parameters
    ----------
    name_map
        The row of `estimate.summary()` for each reference parameter name.
    tolerances
        Bounds on the estimates' differences in standard errors, on the standard errors' relative
        differences, and on the log-likelihood's difference.
    se_kinds
        The kinds of standard error to compare.
    scale_factors
        The ratio of the reference's value to choicezoo's, by reference name. The default is 1.
    """
    case, expected = read_reference_case(tool, case_name)
    reference_names = list(name_map)
    expected = expected.loc[reference_names]
    scale = pd.Series(scale_factors, reference_names, float).fillna(1)
    summaries = {
        se_kind: estimate.summary(se_kind).loc[list(name_map.values())].set_axis(reference_names)
        for se_kind in se_kinds
    }

    differences = scale * summaries["hessian"]["estimate"] - expected["estimate"]
    estimate_error = abs(differences / expected["hessian"]).max(skipna=False)
    se_error = np.abs(
        [abs(scale) * summaries[se_kind]["se"] / expected[se_kind] - 1 for se_kind in se_kinds]
    ).max()
    loglik_error = abs(estimate.loglik - case["loglik"])
    print(
        f"\n{case_name}: estimates {estimate_error:.4f} se, se {se_error:.2%}, "
        f"loglik {loglik_error:.4f}"
    )
    assert (np.array([estimate_error, se_error, loglik_error]) < tolerances).all()

    expected_penalty = case["aic"] + 2 * case["loglik"]
    assert estimate.aic + 2 * estimate.loglik == pytest.approx(expected_penalty, abs=0.01)
    if case.get("bic_sample_size") == len(estimate.data.tasks.person):
        assert estimate.bic - estimate.aic == pytest.approx(case["bic"] - case["aic"], abs=0.01)


@pytest.mark.parametrize(
    ("case_name", "random", "scale_factors"),
    [
        ("lognormal", {"tod": "-lognormal", "seas": "-lognormal", "cl": "normal"}, None),
        ("bounded", {"cl": "uniform", "loc": "triangular"}, {"sd_cl": 3**0.5, "sd_loc": 6**0.5}),
        ("censored", {"loc": "censored", "wk": "censored"}, None),
    ],
)
def test_mixing_distributions_match_xlogit(case_name, random, scale_factors, reference_data):
    name_map = {term: f"coef[{term}]" for term in ELECTRICITY_TERMS}
    for term, distribution in random.items():
        if distribution in ("-lognormal", "censored"):
            name_map[term] = f"normal_mean[{term}]"
            name_map[f"sd_{term}"] = f"normal_sd[{term}]"
        else:
            name_map[f"sd_{term}"] = f"coef_sd[{term}]"
    data = read_electricity(reference_data)

    estimate = cz.MixedLogit(ELECTRICITY_UTILITY, random).estimate(data, random_seed=0)

    assert_matches_reference(
        estimate,
        "xlogit",
        case_name,
        name_map,
        tolerances=SIMULATION_TOLERANCES,
        scale_factors=scale_factors,
    )


def test_wtp_space_matches_xlogit(reference_data):
    data = read_electricity(reference_data)
    scale_factors = {"scale": -1}
    name_map = {term: f"coef[{term}]" for term in ELECTRICITY_TERMS[1:]} | {"scale": "coef[pf]"}

    estimate = cz.MNL(ELECTRICITY_UTILITY, wtp_space="pf").estimate(data)
    assert_matches_reference(estimate, "xlogit", "wtp_mnl", name_map, scale_factors=scale_factors)

    random_terms = ELECTRICITY_TERMS[1:4]
    name_map |= {f"sd_{term}": f"coef_sd[{term}]" for term in random_terms}
    model = cz.MixedLogit(ELECTRICITY_UTILITY, random_terms, wtp_space="pf")
    assert_matches_reference(
        model.estimate(data, random_seed=0),
        "xlogit",
        "wtp_mixed",
        name_map,
        tolerances=SIMULATION_TOLERANCES,
        scale_factors=scale_factors,
    )


def test_nested_logits_and_robust_se_match_biogeme(reference_data):
    data = read_swissmetro(reference_data)
    nests = {"existing": ["train", "car"], "public": ["train", "sm"]}
    mnl_names = {
        "asc_train": "coef[alt[train]]",
        "asc_car": "coef[alt[car]]",
        "time": "coef[time]",
        "cost": "coef[cost]",
    }
    nested_names = mnl_names | {"lambda_existing": "dissimilarity[existing]"}
    cross_nested_names = nested_names | {
        "lambda_public": "dissimilarity[public]",
        "alpha_train_existing": "allocation[train in existing]",
    }
    cross_nested_model = cz.CrossNestedLogit("alt + time + cost", nests, base="sm")

    for case_name, model, name_map in [
        ("swissmetro_mnl", REFERENCE_CASES["swissmetro_mnl"][1], mnl_names),
        ("swissmetro_nested", REFERENCE_CASES["swissmetro_nested"][1], nested_names),
        ("swissmetro_cross_nested", cross_nested_model, cross_nested_names),
    ]:
        assert_matches_reference(
            model.estimate(data), "biogeme", case_name, name_map, se_kinds=("hessian", "robust")
        )


def test_class_membership_matches_biogeme(reference_data):
    table = read_electricity(reference_data).to_frame()
    table["tasks_cl"] = table.groupby("id")["cl"].transform("mean")
    data = cz.ChoiceData.from_long(table, choice="choice", alt="alt", task="chid", person="id")

    estimate = cz.LatentClass(ELECTRICITY_UTILITY, 2, "tasks_cl").estimate(data, random_seed=0)

    # Match the segments to Biogeme's classes by their price coefficients.
    expected = read_reference_case("biogeme", "latent_class_covariate")[1]["estimate"]
    price_distance = abs(estimate.params["coef"].sel(term="pf") - expected["class1_pf"])
    first_segment = int(price_distance.idxmin())
    second_segment = 3 - first_segment
    name_map = {
        f"class{class_number}_{term}": f"coef[{segment}, {term}]"
        for class_number, segment in ((1, first_segment), (2, second_segment))
        for term in ELECTRICITY_TERMS
    }
    membership_terms = {"class2_share_logit": "Intercept", "class2_share_tasks_cl": "tasks_cl"}
    for name, term in membership_terms.items():
        name_map[name] = f"membership_coef[{second_segment}, {term}]"

    assert_matches_reference(
        estimate,
        "biogeme",
        "latent_class_covariate",
        name_map,
        se_kinds=("hessian", "robust"),
        # choicezoo's two logits sum to 0, whereas Biogeme's first logit is fixed at 0.
        scale_factors=dict.fromkeys(membership_terms, 2),
    )


def test_sandwich_se_matches_mlogit(reference_data):
    estimate = cz.MNL(ELECTRICITY_UTILITY).estimate(read_electricity(reference_data))

    assert_matches_reference(
        estimate,
        "mlogit",
        "electricity_mnl",
        {term: f"coef[{term}]" for term in ELECTRICITY_TERMS},
        tolerances=(0.02, 1e-4, 0.01),
        se_kinds=("hessian", "robust", "clustered"),
    )


def test_rank_ordered_logit_matches_mlogit():
    table = simulate_rankings()
    case, _ = read_reference_case("mlogit", "ranked")
    assert table["a"] @ table["rank"] == pytest.approx(case["sum_a_times_rank"])  # a checksum
    data = cz.ChoiceData.from_long(table, choice="rank", alt="alt", task="task", ranked=True)

    estimate = cz.MNL("alt + a + b").estimate(data)

    name_map = {f"asc_{alt}": f"coef[alt[{alt}]]" for alt in "qrst"}
    name_map |= {"a": "coef[a]", "b": "coef[b]"}
    assert_matches_reference(estimate, "mlogit", "ranked", name_map)
