"""A fit records the NUTS settings that it ran with, since refits reuse them."""

import pytest

import choicezoo as cz


@pytest.mark.filterwarnings("ignore::choicezoo.ConvergenceWarning")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"nuts": None}, (0.8, 10)),
        ({"target_accept": 0.95, "nuts": {"max_treedepth": 12}}, (0.95, 12)),
        ({"nuts": {"target_accept": 0.9, "maxdepth": 7}}, (0.9, 7)),
    ],
)
def test_fit_records_nuts_options(options, expected):
    table = cz.datasets.commutes(random_seed=0)
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")

    fit = cz.MNL("alt + time + cost").fit(data, draws=20, tune=20, progressbar=False, **options)

    config = fit._metadata.sampler_config
    assert (config.target_accept, config.max_treedepth) == expected
