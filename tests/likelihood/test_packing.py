"""The sparse and shared-catalog layouts of the packed design matrix."""

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from choicezoo.estimation.multi_taste.subset_em import compute_subset_weights
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.likelihood.numba import packing
from tests.support import numpy_likelihoods


def make_sparse_binary_data(rng, term_count=24):
    """Return an unbalanced panel of binary choices among sparse items, and its utility formula.

    Some items have no nonzero attribute.
    """
    values = rng.normal(size=(60, term_count))
    x = np.where(rng.random((60, term_count)) < 0.06, values, 0)
    x[:term_count] += np.eye(term_count)
    columns = [f"x{index}" for index in range(term_count)]
    items = pd.DataFrame(x, columns=columns).rename_axis("task")

    rows = [
        (person, task)
        for person in range(7)
        for task in range(60)
        if person == 0 or rng.random() < person / 7
    ]
    table = pd.DataFrame(rows, columns=["person", "task"])
    table["choice"] = rng.integers(2, size=len(table))
    data = cz.ChoiceData.from_picks(
        table, person="person", item="task", picked="choice", items=items
    )
    return data, " + ".join(items)


@pytest.mark.parametrize(
    ("kind", "component_count"), [("tastes", 1), ("tastes", 3), ("latent", 11)]
)
@pytest.mark.parametrize("seed", range(2))
def test_sparse_layout_matches_numpy_and_dense_layout(kind, component_count, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    data, utility = make_sparse_binary_data(rng)
    model_class = cz.MultiTaste if kind == "tastes" else cz.LatentClass
    model = model_class(utility, component_count)
    sparse = model._create_problem(data).likelihood
    monkeypatch.setattr(packing, "_MAX_SPARSE_DENSITY", 0)
    dense = model._create_problem(data).likelihood
    assert len(sparse.packed.dense_terms) == len(dense.packed.sparse_ranges) == 0

    person_coef = rng.normal(size=(7, component_count, 25))
    weights = rng.dirichlet(np.ones(component_count)) * 0.9
    numpy_params = {"coef": person_coef[0], "share": weights, "membership": weights}
    if kind == "tastes":
        numpy_params["person_coef"] = person_coef
        log_weights = compute_subset_weights(weights)[0][None]
        parameters = LikelihoodParameters(person_coef, log_weights, np.array([0.25]))
    else:
        parameters = LikelihoodParameters(person_coef[:1], np.log(weights)[None])
    persons = numpy_likelihoods.group_tasks_by_person(
        data.to_frame().assign(alt="p"), sparse.design.terms
    )
    expected_loglik = numpy_likelihoods.compute_loglik(kind, numpy_params, persons, True)

    sparse_gradient = sparse.compute_gradient(parameters)
    assert sparse_gradient.loglik.sum() == pytest.approx(expected_loglik, rel=1e-12)
    assert np.allclose(sparse_gradient.coef, dense.compute_gradient(parameters).coef)
    assert np.allclose(
        sparse.compute_information(parameters), dense.compute_information(parameters)
    )
    assert np.allclose(
        sparse.predict_probabilities([parameters])[0], dense.predict_probabilities([parameters])[0]
    )


def test_packed_design_stores_large_catalog_once():
    study = cz.datasets.multi_taste_study(
        persons=500, items=1000, shown=1000, attributes=80, continuous=True
    )
    dense_byte_count = 500 * 1000 * 81 * 8

    packed = cz.MultiTaste(study.utility, 3)._create_problem(study.data).likelihood.packed

    assert sum(array.nbytes for array in packed[:-1]) < 0.1 * dense_byte_count
