"""A design matrix with hundreds of levels is stored sparsely, and matches the dense results."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from scipy.special import softmax

import choicezoo as cz
from choicezoo.data import validation
from choicezoo.design import matrix_operations
from choicezoo.likelihood.likelihood import LikelihoodParameters

ROLES = {"choice": "chosen", "alt": "alt", "task": "task"}
UTILITY = "alt + scale(price) + poly(size, 2) + flag"


def make_table(alt_count, task_count, set_size=None):
    """Return a long table in which every alternative is chosen at least once."""
    rng = np.random.default_rng(0)
    sort_keys = rng.random((task_count, alt_count))
    np.fill_diagonal(sort_keys, -1)  # task j lists alternative j first
    alts = sort_keys.argsort(axis=1)[:, :set_size]
    price = rng.uniform(1, 3, alts.shape)
    choice = (rng.gumbel(size=alts.shape) - price).argmax(axis=1)
    choice[:alt_count] = 0
    task = np.arange(task_count).repeat(alts.shape[1])
    return pd.DataFrame(
        {
            "task": task,
            "person": task // 10,
            "alt": alts.ravel(),
            "price": price.ravel(),
            "size": pd.array(rng.integers(1, 6, alts.size), "Int64"),
            "flag": rng.random(alts.size) < 0.5,
            "chosen": (np.arange(alts.shape[1]) == choice[:, None]).ravel(),
        }
    )


def evaluate_in_both_layouts(function, monkeypatch):
    """Return the results of `function` with a sparse and with a dense design matrix."""
    dense_result = function()
    with monkeypatch.context() as patch:
        patch.setattr(matrix_operations, "MAX_DENSE_ELEMENTS", 0)
        patch.setattr(matrix_operations, "_MAX_SPARSE_DENSITY", 1)
        # Any attempt to densify the design matrix now fails.
        patch.setattr("choicezoo.design.design_matrix.DesignMatrix.dense_matrix", None)
        return function(), dense_result


def test_estimate_with_many_constants_matches_numpy_in_bounded_memory():
    alt_count = 300
    task_count = 600
    table = make_table(alt_count, task_count)
    data = cz.ChoiceData.from_long(table, **ROLES)
    cz.MNL("price").estimate(data)  # compiles the kernels outside the measurement

    tracemalloc.start()
    summary = cz.MNL("alt + price").estimate(data).summary()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak_bytes < len(table) * alt_count * 8 / 4  # a quarter of one dense copy

    coef = summary["estimate"].to_numpy()
    table = table.sort_values(["task", "alt"])
    price, chosen = table[["price", "chosen"]].to_numpy(float).T.reshape(2, task_count, alt_count)
    probability = softmax(np.append(0, coef[:-1]) + coef[-1] * price, axis=1)
    residual = chosen - probability
    assert_allclose(np.append(residual.sum(axis=0), (residual * price).sum()), 0, atol=1e-4)

    deviation = price - (probability * price).sum(axis=1, keepdims=True)
    constant_block = np.diag(probability.sum(axis=0)) - probability.T @ probability
    cross_block = (probability * deviation).sum(axis=0)[:, None]
    price_block = (probability * deviation**2).sum()
    information = np.block([[constant_block, cross_block], [cross_block.T, price_block]])
    expected_se = np.sqrt(np.diag(np.linalg.inv(information[1:, 1:])))
    assert_allclose(summary["se"], expected_se, rtol=1e-7)


def test_encoder_drops_only_the_reference_of_a_large_factor():
    table = make_table(4, 4000)
    table["brand"] = np.random.default_rng(1).integers(400, size=len(table)).astype(str)
    data = cz.ChoiceData.from_long(table.assign(brand="b" + table["brand"]), **ROLES)
    design = cz.MNL("alt + brand + price")._create_problem(data).design

    assert isinstance(design.matrix, csr_array)
    assert len(design.terms) == 3 + 399 + 1

    rows = design.get_rows(slice(None)).reshape(4000, 4, -1)
    rows = (rows - rows.mean(axis=1, keepdims=True)).reshape(len(table), -1)
    assert_allclose(design.gram, rows.T @ rows / len(table), atol=1e-14)


def make_data(kind):
    table = make_table(30, 240, set_size=3 if kind == "small_sets" else 5)
    options = {}
    if kind == "outliers":
        table.loc[~table["chosen"] & (table["task"] % 60 == 0), "price"] = 9999
    elif kind == "outside":
        table.loc[table["task"] >= 200, "chosen"] = False
        options = {"outside": "none"}
    elif kind == "weights":
        table["weight"] = table["person"] % 3 + 1
        options = {"weight": "weight", "weight_type": "survey"}
    elif kind == "worst":
        table["worst"] = np.roll(table["chosen"].to_numpy().reshape(-1, 5), 1, axis=1).ravel()
        options = {"worst": "worst"}
    elif kind == "picks":
        table = table.drop_duplicates(["person", "alt"])
        return cz.ChoiceData.from_picks(table, person="person", item="alt", picked="chosen")
    else:
        table = table[table["chosen"] | (np.arange(len(table)) % 7 > 0)]
    return cz.ChoiceData.from_long(table, **ROLES, person="person", **options)


@pytest.mark.parametrize("kind", ["small_sets", "outliers", "outside", "weights", "worst", "picks"])
@pytest.mark.parametrize(
    ("model", "coef_count"),
    [(cz.MNL(UTILITY), 1), (cz.LatentClass(UTILITY, 5), 5), (cz.MultiTaste(UTILITY, 2), 2)],
)
def test_sparse_likelihood_and_moments_match_dense(kind, model, coef_count, monkeypatch):
    data = make_data(kind)
    sparse_problem, dense_problem = evaluate_in_both_layouts(
        lambda: model._create_problem(data, for_estimation=False), monkeypatch
    )

    assert isinstance(sparse_problem.design.matrix, csr_array)
    assert sparse_problem.design.terms == dense_problem.design.terms

    def compute_values(problem):
        design = problem.design
        likelihood = problem.likelihood
        group_count = likelihood.group_count if coef_count == 2 else 1
        coef = np.random.default_rng(0).normal(size=(group_count, coef_count, len(design.terms)))
        component_count = coef_count + len(likelihood.packed.subset_pairs)
        log_weight = np.full((1, component_count), -np.log(component_count))
        parameters = LikelihoodParameters(
            coef / 4, log_weight, np.full(len(likelihood.packed.subset_pairs), 0.25)
        )
        robust_moments = design.robust_moments
        return [
            design.gram,
            design.mean,
            robust_moments.gram,
            robust_moments.outlier_limits,
            *robust_moments.attribute_moments,
            [*robust_moments.rare_level_ranges.items()],
            *likelihood.compute_gradient(parameters),
            likelihood.compute_information(parameters),
            *likelihood.predict_probabilities([parameters]),
        ]

    for actual, expected in zip(
        compute_values(sparse_problem), compute_values(dense_problem), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("nests", [None, {"low": list(range(15))}])
def test_sparse_estimate_matches_dense_postestimation(nests, monkeypatch, tmp_path):
    data = cz.ChoiceData.from_long(make_table(30, 600, set_size=5), **ROLES, person="person")
    utility = "alt + price + size"
    model = cz.MNL(utility) if nests is None else cz.NestedLogit(utility, nests)

    def compute_tables():
        model.estimate(data).save(tmp_path / "result.nc")
        result = cz.load(tmp_path / "result.nc")
        return [
            result.summary()[["estimate", "se"]],
            result.predict(data)["probability"],
            result.wtp("price")["median"],
            result.elasticities("price", wrt=[0, 1]),
            result.part_worths()["worth"],
        ]

    actual_tables, expected_tables = evaluate_in_both_layouts(compute_tables, monkeypatch)
    for actual, expected in zip(actual_tables, expected_tables, strict=True):
        assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def test_sparse_design_reports_an_undefined_term():
    table = make_table(200, 200)
    table.loc[3, "price"] = 0

    with pytest.raises(ValueError, match=r"'np.log\(price\)' is infinite or undefined in"):
        cz.MNL("alt + np.log(price)").check(cz.ChoiceData.from_long(table, **ROLES))


def test_element_limit_counts_a_sparse_factor_as_one_column(monkeypatch):
    monkeypatch.setattr(validation, "MAX_TABLE_CELLS", 1_000_000)
    data = cz.ChoiceData.from_long(make_table(200, 200), **ROLES)
    design = cz.MNL("alt + price")._create_problem(data).design

    with pytest.raises(ValueError, match="40,000 rows of 200 columns"):
        design.deduplicate_rows()
