"""Event data, `RepeatChoice` and its sequence submodels, against loops over each history."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import choicezoo as cz
from choicezoo.sequences.statistics import compute_sequence_statistics
from choicezoo.sequences.timing import TimingModel
from tests.support.specialized_cases import get_event_table, read_events

pytestmark = pytest.mark.filterwarnings("error::choicezoo.ConvergenceWarning")


def compute_repeat_probabilities(songs, times, now, recency, elapsed, quality, window):
    """Return the probability of each song in `songs`, the history before the time `now`.

    `recency`, `elapsed` and `quality` map a lag, a duration and a song to a weight. If `recency`
    is None, only a song's last event counts.
    """
    weights = {}
    for song in set(songs):
        song_times = times[songs == song]
        lags = 1 + (times > song_times[:, None]).sum(axis=1)
        if recency is None:
            weight = elapsed(now - song_times[-1])
        else:
            weight = sum(
                recency(lag) * elapsed(now - time)
                for lag, time in zip(lags, song_times, strict=True)
                if lag <= window
            )
            tail_times = song_times[lags > window]
            if len(tail_times):
                weight += len(tail_times) * recency(window + 1) * elapsed(now - tail_times[-1])
        weights[song] = weight * quality(song)
    return pd.Series(weights) / sum(weights.values())


def make_weight_arguments(estimate):
    """Return the last four arguments of `compute_repeat_probabilities`, from `cz.curves`."""
    curve_weights = np.exp(cz.curves(estimate)["log_weight"])
    songs = estimate.params["item"].to_numpy()
    # The item effects come first in the structural parameters.
    log_weights = estimate._point_estimate.conditional_parameters.structural_parameters
    song_weights = dict(zip(songs, np.exp(log_weights), strict=False))

    def make_step_function(name):
        steps = curve_weights.xs(name) if name in curve_weights else pd.Series({np.inf: 1.0})
        return lambda value: steps.iloc[np.searchsorted(steps.index, value - 1e-6)]

    return {
        "recency": make_step_function("lag") if estimate.model.recency else None,
        "elapsed": make_step_function("elapsed"),
        "quality": song_weights.get,
        "window": estimate.model.window,
    }


@pytest.mark.parametrize("recency", ["free", "pleco", "flat", None])
@pytest.mark.parametrize("has_ties", [False, True])
def test_score_matches_sum_over_history(recency, has_ties):
    table = get_event_table(has_ties).query("listener <= 4")
    model = cz.RepeatChoice(recency=recency, window=7)

    estimate = model.estimate(read_events(table, alternatives=6))

    weight_arguments = make_weight_arguments(estimate)
    expected_loglik = 0.0
    for _, history in table.groupby("listener"):
        songs = history["song"].to_numpy()
        times = history["minute"].to_numpy()
        for song, now in zip(songs, times, strict=True):
            is_past = times < now
            if song in songs[is_past]:
                probabilities = compute_repeat_probabilities(
                    songs[is_past], times[is_past], now, **weight_arguments
                )
                expected_loglik += np.log(probabilities[song])
    assert estimate.data.listed == 6
    assert estimate.score()["loglik"] == pytest.approx(expected_loglik)

    if recency == "pleco":
        power, offset, cutoff, tail = estimate.summary()["estimate"][:4]
        lag = np.append(np.arange(1, 8), 7)
        expected_curve = -power * np.log((lag + offset) / (1 + offset)) - cutoff * (lag - 1)
        expected_curve[-1] += tail
        assert np.allclose(cz.curves(estimate).loc["lag", "log_weight"], expected_curve)


def test_predict_next_events_uses_entire_history():
    table = get_event_table()
    estimate = cz.RepeatChoice(window=7).estimate(read_events())
    now = table["minute"].max() + 3

    predictions = estimate.predict(read_events().next_events(now))

    weight_arguments = make_weight_arguments(estimate)
    for listener, history in table.query("listener <= 3").groupby("listener"):
        actual = predictions[predictions["listener"] == listener].set_index("song")["probability"]
        expected = compute_repeat_probabilities(
            history["song"].to_numpy(), history["minute"].to_numpy(), now, **weight_arguments
        )
        assert dict(actual) == pytest.approx(dict(expected))
    assert len(read_events(time=None).next_events().tasks.person) == 25
    with pytest.raises(ValueError, match="after the last"):
        read_events().next_events(0)


def test_from_events_ignores_row_order_of_ties_unless_ordered():
    table = get_event_table(has_ties=True)
    shuffled_table = table.sample(frac=1, random_state=0)

    assert read_events(shuffled_table).to_frame().equals(read_events(table).to_frame())

    ordered_data = read_events(table, ties="ordered")
    estimate = cz.RepeatChoice(recency="pleco").estimate(ordered_data)
    assert ordered_data.to_frame()["lag"].equals(read_events().to_frame()["lag"])
    assert estimate.params["elapsed"][0] == "up to 0"


def test_from_events_parses_and_validates_times(tmp_path):
    table = get_event_table(has_ties=True)
    model = cz.RepeatChoice(recency="pleco", quality=False)
    dates = pd.Timestamp("2024-03-30", tz="Europe/Paris") + pd.to_timedelta(table["minute"], "min")
    dated_table = table.assign(minute=dates)
    csv_path = tmp_path / "plays.csv"
    dated_table.to_csv(csv_path, index=False)

    expected = model.estimate(read_events(table)).loglik
    for source in (
        dated_table,
        csv_path,
        table.assign(minute=table["minute"].astype(str)),
        table.assign(minute=table["minute"] / 60),
    ):
        assert model.estimate(read_events(source)).loglik == pytest.approx(expected)

    untimed_model = cz.RepeatChoice(time=False)
    expected = untimed_model.estimate(read_events()).loglik
    assert untimed_model.estimate(read_events(time=None)).loglik == pytest.approx(expected)

    with pytest.raises(ValueError, match="time=False"):
        model.estimate(read_events(time=None))
    with pytest.raises(ValueError, match=r"'03/04/2024' in rows 1.*ambiguous"):
        read_events(table.assign(minute="03/04/2024"))
    with pytest.raises(ValueError, match="must hold numbers, as the fitted"):
        model.estimate(read_events(table)).score(read_events(dated_table))
    with pytest.raises(ValueError, match="no repeat"):
        read_events(table.drop_duplicates(["listener", "song"]))


def test_split_holds_out_later_events_without_leakage():
    data = read_events()

    train_data, test_data = data.split(0.3)

    split_time = test_data.times.min()
    assert train_data.times.max() < split_time
    assert len(test_data.times) / len(data.times) == pytest.approx(0.3, abs=0.01)

    table = get_event_table()
    past_data = read_events(table[table["minute"] < split_time])
    assert np.array_equal(train_data.to_frame().astype(float), past_data.to_frame().astype(float))

    actual = cz.RepeatChoice().estimate(train_data)
    expected = cz.RepeatChoice().estimate(past_data)
    assert actual.loglik == pytest.approx(expected.loglik)
    assert np.allclose(cz.stages(actual), cz.stages(expected))
    total_loglik = actual.score(data)["loglik"]
    assert actual.score(test_data)["loglik"] == pytest.approx(total_loglik - actual.loglik)


def test_estimate_recovers_params_with_full_and_sampled_choice_sets():
    template = read_events(cz.datasets.listening(persons=50, events=120, songs=150, random_seed=1))
    model = cz.RepeatChoice(recency="pleco", window=20)
    bucket_count = model.estimate(template).params.sizes["elapsed"]
    true_params = {
        "recency_power": 1.3,
        "recency_offset": 1.0,
        "recency_cutoff": 0.02,
        "recency_tail": -1.0,
        "quality_sd": 0.6,
        "elapsed_effect": -0.1 * np.arange(bucket_count),
    }
    data = model.simulate(template, true_params, random_seed=0)

    estimate = model.estimate(data)
    sampled_estimate = model.estimate(read_events(data.source.events, alternatives=10))

    for name in ("recency_power", "recency_cutoff", "recency_tail", "quality_sd"):
        assert abs(estimate.params[name] - true_params[name]) < 4 * estimate.se[name], name
    effect = estimate.params["elapsed_effect"].to_numpy()
    effect_se = estimate.se["elapsed_effect"].to_numpy()
    reference_bucket = effect_se.argmin()
    expected_effect = -0.1 * (np.arange(len(effect_se)) - reference_bucket)
    assert (abs(effect - expected_effect) <= 4 * effect_se).all()
    sampling_error = abs(sampled_estimate.summary() - estimate.summary())["estimate"]
    assert (sampling_error < sampled_estimate.summary()["se"]).all()
    assert not estimate.ppc(draws=100)["flagged"].any()


def test_ppc_flags_omitted_recency():
    estimate = cz.RepeatChoice(recency="flat", time=False).estimate(read_events())

    ppc_table = estimate.ppc(draws=100)

    assert ppc_table.loc["lifetime", "flagged"].any()
    assert ppc_table.loc["share along lag", "flagged"].any()
    assert not ppc_table.loc["repeat share", "flagged"].any()
    assert {"boredom", "calibration"} < set(ppc_table.index.unique("check"))


def test_compute_sequence_statistics_matches_loop():
    table = cz.datasets.listening(persons=10, events=200, random_seed=0)
    event_counts = []
    gap_ratios = []
    for _, history in table.groupby("listener"):
        for indices in history.reset_index().groupby("song").indices.values():
            if indices[0] >= 40 and indices[-1] < 160:
                event_counts.append(len(indices))
                if len(indices) >= 5:
                    gap_ratios.append((indices[-1] - indices[-2]) / (indices[1] - indices[0]))

    actual = compute_sequence_statistics(read_events(table).source.history, True)

    assert actual["repeat share", "of all events"] == table.duplicated(["listener", "song"]).mean()
    assert actual["lifetime", "events of an item"] == pytest.approx(stats.gmean(event_counts))
    expected_ratio = stats.gmean(gap_ratios)
    assert actual["boredom", "last gap over first, in events"] == pytest.approx(expected_ratio)


def test_novelty_model_estimates_person_repeat_rates():
    rng = np.random.default_rng(0)
    repeat_rate = np.repeat([0.2, 0.8], 20)
    songs = np.where(rng.random((40, 100)) < repeat_rate[:, None], 0, np.arange(100))
    table = pd.DataFrame({"listener": np.repeat(range(40), 100), "song": songs.ravel()})

    estimate = cz.RepeatChoice(recency="flat", time=False).estimate(read_events(table, time=None))

    tendency = cz.stages(estimate).loc["novelty", "tendency"]
    assert tendency["estimate"] > 5 * tendency["se"]
    history = estimate.simulate(random_seed=0).source.history
    # If all persons had the same rate, this standard deviation would be 0.05.
    assert history.is_repeat.reshape(40, 100).mean(axis=1).std() > 0.15


def test_timing_model_recovers_session_and_gap_distributions():
    rng = np.random.default_rng(0)
    session_count = 20_000
    true_params = [0.8, 0.1, 2.5, 2.5, 3, 0, 1.3]
    # Session lengths follow a power law with an exponential cutoff.
    length_grid = np.arange(1, 200)
    length_weights = length_grid**-0.8 * np.exp(-0.1 * length_grid)
    lengths = rng.choice(length_grid, session_count, p=length_weights / length_weights.sum())
    # Gaps are double Pareto within a session, and truncated Pareto between sessions.
    gap_grid = np.geomspace(0.05, 20, 20_000)
    gap_weights = np.where(gap_grid < 3, (gap_grid / 3) ** 1.5, (gap_grid / 3) ** -2.5) * gap_grid
    gaps = rng.choice(gap_grid, lengths.sum(), p=gap_weights / gap_weights.sum())
    session_offsets = np.cumsum(lengths) - lengths
    gaps[session_offsets] = stats.truncpareto(0.3, 1000, scale=20).rvs(session_count, rng)
    table = pd.DataFrame({"listener": 1, "song": np.arange(len(gaps)) % 2, "minute": gaps.cumsum()})

    timing_model = TimingModel(read_events(table).source, 20)

    assert np.allclose(timing_model.build_summary(), true_params, rtol=0.05)

    simulated_times = timing_model.draw_times(np.array([0, len(gaps)]), np.zeros(1), rng)
    refitted_model = TimingModel(read_events(table.assign(minute=simulated_times)).source, 20)
    assert np.allclose(refitted_model.build_summary(), timing_model.build_summary(), rtol=0.07)

    estimate = cz.RepeatChoice(recency="pleco").estimate(read_events())
    simulated_events = estimate.simulate(session=20, random_seed=0).source.events
    assert len(simulated_events) == len(get_event_table())
    assert not np.allclose(simulated_events["minute"], get_event_table()["minute"])


def test_event_data_rejects_changed_choices():
    table = pd.DataFrame({"listener": 1, "song": list("abacb")})
    data = cz.ChoiceData.from_events(table, person="listener", item="song")
    changed_data = data.with_choices([1, 0])

    assert list(data.with_choices(data.tasks.chosen).unsampled().chosen_labels) == ["a", "b"]
    for method in (changed_data.unsampled, changed_data.next_events):
        with pytest.raises(ValueError, match="differ from the events"):
            method()
