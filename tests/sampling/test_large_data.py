"""Thinned trace storage for large fits, and the size limits on data, models and draws."""

import warnings

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz
from choicezoo.sampling import trace_storage
from tests.support.model_cases import CASES, read_data, simulate_table


@pytest.mark.parametrize("name", [pytest.param("tastes-picks", marks=pytest.mark.slow), "mixed"])
def test_fit_with_thinned_persons_matches_in_memory_fit(name, monkeypatch):
    case = CASES[name]
    table = simulate_table(case, 30, 40, seed=0)
    data = read_data(table.assign(person=table["person"].map("id {}".format)), case.is_binary)

    def fit_model():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cz.ConvergenceWarning)  # short chains
            return case.create_model().fit(
                data, chains=2, draws=230, random_seed=0, progressbar=False
            )

    full_fit = fit_model()
    monkeypatch.setattr(trace_storage, "MAX_IN_MEMORY_ELEMENTS", 1000)
    thinned_fit = fit_model()

    expected = full_fit.idata["posterior"].to_dataset()
    expected_population = expected.drop_dims(["person", "random_term"], errors="ignore")
    assert thinned_fit.idata["posterior"].to_dataset().equals(expected_population)
    assert thinned_fit.idata["observed_data"].equals(full_fit.idata["observed_data"])

    person_draws = thinned_fit.idata["posterior_persons"]
    expected_person_coef = expected["person_coef"].sel(draw=person_draws["draw"])
    assert person_draws.sizes["draw"] == 50
    assert np.allclose(person_draws["person_coef"], expected_person_coef)
    assert person_draws["person"].equals(expected["person"])

    assert thinned_fit.diagnose().equals(full_fit.diagnose())
    # A probability has a posterior standard deviation below 0.2, and is a mean over 100 draws.
    assert np.allclose(
        thinned_fit.predict()["probability"], full_fit.predict()["probability"], atol=4 * 0.02
    )
    assert thinned_fit.loo().elpd == pytest.approx(
        full_fit.loo().elpd, abs=4 * np.sqrt(full_fit.loo().p / 10)
    )


def test_check_rejects_oversized_person_hessians():
    study = cz.datasets.multi_taste_study(persons=2000, items=600, shown=3, attributes=400)

    for model in (cz.MultiTaste(study.utility, 3), cz.MixedLogit(study.utility)):
        with pytest.raises(ValueError, match="limit is 300,000,000"):
            model.check(study.data)


def test_size_limits_raise_before_allocation():
    items = pd.DataFrame(np.eye(1500)).add_prefix("g").assign(item=range(1500))
    table = pd.DataFrame({"person": range(40_000), "item": 0, "age": 1})
    with pytest.raises(ValueError, match="limit is 50,000,000"):
        cz.ChoiceData.from_picks(table, person="person", item="item", items=items)

    data = cz.ChoiceData.from_picks(table[:500], person="person", item="item", items=items)
    for expand_rows in (data.to_frame, lambda: cz.MNL("columns('g*'):age").check(data)):
        with pytest.raises(ValueError, match=r"750,000 rows .* limit is 1,000,000,000"):
            expand_rows()

    with pytest.raises(ValueError, match=r"limit is 100,000,000\. Lower draws="):
        cz.MNL("g1").fit(data, draws=10**8)
