"""Rankings, best-worst responses and outside options in each supported table layout."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax

import choicezoo as cz
from tests.support.model_cases import (
    CASES,
    UTILITY,
    ModelCase,
    make_choice_sets,
    read_data,
    simulate_table,
)

ID_ROLES = {"alt": "alt", "task": "task", "person": "person"}
TRUE_COEF = CASES["mnl"].true_params["coef"]


def make_table(response_type, task_count=6):
    coef = np.append(0.5, TRUE_COEF) if response_type == "outside" else TRUE_COEF
    case = ModelCase("mnl", cz.MNL, {"coef": coef}, response_type=response_type)
    return simulate_table(case, 30, task_count, seed=0)


def compute_max_loglik(data, utility=UTILITY):
    return cz.MNL(utility).estimate(data).loglik


def pivot_to_wide(table, *extra_columns):
    values = ["a", "b", "c", *extra_columns]
    wide_table = table.pivot(index=["person", "task"], columns="alt", values=values)
    return wide_table.set_axis(wide_table.columns.map(".".join), axis=1).reset_index()


def read_wide_table(wide_table, **options):
    attributes = {name: f"{name}.{{alt}}" for name in "abc"}
    return cz.ChoiceData.from_wide(wide_table, attributes=attributes, person="person", **options)


def get_flagged_labels(table, column):
    """Return, for each row, the label of the alternative that `column` flags in the row's task."""
    labels = table["alt"].where(table[column] == 1)
    return labels.groupby([table["person"], table["task"]]).transform("first")


def test_estimate_is_invariant_to_ranking_layout(tmp_path):
    table = make_table("rank")
    expected = compute_max_loglik(read_data(table, False, "rank"))
    rank_columns = {
        f"place {rank}": table["alt"][table["rank"] == rank].to_numpy() for rank in (1, 2, 3)
    }
    table.to_csv(tmp_path / "ranks.csv", index=False)

    for variant in (
        cz.ChoiceData.from_long(tmp_path / "ranks.csv", choice="rank", ranked=True, **ID_ROLES),
        read_data(table.fillna({"rank": 4}).sample(frac=1, random_state=0), False, "rank"),
        read_wide_table(pivot_to_wide(table, "rank"), choice="rank.{alt}", ranked=True),
        read_wide_table(
            pivot_to_wide(table).assign(**rank_columns), choice=list(rank_columns), ranked=True
        ),
    ):
        assert compute_max_loglik(variant) == pytest.approx(expected)

    # A ranking of length 1 is an ordinary choice.
    first_rank_table = table.assign(rank=table["rank"].where(table["rank"] == 1))
    first_rank_loglik = compute_max_loglik(read_data(first_rank_table, False, "rank"))
    assert first_rank_loglik == pytest.approx(compute_max_loglik(read_data(table, False)))


def test_estimate_is_invariant_to_best_worst_layout():
    table = make_table("worst")
    expected = compute_max_loglik(read_data(table, False, "worst"))
    signs = table["choice"] - table["worst"]
    labeled_table = table.assign(
        choice=get_flagged_labels(table, "choice"), worst=get_flagged_labels(table, "worst")
    )
    task_responses = labeled_table[["choice", "worst"]][::5].reset_index(drop=True)
    wide_table = pivot_to_wide(table).join(task_responses)

    for variant in (
        read_data(labeled_table, False, "worst"),
        cz.ChoiceData.from_long(table.assign(y=signs), choice="y", worst="y", **ID_ROLES),
        read_wide_table(wide_table, choice="choice", worst="worst"),
    ):
        assert compute_max_loglik(variant) == pytest.approx(expected)


