"""Nest parameters that the data do not identify, or whose estimates are at a bound."""

import numpy as np
import pandas as pd
import preliz as pz
import pytest

import choicezoo as cz

pytestmark = pytest.mark.filterwarnings("error::choicezoo.ConvergenceWarning")

ROLES = {"choice": "chosen", "alt": "alt", "task": "task", "person": "person"}
NESTS = {"pair": ["a", "b"]}
OVERLAPPING_NESTS = {"left": ["a", "b"], "right": ["b", "c"]}


def make_table(task_count=600, alts="abc"):
    """Return uniformly random choices. `group` is 0 or 1 by task, and `x` varies by row."""
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([range(task_count), [*alts]], names=["task", "alt"])
    table = index.to_frame(index=False)
    chosen_index = rng.integers(len(alts), size=task_count)
    return table.assign(
        person=table["task"] // 4,
        group=table["task"] % 2,
        x=rng.normal(size=len(table)),
        chosen=(np.arange(len(alts)) == chosen_index[:, None]).ravel(),
    )


def read_table(table, **options):
    return cz.ChoiceData.from_long(table, **ROLES, **options)


def write_partitions(table, directory):
    """Write the even and the odd persons to one Parquet file each, and return the partitions."""
    for file_index, partition in table.groupby(table["person"] % 2):
        partition.to_parquet(directory / f"{file_index}.parquet")
    return cz.Partitions.from_long(directory, **ROLES)


def simulate_table(model, params, alts="abc"):
    return model.simulate(read_table(make_table(2000, alts)), params, random_seed=0).to_frame()


@pytest.fixture(scope="module")
def out_of_bounds_table():
    """Choices with a true dissimilarity of 2, which exceeds the default upper bound of 1."""
    params = {"coef": [0.3, 0.2, 1], "dissimilarity": 2}
    return simulate_table(cz.NestedLogit("alt + x", NESTS), params)


@pytest.mark.parametrize("method", ["check", "estimate", "fit"])
@pytest.mark.parametrize(
    ("model", "alts", "message"),
    [
        (cz.NestedLogit("alt", NESTS), "abc", "nest 'pair'"),
        (cz.NestedLogit("alt + alt:group", NESTS), "abc", "nest 'pair'"),
        (cz.NestedLogit("alt + I(x * (alt == 'c'))", NESTS), "abc", "nest 'pair'"),
        (
            cz.NestedLogit("alt + I(x * (alt == 'c'))", NESTS | {"other": ["c", "d"]}),
            "abcd",
            "tasks, the dissimilarity of nest 'pair'",
        ),
        (cz.CrossNestedLogit("alt", OVERLAPPING_NESTS), "abcd", "allocation of 'b'"),
    ],
)
def test_nested_logit_rejects_unidentified_parameter(model, alts, message, method):
    data = read_table(make_table(alts=alts))

    with pytest.raises(ValueError, match=message + " cannot be identified"):
        getattr(model, method)(data)


def test_check_accepts_each_source_of_identification():
    table = make_table(5000)
    is_removed = (table["alt"] == "a") & ~table["chosen"] & table["task"].between(10, 13)
    ranked_table = table.assign(chosen=table.groupby("task")["x"].rank())
    outlier_table = table.assign(x=table["x"].mask(~table["chosen"] & (table["task"] < 2), 99999))
    sparse_table = table.assign(x=table["x"].where(table["task"] < 12, 0))

    for utility, data in [
        ("alt + x", read_table(table)),
        ("alt + x", read_table(outlier_table)),
        ("alt + x", read_table(sparse_table)),
        ("alt", read_table(table[~is_removed])),
        ("alt", read_table(ranked_table, ranked=True)),
    ]:
        assert cz.NestedLogit(utility, NESTS).check(data) is None


def test_check_ignores_tasks_with_zero_weight():
    table = make_table()
    table = table.assign(x=table["x"].where(table["alt"] == "c", 0), weight=table["group"])
    table = table[(table["weight"] > 0) | table["chosen"] | (table["alt"] != "a")]

    with pytest.raises(ValueError, match="cannot be identified"):
        cz.NestedLogit("alt + x", NESTS).check(read_table(table, weight="weight"))


