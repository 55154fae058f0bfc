"""Cross-validation by task is rejected if a column depends on earlier choices."""

import pytest

import choicezoo as cz
from choicezoo.cross_validation.leakage import validate_task_holdout
from tests.support.panels import read_panel, simulate_panel


def test_validate_task_holdout_names_column_and_remedy():
    data = read_panel(simulate_panel(coef={"last": 2}))

    validate_task_holdout(cz.MNL("price")._create_problem(data))
    with pytest.raises(ValueError, match=r"determine 'last'.*by='person'"):
        validate_task_holdout(cz.MNL("price + last")._create_problem(data))


def test_loo_by_task_rejects_choice_history_column():
    data = read_panel(simulate_panel(coef={"last": 2}))
    fit = cz.MNL("price + last").fit(data, method="laplace", random_seed=0)

    for cross_validate in (fit.loo, fit.kfold):
        with pytest.raises(ValueError, match="by='person'"):
            cross_validate()
    assert fit.loo("person").n_data_points == len(data.tasks.persons)
    assert "person" in fit.complete()["log_likelihood"].dims