def test_estimate_treats_outside_option_as_zero_row():
    table = make_table("outside")
    data = read_data(table, False, "outside")
    outside_rows = table.groupby(["person", "task"], as_index=False)["choice"].sum()
    outside_rows = outside_rows.assign(
        alt="none", choice=1 - outside_rows["choice"], a=0, b=0, c=0, inside=0
    )
    explicit_table = pd.concat([table.assign(inside=1), outside_rows])
    expected = cz.MNL(f"inside + {UTILITY}").estimate(read_data(explicit_table, False))
    inside_values = explicit_table["a"].where(explicit_table["inside"] == 1)
    labeled_table = table.assign(choice=get_flagged_labels(table, "choice").fillna("none"))
    wide_table = pivot_to_wide(table).assign(choice=labeled_table["choice"][::5].to_numpy())

    for variant in (
        data,
        read_data(explicit_table.assign(a=inside_values), False, "outside"),
        read_data(labeled_table, False, "outside"),
        read_data(data.to_frame(), False, "outside"),
        read_wide_table(wide_table, choice="choice", outside="none"),
    ):
        actual = cz.MNL(UTILITY).estimate(variant)
        assert np.allclose(actual.summary(), expected.summary(), atol=1e-5)

    predictions = cz.MNL(UTILITY).estimate(data).predict()
    assert np.allclose(predictions["probability"], expected.predict()["probability"], atol=1e-6)
    assert predictions["z"].notna().all()
    assert predictions["a"].isna().sum() == len(outside_rows)

    expected_loglik = compute_max_loglik(data, "alt + a")
    integer_label_data = read_data(table.assign(alt=table["alt"].map(ord)), False, "outside")
    assert compute_max_loglik(data, "0 + alt + a") == pytest.approx(expected_loglik)
    assert compute_max_loglik(integer_label_data, "alt + a") == pytest.approx(expected_loglik)


@pytest.mark.parametrize("response_type", ["rank", "worst"])
def test_simulate_matches_sequential_choice_probabilities(response_type):
    task_count = 30_000
    choice_set = make_choice_sets(False, 1, 1, np.random.default_rng(0)).head(3)
    task_ids = pd.DataFrame({"task": range(task_count)})
    table = choice_set.drop(columns="task").merge(task_ids, how="cross")

    data = cz.MNL("a + b").simulate(
        read_data(table, False, response_type), {"coef": [1, -1]}, random_seed=0
    )

    # Rows index the first response, and columns the second.
    tasks = data.tasks
    pair_indices = 3 * tasks.chosen + tasks.later_responses[:, 0]
    actual_counts = np.bincount(pair_indices, minlength=9).reshape(3, 3)
    utility = (choice_set["a"] - choice_set["b"]).to_numpy()
    sign = 1 if response_type == "rank" else -1
    conditional_probabilities = softmax(sign * utility - 1e3 * np.eye(3), axis=1)
    expected_counts = task_count * softmax(utility)[:, None] * conditional_probabilities
    off_diagonal = ~np.eye(3, dtype=bool)
    assert stats.chisquare(actual_counts[off_diagonal], expected_counts[off_diagonal]).pvalue > 1e-4

    exported_table = data.to_frame().assign(choice=lambda rows: rows.get("choice", 0))
    assert read_data(exported_table, False, response_type).tasks.has_same_choices(tasks)


def test_likelihood_negates_utilities_for_worst_response():
    for name in ("tastes", "tastes-shared", "nested"):
        base_case = CASES[name]
        case = ModelCase(
            base_case.kind,
            base_case.model_class,
            base_case.true_params,
            base_case.options,
            response_type="worst",
        )
        table = simulate_table(case, 12, 6, seed=0, is_ragged=True)
        problem = case.create_model()._create_problem(case.read_data(table))
        population = case.create_model()._parse_params(case.true_params, problem)
        likelihood = problem.likelihood
        rng = np.random.default_rng(0)
        parameters = population.sample_parameters(likelihood, rng)
        person_params = {"person_coef": parameters.coef} if "coef_sd" in case.true_params else {}

        expected_loglik = case.compute_loglik(case.true_params | person_params, table)
        assert likelihood.compute_group_loglik(parameters).sum() == pytest.approx(expected_loglik)

        # Compare the gradient with a central difference in a random direction.
        step = 1e-6 * rng.normal(size=parameters.coef.shape)
        forward_loglik, backward_loglik = (
            likelihood.compute_group_loglik(parameters._replace(coef=coef)).sum()
            for coef in (parameters.coef + step, parameters.coef - step)
        )
        expected_change = (likelihood.compute_gradient(parameters).coef * step).sum()
        assert (forward_loglik - backward_loglik) / 2 == pytest.approx(expected_change, rel=1e-5)


