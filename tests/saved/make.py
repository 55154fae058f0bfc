"""Write a small result of each model class in the current file format.

Run `python -m tests.saved.make` once for each new format version. It overwrites no file.
"""

import numpy as np
import preliz as pz

import choicezoo as cz
from choicezoo.serialization.result_file import FORMAT_VERSION
from tests.support import surveys
from tests.support.group_cases import STORE_UTILITY, make_store_table, read_store_table
from tests.support.low_rank_data import simulate_low_rank_picks
from tests.support.model_cases import CASES, UTILITY, simulate_table
from tests.support.multimodal_posterior import ThreeSegments
from tests.support.paths import SAVED_DIRECTORY
from tests.support.taste_picks import PAPER_COEF, simulate_taste_picks


def simulate_data(case_name):
    case = CASES[case_name]
    return case.read_data(simulate_table(case, 12, 10, seed=0, is_ragged=True))


def estimate_case(case_name, utility=UTILITY, **options):
    return CASES[case_name].create_model(utility).estimate(simulate_data(case_name), **options)


def create_result_factories():
    """Return a function that computes each result, by the prefix of its file name."""
    mixed_logit = cz.MixedLogit(UTILITY, random=["a"], priors={"coef": {"b": pz.Normal(-1, 0.5)}})
    study = cz.datasets.multi_taste_study(
        persons=12, items=60, shown=60, attributes=6, random_seed=0
    )
    trips, venues = cz.datasets.dinners(trips=60, venues=12, random_seed=0)
    trip_options = {"venue": "venue", "origin": ("from_lat", "from_lon"), "venues": venues}
    event_table = cz.datasets.listening(persons=3, events=30, songs=12, random_seed=0)
    events = cz.ChoiceData.from_events(event_table, person="listener", item="song", time="minute")
    survey_table = surveys.make_table(*surveys.draw_survey(30, 4, np.random.default_rng(0)))
    store_data = read_store_table(make_store_table(20, 6))
    picks = simulate_taste_picks(PAPER_COEF[:2, :5] / 2, 20, 30, 30)
    shared_tastes = cz.MultiTaste(f"{picks.utility} + (1 | item)", 2, deviations="shared")
    low_rank_study = simulate_low_rank_picks(20, 30, 5, 1)
    laplace_options = {"method": "laplace", "chains": 1, "draws": 100, "random_seed": 0}
    nuts_options = {"chains": 2, "draws": 50, "random_seed": 0, "progressbar": False}

    return {
        "survey": lambda: cz.MNL("alt + a + b").fit(
            surveys.read_table(survey_table), **laplace_options
        ),
        "modes": lambda: cz.LatentClass("a + b", 2).fit(
            ThreeSegments(0, 15, 2.0).data, **laplace_options
        ),
        "trips": lambda: cz.GeographicChoice(rank="bucketed").estimate(
            cz.ChoiceData.from_trips(trips, **trip_options, alternatives=4)
        ),
        "events": lambda: cz.RepeatChoice(recency="pleco").estimate(events),
        "mixed": lambda: mixed_logit.fit(simulate_data("mixed"), **nuts_options),
        "nested": lambda: estimate_case("nested", "scale(a) + poly(b, 2)"),
        "latent": lambda: estimate_case("latent", random_seed=0),
        "tastes": lambda: cz.MultiTaste("center(x1) + x3 + x5", 3).estimate(
            study.data, random_seed=0
        ),
        "families": lambda: estimate_case("families-shifted", random_seed=0, draws=8),
        "crossed": lambda: estimate_case("crossed-ranked").with_se("clustered"),
        "clusters": lambda: cz.ClusterLogit("columns('x*')", 2).estimate(study.data, random_seed=0),
        "groups": lambda: cz.MNL(STORE_UTILITY).estimate(store_data).with_se("clustered"),
        "groups-fit": lambda: cz.MNL(STORE_UTILITY).fit(store_data, **nuts_options),
        "shared-tastes": lambda: shared_tastes.estimate(picks.data, random_seed=0),
        "shared-tastes-fit": lambda: shared_tastes.fit(picks.data, **nuts_options),
        "low-rank": lambda: cz.MixedLogit(low_rank_study.utility, correlated=True, rank=1).estimate(
            low_rank_study.data, random_seed=0
        ),
    }


if __name__ == "__main__":
    for name, create_result in create_result_factories().items():
        path = SAVED_DIRECTORY / f"{name}-{FORMAT_VERSION}.nc"
        if not path.exists():
            result = create_result()
            result.data.table["expected"] = result.predict()["probability"]
            result.save(path)