def test_partitions_estimate_checks_identification_across_files(tmp_path, monkeypatch):
    """Each file has one distinct choice set, and the initial sample has one task."""
    monkeypatch.setattr("choicezoo.partitions.estimate.SAMPLE_ROW_COUNT", 1)
    model = cz.NestedLogit("alt", NESTS)
    table = make_table(1000)
    with pytest.raises(ValueError, match="'pair' cannot be identified"):
        write_partitions(table, tmp_path).estimate(model)

    # Without "a" in the second file, the two choice sets identify the dissimilarity.
    table = table[(table["person"] % 2 == 0) | (table["alt"] != "a")].drop(columns="chosen")
    choice_sets = cz.ChoiceData.from_long(table, **ROLES | {"choice": None})
    table = model.simulate(choice_sets, {"coef": 0, "dissimilarity": 0.5}, random_seed=0).to_frame()
    table = table.rename(columns={"choice": "chosen"})

    actual = write_partitions(table, tmp_path).estimate(model)

    expected = model.estimate(read_table(table))
    pd.testing.assert_frame_equal(actual.summary(), expected.summary(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("se_kind", ["hessian", "robust", "clustered"])
def test_estimate_se_at_bound_matches_constrained_model(out_of_bounds_table, se_kind, tmp_path):
    model = cz.NestedLogit("alt + x", NESTS)
    data = read_table(out_of_bounds_table)
    partitions = write_partitions(out_of_bounds_table, tmp_path)
    expected = cz.MNL("alt + x").estimate(data).summary(se_kind)

    results = [model.estimate(data).with_se(se_kind), partitions.estimate(model, se=se_kind)]
    if se_kind == "robust":
        for index in range(2):
            results[index].save(tmp_path / f"{index}.nc")
            results.append(cz.load(tmp_path / f"{index}.nc"))

    for result in results:
        summary = result.summary()
        pd.testing.assert_frame_equal(summary.iloc[:-1], expected, rtol=1e-3)
        np.testing.assert_array_equal(summary.loc["dissimilarity[pair]"], [1, np.nan])
        [note] = result.notes
        assert "nest 'pair' is at its bound of 1," in note
        assert note in str(result)
        assert "is at its bound of 1," in result._repr_html_()


def test_wtp_intervals_at_bound_match_constrained_model(out_of_bounds_table):
    data = read_table(out_of_bounds_table)

    actual = cz.NestedLogit("alt + x", NESTS).estimate(data).wtp("x")

    expected = cz.MNL("alt + x").estimate(data).wtp("x")
    pd.testing.assert_frame_equal(actual, expected, atol=0.01)


def test_estimate_with_suggested_prior_relaxes_bound(out_of_bounds_table):
    data = read_table(out_of_bounds_table)
    [note] = cz.NestedLogit("alt + x", NESTS).estimate(data).notes
    assert "priors={'dissimilarity': pz.Uniform(0, 5)}" in note

    model = cz.NestedLogit("alt + x", NESTS, priors={"dissimilarity": pz.Uniform(0, 5)})
    estimate = model.estimate(data)

    assert estimate.notes == ()
    assert abs(estimate.params["dissimilarity"] - 2) < 3 * estimate.se["dissimilarity"]


def test_estimate_merges_inner_nest_at_bound_with_parent():
    model = cz.NestedLogit("x", {"outer": ["c", {"inner": ["a", "b"]}]})
    params = {"coef": 1, "dissimilarity": {"outer": 0.4, "inner": 0.8}}
    data = read_table(simulate_table(model, params, "abcd"))

    estimate = model.estimate(data)

    expected = cz.NestedLogit("x", {"outer": ["a", "b", "c"]}).estimate(data).summary()
    pd.testing.assert_frame_equal(estimate.summary().dropna(), expected, rtol=1e-3)
    assert "'inner' is at its bound of 1 times its parent's" in str(estimate)


def test_estimate_has_no_se_for_allocation_at_bound():
    """Dividing 'b' among nests lowers its share, which the fitted utility already understates."""
    true_model = cz.NestedLogit("x + I(alt == 'b')", {"left": ["a", "b"], "right": ["c", "d"]})
    params = {"coef": [1, 0.5], "dissimilarity": [0.3, 0.5]}
    data = read_table(simulate_table(true_model, params, "abcde"))
    nests = {"left": ["a", "b"], "right": ["c", "d", "b"]}

    estimate = cz.CrossNestedLogit("x", nests).estimate(data)

    assert estimate.se["allocation"].isnull().all()
    assert "'b in left', 'b in right' is at its bound of 0 or 1" in str(estimate)
    allocation = {"b": {"left": 1 - 1e-4, "right": 1e-4}}
    expected = cz.CrossNestedLogit("x", nests, allocation=allocation).estimate(data).summary()
    pd.testing.assert_frame_equal(estimate.summary().iloc[:-2], expected, rtol=1e-3)