def test_split_and_has_same_choices_use_complete_rankings():
    data = read_data(make_table("rank"), False, "rank")
    estimate = cz.MNL(UTILITY).estimate(data)

    subsets = data.split(random_seed=0)
    total_loglik = sum(estimate.score(subset)["loglik"] for subset in subsets)

    assert total_loglik == pytest.approx(estimate.loglik)
    assert not data.tasks.has_same_choices(read_data(make_table("rank"), False).tasks)


def make_modified_table(response_type, column, values):
    """Return a table whose first task has `values` in `column`."""
    table = make_table(response_type, 2).astype({column: object})
    table.loc[:4, column] = values
    return table


@pytest.mark.parametrize(
    ("response_type", "column", "values", "message"),
    [
        (
            "rank",
            "rank",
            [0, 1, 2, 3, 4],
            r"holds 0 in place of a rank in .*\(0, 0\).*Count from 1",
        ),
        ("rank", "rank", [1, 2, "third", None, None], "'third' in place of a rank"),
        ("rank", "rank", [1, 2, 2, 3, 4], "tied ranks"),
        ("rank", "rank", [1, 2, 2, None, None], "tied ranks"),
        ("rank", "rank", [1, 3, None, None, None], "skips a rank"),
        ("rank", "rank", [None] * 5, "ranks nothing"),
        ("worst", "worst", [1, 1, 1, 0, 0], "more than one worst"),
        ("worst", "worst", list(make_table("worst", 2)["choice"][:5]), "the best as the worst"),
        ("outside", "choice", [1, 1, 0, 0, 0], "more than one choice"),
    ],
)
def test_from_long_rejects_invalid_responses(response_type, column, values, message):
    with pytest.raises(ValueError, match=message):
        read_data(make_modified_table(response_type, column, values), False, response_type)


def test_from_long_and_predict_reject_incompatible_response_types():
    table = make_table("rank").assign(worst=0)
    for options, message in (
        ({"ranked": True, "worst": "worst"}, "not both"),
        ({"ranked": True, "outside": "none"}, "row of its own"),
    ):
        with pytest.raises(ValueError, match=message):
            cz.ChoiceData.from_long(table, choice="rank", **ID_ROLES, **options)

    estimate = cz.MNL(UTILITY).estimate(read_data(make_table("outside"), False, "outside"))
    with pytest.raises(ValueError, match="fitted with outside='none'"):
        estimate.predict(read_data(table, False))


def test_readers_do_not_infer_outside_option_from_flag_or_missing_row():
    roles = {"choice": "y", "alt": "alt", "task": "task"}
    long_table = pd.DataFrame({"task": range(6), "alt": [1, 2, 3] * 2, "y": [1, 1, 1, 0, 0, 0]})
    long_table["notes"] = [["any"]] * 6
    data = cz.ChoiceData.from_long(long_table, **roles, outside=0)
    assert list(data.tasks.chosen) == list(long_table["y"])

    wide_table = pd.DataFrame({"y": [1, 2, 2, 0], "on.1": [1, 0, 0, 1], "on.2": [0, 1, 1, 0]})
    data = cz.ChoiceData.from_wide(
        wide_table, choice="y", attributes={}, available="on.{alt}", outside=0
    )
    assert list(data.tasks.chosen) == [1, 1, 1, 0]

    incomplete_table = pd.DataFrame({"task": [0, 0, 1, 1], "alt": list("abac"), "y": list("ccaa")})
    with pytest.raises(ValueError, match="'c' in task = 0, where no row offers it"):
        cz.ChoiceData.from_long(incomplete_table, **roles, outside="none")
    with pytest.raises(ValueError, match="where no row offers it"):
        cz.ChoiceData.from_long(
            incomplete_table.assign(best=list("aacc")), **roles | {"choice": "best"}, worst="y"
        )


def test_taste_patterns_and_ppc_exclude_outside_option_zeros():
    table = make_table("outside", 12)
    data = read_data(table.assign(b=np.where(table["b"] > 0, 12, 10)), False, "outside")
    estimate = cz.LatentClass(UTILITY, 1).estimate(data, random_seed=0)

    effects = cz.taste_patterns(estimate).effects().loc[1, "b"]
    checks = estimate.ppc(along=["b", "z"], draws=100)

    assert effects["effect"] == pytest.approx(2 * effects["coef"])
    assert list(checks.loc["share along b"].index) == ["10", "12", "none"]
    assert "none: 5" in checks.loc["share along z"].index
