"""Simulate trips and listening histories, for examples. Both follow their models exactly."""

import numpy as np
import pandas as pd
from scipy.special import softmax

from choicezoo.utils.typing import RandomSeed
from choicezoo.utils.validation import validate_integer

_KM_PER_DEGREE = 111.2  # near the equator
_DISTRICT_COUNT = 6

_SESSION_BREAK_PROBABILITY = 0.1
_REPEAT_PROBABILITY = 0.6
_MAX_LAG = 50  # events
_MAX_RECENT_MINUTES = 60


def dinners(
    *, trips: int = 3000, venues: int = 400, random_seed: RandomSeed = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Simulate trips to restaurants in a town with dense and sparse districts.

    A venue's choice probability is proportional to the exponential of its quality, times a
    log-normal density of its distance, times a log-normal density of its distance rank. Distance
    has mu = 0.3 and sigma = 1.2, with a floor of 0.1 km. Rank has mu = 4 and sigma = 2.5.

    Parameters
    ----------
    trips : int, default 3000
        Number of trips.
    venues : int, default 400
        Number of venues, at least 2.
    random_seed : int or numpy.random.Generator, optional
        Seed for the simulation.

    Returns
    -------
    trips : pandas.DataFrame
        One row per trip, with the origin ``from_lat`` and ``from_lon`` and the chosen ``venue``.
    venues : pandas.DataFrame
        One row per venue, with ``lat``, ``lon``, ``venue``, ``stars`` and ``true_quality``. The
        quality is normal with standard deviation 0.7, and ``stars`` is a noisy rating of it.

    See Also
    --------
    choicezoo.ChoiceData.from_trips : Read these tables.

    Examples
    --------
    >>> import choicezoo as cz
    >>> trips, venues = cz.datasets.dinners(trips=200, venues=50, random_seed=0)
    >>> list(trips.columns)
    ['from_lat', 'from_lon', 'venue']
    >>> venues.shape
    (50, 5)
    """
    validate_integer("trips", trips, 1)
    validate_integer("venues", venues, 2)
    rng = np.random.default_rng(random_seed)
    district_centers_km = rng.normal(0, 4, (_DISTRICT_COUNT, 2))
    district_sds_km = np.geomspace(0.3, 4, _DISTRICT_COUNT)

    def draw_locations(location_count: int) -> pd.DataFrame:
        district = rng.integers(_DISTRICT_COUNT, size=location_count)
        offsets_km = district_sds_km[district, None] * rng.normal(size=(location_count, 2))
        locations_km = district_centers_km[district] + offsets_km
        return pd.DataFrame(locations_km / _KM_PER_DEGREE, columns=["lat", "lon"])

    venue_table = draw_locations(venues)
    origins = draw_locations(trips)
    quality = rng.normal(0, 0.7, venues)

    chosen_venues = np.empty(trips, int)
    for trip, origin in enumerate(origins.to_numpy()):
        distance = _KM_PER_DEGREE * np.linalg.norm(venue_table.to_numpy() - origin, axis=1)
        log_distance = np.log(np.maximum(distance, 0.1))
        log_rank = np.log(distance.argsort().argsort() + 1)
        utility = (
            quality
            - log_distance
            - (log_distance - 0.3) ** 2 / (2 * 1.2**2)
            - log_rank
            - (log_rank - 4) ** 2 / (2 * 2.5**2)
        )
        chosen_venues[trip] = np.argmax(utility + rng.gumbel(size=venues))

    stars = (3.5 + 0.6 * quality + rng.normal(0, 0.4, venues)).clip(1, 5).round(1)
    venue_table = venue_table.assign(venue=range(1, venues + 1), stars=stars, true_quality=quality)
    return origins.add_prefix("from_").assign(venue=chosen_venues + 1), venue_table


def listening(
    *, persons: int = 60, events: int = 150, songs: int = 200, random_seed: RandomSeed = None
) -> pd.DataFrame:
    """Simulate sessions of song plays, of which about 60% are repeats.

    A repeat copies one of the person's earlier plays. The weight of a play is
    ``(lag + 2) ** -1.2 * exp(-0.02 * lag)``, with the lag capped at 50, times the song's quality.
    It is divided by 3 once the play is an hour old. Log qualities are normal with standard
    deviation 0.6.

    Parameters
    ----------
    persons : int, default 60
        Number of listeners.
    events : int, default 150
        Number of plays for each listener, at least 2.
    songs : int, default 200
        Number of songs, at least 2.
    random_seed : int or numpy.random.Generator, optional
        Seed for the simulation.

    Returns
    -------
    pandas.DataFrame
        One row per play, with the columns ``listener``, ``minute`` and ``song``.

    See Also
    --------
    choicezoo.ChoiceData.from_events : Read this table.

    Examples
    --------
    >>> import choicezoo as cz
    >>> plays = cz.datasets.listening(persons=5, events=40, random_seed=0)
    >>> plays.shape
    (200, 3)
    """
    validate_integer("persons", persons, 1)
    validate_integer("events", events, 2)
    validate_integer("songs", songs, 2)
    rng = np.random.default_rng(random_seed)
    log_quality = rng.normal(0, 0.6, songs)
    log_popularity = -0.7 * np.log(np.arange(1, songs + 1))  # applies to first plays

    shape = (persons, events)
    is_session_break = rng.random(shape) < _SESSION_BREAK_PROBABILITY
    break_minutes = 30 * np.exp(rng.uniform(0, 5, shape))
    song_minutes = rng.lognormal(1.3, 0.4, shape)
    play_times = np.where(is_session_break, break_minutes, song_minutes).cumsum(axis=1).round(2)

    played_songs = np.zeros(shape, int)
    for person_times, person_songs in zip(play_times, played_songs, strict=True):
        for event in range(events):
            past_songs = person_songs[:event]
            new_songs = np.setdiff1d(range(songs), past_songs)
            if event > 0 and (not len(new_songs) or rng.random() < _REPEAT_PROBABILITY):
                lag = np.minimum(np.arange(event, 0, -1), _MAX_LAG)
                is_old = person_times[event] - person_times[:event] > _MAX_RECENT_MINUTES
                log_weight = log_quality[past_songs] - 1.2 * np.log(lag + 2) - 0.02 * lag
                log_weight[is_old] -= np.log(3)
                person_songs[event] = rng.choice(past_songs, p=softmax(log_weight))
            else:
                person_songs[event] = rng.choice(new_songs, p=softmax(log_popularity[new_songs]))

    listener = np.repeat(np.arange(1, persons + 1), events)
    return pd.DataFrame(
        {"listener": listener, "minute": play_times.ravel(), "song": played_songs.ravel() + 1}
    )
