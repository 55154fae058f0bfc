"""Simulated data sets with known true parameters, for examples and recovery studies."""

from choicezoo.datasets.choice_sets import nine_items, random_slates
from choicezoo.datasets.commutes import commutes
from choicezoo.datasets.multi_taste import multi_taste_study
from choicezoo.datasets.recipes import recipes
from choicezoo.datasets.study import Study
from choicezoo.datasets.trips_and_events import dinners, listening

__all__ = [
    "Study",
    "commutes",
    "dinners",
    "listening",
    "multi_taste_study",
    "nine_items",
    "random_slates",
    "recipes",
]
