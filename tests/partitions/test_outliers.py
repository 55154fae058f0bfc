"""`Partitions.estimate` reaches the maximum despite missing-value codes in unchosen rows."""

import numpy as np
import pandas as pd
import pytest

import choicezoo as cz

ROLES = {"choice": "chosen", "alt": "mode", "task": "trip", "person": "person"}
TABLE = cz.datasets.commutes(persons=120, random_seed=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "column", "code", "stride"),
    [
        (cz.MNL("alt + time + cost"), "cost", 99999, 2000),
        (cz.MNL("alt + time + cost"), "time", 9999999, 40),
        (cz.NestedLogit("alt + time + cost", {"road": ["bus", "car"]}), "cost", 99999, 500),
        (cz.LatentClass("time + cost", 2), "cost", 99999, 500),
    ],
    ids=["two codes", "many large codes", "nests", "segments"],
)
def test_estimate_matches_estimate_without_coded_rows(
    model, column, code, stride, tmp_path, monkeypatch
):
    """A coded row has a probability of 0, as if it were absent."""
    monkeypatch.setattr("choicezoo.partitions.estimate.SAMPLE_ROW_COUNT", 1800)
    coded_rows = np.flatnonzero(TABLE["chosen"] == 0)[::stride]
    table = TABLE.copy()
    table.loc[coded_rows, column] = code
    for key, partition in table.groupby(table["person"] % 3):
        partition.to_parquet(tmp_path / f"{key}.parquet")

    actual = cz.Partitions.from_long(tmp_path, **ROLES).estimate(model, se="robust")
    data = cz.ChoiceData.from_long(TABLE.drop(coded_rows), **ROLES)
    expected = model.estimate(data, random_seed=0)

    pd.testing.assert_frame_equal(actual.summary(), expected.summary("robust"), rtol=1e-3)
    assert actual.loglik == pytest.approx(expected.loglik)
    assert actual.notes == expected.notes
