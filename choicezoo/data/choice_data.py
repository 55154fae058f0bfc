"""`ChoiceData`, the validated data set that every model takes, and its constructors."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, Self, cast

import numpy as np
import pandas as pd

from choicezoo.data import display
from choicezoo.data.formats import long, wide
from choicezoo.data.formats.binary import prepare_binary_table, select_catalog_rows
from choicezoo.data.read_table import TableLike, read_table
from choicezoo.data.replace_choices import replace_responses
from choicezoo.data.responses import finalize_long_table, validate_response_options
from choicezoo.data.sampled.catalog import CatalogSource
from choicezoo.data.sampled.choice_sets import sample_choice_sets
from choicezoo.data.sampled.events import EventSource, TieHandling
from choicezoo.data.sampled.source import AlternativeSource
from choicezoo.data.sampled.stratified_sampling import resolve_sample_size
from choicezoo.data.sampled.trips import TripSource
from choicezoo.data.task_index import ColumnRoles, TaskIndex, draw_test_mask, index_tasks
from choicezoo.data.validation import validate_table_size
from choicezoo.data.weights import WeightType, validate_weight_type
from choicezoo.utils.labels import make_unknown_name_error
from choicezoo.utils.typing import BoolArray, FloatArray, IntArray, RandomSeed

# (task, alternative) pairs, when the full choice sets are enumerated.
MAX_ENUMERATED_ROWS = 200_000_000
_ROWS_PER_BLOCK = 500_000


@dataclass(frozen=True, eq=False, repr=False)
class ChoiceData:
    """A validated, immutable data set of discrete choices.

    A *person* faces one or more *tasks*. Each task offers a choice set of *alternatives*, of which
    one is chosen. Create an instance with the constructor that matches the rows of your table:

    ==================  ==========================================================
    Constructor         One row for each
    ==================  ==========================================================
    ``from_long``       Alternative of a task
    ``from_wide``       Task
    ``from_picks``      Binary (yes/no) choice by a person on an item
    ``from_catalogue``  Choice of one item from a large catalog
    ``from_trips``      Trip from an origin to one of many venues
    ``from_events``     Consumption of an item by a person
    ==================  ==========================================================

    Each takes a pandas or polars DataFrame, an Arrow table, or the path of a CSV, TSV, Excel or
    Parquet file. The input is never modified, and rows are never dropped to make it valid.

    Parameters
    ----------
    table : pandas.DataFrame
        The data in long format, in the input's row order. ``to_frame`` returns a copy.
    catalogue : pandas.DataFrame or None
        Item attributes, indexed by item, with one row for each of ``tasks.alts``.
    tasks : TaskIndex
        The index of ``table`` by person, task and alternative.
    picks_only : bool, default False
        Whether the input listed only positive binary responses, so that the negative responses
        are implicit.
    source : AlternativeSource, optional
        The catalog, trips or events from which the full choice sets can be regenerated, for data
        whose alternatives may be sampled.

    Examples
    --------
    >>> import choicezoo as cz
    >>> table = cz.datasets.commutes(random_seed=0)
    >>> data = cz.ChoiceData.from_long(
    ...     table, choice="chosen", alt="mode", task="trip", person="person"
    ... )
    >>> data
    ChoiceData(200 persons, 2,000 tasks, 3 alternatives)
    >>> data.attributes
    ['time', 'cost']
    """

    table: pd.DataFrame
    catalogue: pd.DataFrame | None
    tasks: TaskIndex
    picks_only: bool = False
    source: AlternativeSource | None = None

    @classmethod
    def from_long(
        cls,
        table: TableLike,
        *,
        choice: str | None,
        alt: str,
        task: str,
        person: str | None = None,
        available: str | None = None,
        weight: str | None = None,
        weight_type: WeightType | None = None,
        ranked: bool = False,
        worst: str | None = None,
        outside: Any = None,
        stands_for: str | None = None,
    ) -> Self:
        """Read a table in long format, with one row for each alternative of each task.

        The rows may be in any order. Columns that no argument names are attributes, which are
        validated only when a utility formula uses them. A Boolean column may hold 1/0, true/false,
        yes/no, t/f or y/n, in any letter case.

        Parameters
        ----------
        table : DataFrame, str or path-like
            A pandas or polars DataFrame, or the path of a CSV, TSV, Excel or Parquet file.
        choice : str or None
            Column of responses: either a Boolean that marks the chosen row, or the chosen label on
            every row of the task. Pass None for data to predict on or to simulate into.
        alt : str
            Column of alternative labels, which must be unique within a task.
        task : str
            Column of task ids. Tasks are keyed by (person, task), so ids may restart for each
            person.
        person : str, optional
            Column of person ids, for panel data. By default each task has a different person.
        available : str, optional
            Boolean column of availability. An alternative with no row is also unavailable.
            Unavailable rows may have missing attributes.
        weight : str, optional
            Column of non-negative task weights, which must be constant within a task.
        weight_type : {"frequency", "survey"}, optional
            A frequency weight counts identical repeats of a task. A survey weight is an inverse
            sampling probability, whose scale does not matter. By default fractional weights are
            survey weights and integers are frequencies. One integer for each person of a panel is
            ambiguous, and raises an error.
        ranked : bool, default False
            Whether ``choice`` holds ranks: 1 for the best, without gaps. Unranked alternatives
            are blank, or tied for the last rank.
        worst : str, optional
            Column that marks the worst alternative of a best-worst (MaxDiff) response, coded like
            ``choice``. It may equal ``choice``, if that holds 1 for the best, -1 for the worst and
            0 otherwise.
        outside : str or int, optional
            Label of an outside option with utility 0, which is added to every task that lacks it.
            It is the choice wherever no other row is marked.
        stands_for : str, optional
            For choice sets that you sampled yourself, the column of inverse sampling
            probabilities: 1 over each row's probability of being sampled, had it not been chosen.
            Its log is added to the utility.

        Returns
        -------
        ChoiceData
            The validated data.

        Raises
        ------
        ValueError
            If the table does not describe valid choices. The message names the column, the first
            few invalid tasks and a remedy.

        See Also
        --------
        from_wide : Read one row per task.
        from_picks : Read binary choices.

        Examples
        --------
        >>> import pandas as pd
        >>> import choicezoo as cz
        >>> trips = pd.DataFrame(
        ...     [
        ...         ("ana", 1, "bus", 1, 2.0),
        ...         ("ana", 1, "car", 0, 4.5),
        ...         ("ana", 2, "bus", 0, 2.5),
        ...         ("ana", 2, "rail", 1, 3.0),
        ...         ("ben", 1, "bus", 0, 2.0),
        ...         ("ben", 1, "car", 1, 3.5),
        ...     ],
        ...     columns=["traveler", "trip", "mode", "taken", "fare"],
        ... )
        >>> cz.ChoiceData.from_long(
        ...     trips, choice="taken", alt="mode", task="trip", person="traveler"
        ... )
        ChoiceData(2 persons, 3 tasks, 3 alternatives)
        """
        validate_weight_type(weight_type, weight)
        roles = ColumnRoles(
            choice, alt, task, person, available, weight, worst, ranked, outside, stands_for
        )
        long_table, roles = long.prepare_long_table(read_table(table), roles)
        return cls.from_prepared_table(long_table, None, replace(roles, weight_type=weight_type))

    @classmethod
    def from_wide(
        cls,
        table: TableLike,
        *,
        choice: wide.WideColumnSpec | list[str] | None,
        attributes: dict[str, wide.WideColumnSpec],
        available: wide.WideColumnSpec | None = None,
        person: str | None = None,
        weight: str | None = None,
        weight_type: WeightType | None = None,
        ranked: bool = False,
        worst: str | None = None,
        outside: Any = None,
    ) -> Self:
        """Read a table in wide format, with one row for each task.

        The alternatives are all those that ``attributes`` and ``available`` mention. The remaining
        columns describe the task or the person. The resulting long format has the columns ``alt``
        and ``task``. Tasks are numbered by row from 0, unless the table has a column ``task``.

        Parameters
        ----------
        table : DataFrame, str or path-like
            A pandas or polars DataFrame, or the path of a CSV, TSV, Excel or Parquet file.
        choice : str, dict, list of str or None
            Column of chosen labels, or None for data to predict on or to simulate into. If
            ``ranked``, either a pattern or dict of rank columns, as in ``attributes``, or a list
            of the columns that hold the labels of the best, the second best and so on.
        attributes : dict
            For each attribute name, a column pattern such as ``"price.{alt}"``, or a dict from
            alternative to a column name or a constant. An alternative that an attribute omits
            has a missing value for it.
        available : str or dict, optional
            A pattern or dict of Boolean columns or constants, as in ``attributes``. An
            alternative that it omits is always available.
        person : str, optional
            Column of person ids, for panel data. By default each task has a different person.
        weight : str, optional
            Column of non-negative task weights.
        weight_type : {"frequency", "survey"}, optional
            The meaning of ``weight``, inferred by default as in ``from_long``.
        ranked : bool, default False
            Whether ``choice`` describes a ranking.
        worst : str, optional
            Column with the label of the worst alternative of a best-worst (MaxDiff) response.
        outside : str or int, optional
            The label by which ``choice`` names an outside option, whose utility is 0.

        Returns
        -------
        ChoiceData
            The validated data, with no rows for unavailable alternatives.

        Raises
        ------
        ValueError
            If the table does not describe valid choices, or a pattern matches no column. Also if
            a pattern creates an alternative that is never chosen, as a column ``price.total``
            would, unless a dict or ``available`` names it or the labels are numbered from 1.

        See Also
        --------
        from_long : Read one row per alternative.

        Examples
        --------
        >>> import pandas as pd
        >>> import choicezoo as cz
        >>> survey = pd.DataFrame(
        ...     {
        ...         "mode": ["bus", "car", "bus"],
        ...         "fare_bus": [2.0, 2.5, 2.0],
        ...         "fare_car": [4.5, 3.0, None],
        ...         "headway": [10, 30, 15],
        ...         "owns_car": [1, 1, 0],
        ...     }
        ... )
        >>> data = cz.ChoiceData.from_wide(
        ...     survey,
        ...     choice="mode",
        ...     attributes={"fare": "fare_{alt}", "wait": {"bus": "headway", "car": 0}},
        ...     available={"car": "owns_car"},
        ... )
        >>> data.to_frame()
           task  alt  mode  fare  wait
        0     0  bus     1   2.0    10
        1     0  car     0   4.5     0
        2     1  bus     0   2.5    30
        3     1  car     1   3.0     0
        4     2  bus     1   2.0    15
        """
        validate_weight_type(weight_type, weight)
        choice_column = None if ranked else cast(str | None, choice)
        ranks = choice if ranked else None
        long_table, roles = wide.convert_wide_to_long(
            read_table(table),
            choice_column,
            attributes,
            available,
            person,
            weight,
            worst,
            ranks,
            outside,
        )

        roles = replace(roles, ranked=ranked, outside=outside, weight_type=weight_type)
        validate_response_options(roles)
        long_table = finalize_long_table(long_table, roles, np.ones(len(long_table), bool))
        return cls.from_prepared_table(long_table, None, roles)

    @classmethod
    def from_picks(
        cls,
        table: TableLike,
        *,
        person: str,
        item: str,
        picked: str | None = None,
        items: TableLike | None = None,
        observed: bool = True,
        weight: str | None = None,
        weight_type: WeightType | None = None,
    ) -> Self:
        """Read picks: binary (yes/no) choices, with one row for each person and item.

        Each binary choice is one task, in which the item competes with an option of utility 0.

        Parameters
        ----------
        table : DataFrame, str or path-like
            A pandas or polars DataFrame, or the path of a CSV, TSV, Excel or Parquet file.
        person : str
            Column of person ids.
        item : str
            Column of item labels, in both ``table`` and ``items``.
        picked : str, optional
            Boolean column of responses. By default ``table`` lists only positive responses, once
            each, and every other item of ``items`` is a negative response for that person. On
            those added rows, columns that are constant within every person are copied, and other
            columns are missing. Persons times items may then be at most 50 million.
        items : DataFrame, str or path-like, optional
            A catalog with one row of attributes for each item. Required if the responses are
            observed and ``picked`` is None.
        observed : bool, default True
            If False, ``table`` has no responses, and lists the binary choices to predict.
        weight : str, optional
            Column of non-negative weights. If ``picked`` is None, it must be constant within a
            person.
        weight_type : {"frequency", "survey"}, optional
            The meaning of ``weight``, inferred by default as in ``from_long``.

        Returns
        -------
        ChoiceData
            The validated data.

        Raises
        ------
        ValueError
            If a response is not Boolean, an item is absent from ``items`` or repeated in it, or
            both tables have a column of the same name other than ``item``.

        Examples
        --------
        >>> import pandas as pd
        >>> import choicezoo as cz
        >>> films = pd.DataFrame({"film": ["Alien", "Heat", "Up"], "hours": [1.9, 2.8, 1.6]})
        >>> watched = pd.DataFrame({"viewer": [1, 1, 2], "film": ["Alien", "Up", "Heat"]})
        >>> cz.ChoiceData.from_picks(watched, person="viewer", item="film", items=films)
        ChoiceData(2 persons, 6 yes/no decisions, 3 items, 50.0% picked)
        """
        validate_weight_type(weight_type, weight)
        catalog = None if items is None else read_table(items)
        long_table, catalog, roles = prepare_binary_table(
            read_table(table), catalog, person, item, picked, observed, weight
        )
        data = cls.from_prepared_table(long_table, catalog, replace(roles, weight_type=weight_type))
        return replace(data, picks_only=observed and picked is None)

    @classmethod
    def from_catalogue(
        cls,
        table: TableLike,
        *,
        item: str,
        items: TableLike,
        person: str | None = None,
        weight: str | None = None,
        weight_type: WeightType | None = None,
        importance: str | None = None,
        alternatives: int | None = None,
        observed: bool = True,
        random_seed: RandomSeed = 0,
    ) -> Self:
        """Read choices from one large catalog, and sample the alternatives of each task.

        Every item is available in every task. The items are divided into strata, and one is drawn
        from each, with the chosen item representing its own stratum. The added column
        ``stands_for`` holds the stratum size, whose log corrects the utility. The correction is
        valid only for a plain logit, so other models reject sampled data.

        Parameters
        ----------
        table : DataFrame, str or path-like
            One row for each choice. Tasks are numbered by row from 0, unless it has a column
            ``task``.
        item : str
            Column of item labels: the chosen item in ``table``, and the key of ``items``.
        items : DataFrame, str or path-like
            The catalog, with one row of attributes for each item.
        person : str, optional
            Column of person ids. By default each task has a different person.
        weight : str, optional
            Column of non-negative task weights.
        weight_type : {"frequency", "survey"}, optional
            The meaning of ``weight``, inferred by default as in ``from_long``.
        importance : str, optional
            Column of ``items``, such as last year's sales, whose total is about equal in every
            stratum. Items are thus sampled about in proportion to it. By default the strata have
            equal sizes.
        alternatives : int, optional
            Number of alternatives to sample for each task, at least 2. The default is 100, reduced
            to as few as 12 to keep the table near 12 million rows.
        observed : bool, default True
            If False, ``table`` has no ``item`` column, and lists the tasks to predict.
        random_seed : int, numpy.random.Generator or None, default 0
            Seed for the sample. The fixed default makes two readings of a table comparable.

        Returns
        -------
        ChoiceData
            The sampled data. ``unsampled`` restores the full choice sets.

        References
        ----------
        McFadden, D. (1978). Modeling the choice of residential location. In *Spatial Interaction
        Theory and Planning Models*, 75-96. North-Holland.

        Examples
        --------
        >>> import choicezoo as cz
        >>> trips, venues = cz.datasets.dinners(trips=200, venues=50, random_seed=0)
        >>> cz.ChoiceData.from_catalogue(trips, item="venue", items=venues, alternatives=10)
        ChoiceData(200 tasks, 50 alternatives, 10 sampled for each task)
        """
        validate_weight_type(weight_type, weight)
        source = CatalogSource(
            read_table(table),
            read_table(items),
            item,
            person,
            weight,
            importance,
            weight_type=weight_type,
        )
        return cls._from_catalog_source(source, observed, alternatives, random_seed)

    @classmethod
    def from_trips(
        cls,
        table: TableLike,
        *,
        venue: str,
        origin: tuple[str, str],
        venues: TableLike,
        location: tuple[str, str] = ("lat", "lon"),
        person: str | None = None,
        weight: str | None = None,
        weight_type: WeightType | None = None,
        floor: float = 0.1,
        alternatives: int | None = None,
        observed: bool = True,
        random_seed: RandomSeed = 0,
    ) -> Self:
        """Read trips from an origin to one of many venues, and sample the venues of each trip.

        Venues are sampled as in ``from_catalogue``, from strata that widen with distance. Each
        row gains two attributes: ``distance``, the great-circle distance in km, and ``rank``,
        which is 1 plus the number of all venues that are nearer to the origin.

        Parameters
        ----------
        table : DataFrame, str or path-like
            One row for each trip. Trips are numbered by row from 0, unless it has a column
            ``trip``.
        venue : str
            Column of venue labels: the destination in ``table``, and the key of ``venues``.
        origin : tuple of (str, str)
            The (latitude, longitude) columns of ``table``, in decimal degrees.
        venues : DataFrame, str or path-like
            One row for each venue, with its coordinates and any attributes.
        location : tuple of (str, str), default ("lat", "lon")
            The (latitude, longitude) columns of ``venues``, in decimal degrees.
        person : str, optional
            Column of person ids. By default each trip has a different person.
        weight : str, optional
            Column of non-negative trip weights.
        weight_type : {"frequency", "survey"}, optional
            The meaning of ``weight``, inferred by default as in ``from_long``.
        floor : float, default 0.1
            Minimum ``distance`` in km, to which shorter distances are raised. Set it to the
            precision of the coordinates. It does not affect ``rank``.
        alternatives : int, optional
            Number of venues to sample for each trip, with the default of ``from_catalogue``.
        observed : bool, default True
            If False, ``table`` has no ``venue`` column, and lists the trips to predict.
        random_seed : int, numpy.random.Generator or None, default 0
            Seed for the sample.

        Returns
        -------
        ChoiceData
            The sampled data, which ``GeographicChoice`` requires.

        Raises
        ------
        ValueError
            If a coordinate is missing or out of range, or latitude and longitude appear to be
            swapped in one of the tables.

        Examples
        --------
        >>> import choicezoo as cz
        >>> trips, venues = cz.datasets.dinners(trips=200, venues=50, random_seed=0)
        >>> data = cz.ChoiceData.from_trips(
        ...     trips, venue="venue", origin=("from_lat", "from_lon"), venues=venues
        ... )
        >>> data.attributes[:2]
        ['distance', 'rank']
        """
        validate_weight_type(weight_type, weight)
        source = TripSource(
            read_table(table),
            read_table(venues),
            venue,
            person,
            weight,
            weight_type=weight_type,
            origin=origin,
            location=location,
            min_distance_km=floor,
        )
        return cls._from_catalog_source(source, observed, alternatives, random_seed)

    @classmethod
    def from_events(
        cls,
        table: TableLike,
        *,
        person: str,
        item: str,
        time: str | None = None,
        items: TableLike | None = None,
        ties: TieHandling = "together",
        alternatives: int | None = None,
        random_seed: RandomSeed = 0,
    ) -> Self:
        """Read consumption histories, in which each repeat consumption is a task.

        The choice set of a repeat is the items that the person consumed earlier, sampled from
        strata that widen with recency rank. Each row has the attributes ``latest`` (the number of
        the person's latest event with that item), ``lag`` (the number of events since then) and
        ``count`` (how often the person has consumed it). With ``time`` it also has ``elapsed``
        (the time since then) and ``popularity`` (how often anyone has consumed it).

        Parameters
        ----------
        table : DataFrame, str or path-like
            One row for each consumption event. Only the columns named below are kept.
        person : str
            Column of person ids.
        item : str
            Column of item labels, in both ``table`` and ``items``.
        time : str, optional
            Column of numbers, which keep their unit, or of ISO 8601 dates or durations, which are
            converted to minutes. By default each person's rows are in chronological order.
        items : DataFrame, str or path-like, optional
            A catalog with one row of attributes for each item.
        ties : {"together", "ordered"}, default "together"
            How to treat a person's simultaneous events. With "together", none is in the history
            of another. With "ordered", they occur in row order.
        alternatives : int, optional
            Maximum number of items to sample for each repeat, with the default of
            ``from_catalogue``.
        random_seed : int, numpy.random.Generator or None, default 0
            Seed for the sample.

        Returns
        -------
        ChoiceData
            The sampled data, which ``RepeatChoice`` requires.

        Raises
        ------
        ValueError
            If there is no repeat, or ``time`` cannot be parsed or holds dates written as
            integers, such as 20240131.

        Examples
        --------
        >>> import pandas as pd
        >>> import choicezoo as cz
        >>> plays = pd.DataFrame({"listener": 1, "song": ["a", "b", "a", "c", "b"]})
        >>> data = cz.ChoiceData.from_events(plays, person="listener", item="song")
        >>> data
        ChoiceData(1 person, 2 repeats among 5 events, 3 alternatives)
        >>> data.attributes
        ['latest', 'lag', 'count']
        """
        catalog = None if items is None else read_table(items)
        events = EventSource.from_table(read_table(table), catalog, person, item, time, ties)
        return cls.from_event_source(events, alternatives, np.random.default_rng(random_seed))

    @classmethod
    def from_event_source(
        cls, events: EventSource, sample_size: int | None, rng: np.random.Generator
    ) -> Self:
        """Create a task with up to `sample_size` alternatives for each repeat in `events`."""
        repeat_indices = events.repeat_indices
        if not len(repeat_indices):
            raise ValueError(
                f"No {events.person} has the same {events.item} at two times, so there is no "
                "repeat to model. Check those columns."
            )
        chosen_labels = events.item_labels[events.history.item[repeat_indices]]
        return cls.from_source(events, repeat_indices, chosen_labels, sample_size, rng)

    @classmethod
    def _from_catalog_source(
        cls, source: CatalogSource, observed: bool, sample_size: int | None, random_seed: RandomSeed
    ) -> Self:
        """Validate `source`, and sample the alternatives of all its tasks."""
        source = source.validate_tables(observed)
        chosen_labels = pd.Index(source.choices[source.item]) if observed else None
        task_indices = np.arange(len(source.choices))
        rng = np.random.default_rng(random_seed)
        data = cls.from_source(source, task_indices, chosen_labels, sample_size, rng)
        # Store the inferred weight type, since a subset of the tasks could imply a different one.
        return replace(data, source=replace(source, weight_type=data.tasks.roles.weight_type))

    @classmethod
    def from_source(
        cls,
        source: AlternativeSource,
        task_indices: IntArray,
        chosen_labels: pd.Index | None,
        sample_size: int | None,
        rng: np.random.Generator,
    ) -> Self:
        """Sample up to `sample_size` alternatives for each of the `task_indices` of `source`."""
        sample_size = resolve_sample_size(sample_size, source.get_choice_set_sizes(task_indices))
        table = source.sample_long_table(task_indices, chosen_labels, sample_size, rng)
        roles = source.roles if chosen_labels is not None else replace(source.roles, choice=None)
        return replace(cls.from_prepared_table(table, source.catalog, roles), source=source)

    @classmethod
    def from_prepared_table(
        cls, table: pd.DataFrame, catalog: pd.DataFrame | None, roles: ColumnRoles
    ) -> Self:
        """Index a long table whose choice and availability columns are already coded 1 or 0."""
        tasks = index_tasks(table, roles)
        if catalog is not None:
            catalog = select_catalog_rows(catalog, tasks.alts)
        return cls(table, catalog, tasks)

    @cached_property
    def source_task_indices(self) -> IntArray:
        """The index of each task in `source`."""
        assert self.source is not None
        first_rows = self.tasks.rows[self.tasks.task_offsets[:-1]]
        return self.source.get_task_indices(self.table.iloc[first_rows])

    @cached_property
    def chosen_labels(self) -> pd.Index:
        """The label of each task's chosen alternative, with tasks sorted by person and task id.

        It raises ``ValueError`` for binary choices, and for data without choices.
        """
        if self.tasks.chosen is None or self.tasks.is_binary:
            raise ValueError(
                "chosen_labels needs observed choices from choice sets. For binary choices, read "
                "the responses from to_frame()."
            )
        chosen_rows = self.tasks.task_offsets[:-1] + self.tasks.chosen
        return self.tasks.alts[self.tasks.alt[chosen_rows]]

    @property
    def times(self) -> FloatArray | None:
        """The time of each task for data from ``from_events``, and otherwise None.

        Without a time column, it is the event's relative position in its person's sequence.
        """
        return None if self.source is None else self.source.get_task_times(self.source_task_indices)

    @property
    def listed(self) -> int | None:
        """The largest number of alternatives in a task, or None if no choice set is sampled."""
        stands_for = self.tasks.roles.stands_for
        if stands_for and (self.table[stands_for] != 1).any():
            return int(np.diff(self.tasks.task_offsets).max())
        return None

    def sample_alternatives(self, alternatives: int, random_seed: RandomSeed = 0) -> Self:
        """Sample the alternatives of each task, to fit a logit to large choice sets faster.

        The sample is stratified and corrected as in ``from_catalogue``. The omitted rows are not
        kept, so use the original data to score and predict.

        Parameters
        ----------
        alternatives : int
            Maximum number of alternatives in a task, including the chosen one. At least 2.
        random_seed : int, numpy.random.Generator or None, default 0
            Seed for the sample.

        Returns
        -------
        ChoiceData
            The same tasks with fewer rows, and the added column ``stands_for``.

        Raises
        ------
        ValueError
            If the data are binary choices, rankings or best-worst responses, have an outside
            option, or are already sampled.

        Examples
        --------
        >>> import choicezoo as cz
        >>> data = cz.datasets.random_slates(range(20), tasks=100, sizes=[20], random_seed=0)
        >>> data.sample_alternatives(5).listed
        5
        """
        rng = np.random.default_rng(random_seed)
        table, roles = sample_choice_sets(self.table, self.tasks, alternatives, rng)
        return self.from_prepared_table(table, self.catalogue, roles)

    def unsampled(self, tasks: slice = slice(None)) -> Self:
        """Restore the full choice sets of data whose alternatives were sampled on reading.

        Parameters
        ----------
        tasks : slice, default slice(None)
            The range of tasks to return, in order of person and task id. By default all.

        Returns
        -------
        ChoiceData
            Those tasks with all of their alternatives.

        Raises
        ------
        ValueError
            If the data are not from ``from_catalogue``, ``from_trips`` or ``from_events``, if
            ``with_choices`` changed the choices of event data, or if the result would exceed 100
            million rows.

        Examples
        --------
        >>> import choicezoo as cz
        >>> trips, venues = cz.datasets.dinners(trips=200, venues=50, random_seed=0)
        >>> data = cz.ChoiceData.from_catalogue(trips, item="venue", items=venues, alternatives=10)
        >>> len(data.table), len(data.unsampled().table)
        (2000, 10000)
        """
        if self.source is None:
            raise ValueError(
                "unsampled() needs data from from_catalogue, from_trips or from_events. Only those "
                "keep the alternatives that they omit."
            )
        task_indices = self.source_task_indices[tasks]
        chosen_labels = None if self.tasks.chosen is None else self.chosen_labels[tasks]
        return self._build_full_choice_sets(self.source, task_indices, chosen_labels)

    def _build_full_choice_sets(
        self, source: AlternativeSource, task_indices: IntArray, chosen_labels: pd.Index | None
    ) -> Self:
        """Return the `task_indices` of `source` with a sample size that covers all alternatives."""
        sample_size = max(int(source.get_choice_set_sizes(task_indices).max()), 2)
        rng = np.random.default_rng(0)
        return self.from_source(source, task_indices, chosen_labels, sample_size, rng)

    def next_events(self, at: Any = None) -> Self:
        """Create one task for each person's next repeat consumption, to predict on.

        Parameters
        ----------
        at : float, str or datetime, optional
            Time of the next event, later than every observed one and of the same kind as the time
            column. Required if the events have times, and not allowed otherwise.

        Returns
        -------
        ChoiceData
            Tasks without choices, each of which offers every item that its person has consumed.

        Raises
        ------
        ValueError
            If the data are not from ``from_events``, ``with_choices`` changed their choices, or
            ``at`` is invalid.

        Examples
        --------
        >>> import pandas as pd
        >>> import choicezoo as cz
        >>> plays = pd.DataFrame({"listener": 1, "song": ["a", "b", "a", "c", "b"]})
        >>> data = cz.ChoiceData.from_events(plays, person="listener", item="song")
        >>> data.next_events().to_frame()[["song", "lag", "count"]]
          song  lag  count
        0    b    1      2
        1    c    2      1
        2    a    3      2
        """
        if not isinstance(self.source, EventSource):
            raise ValueError("next_events() needs data from ChoiceData.from_events.")
        if self.tasks.chosen is not None:
            self.source.validate_chosen_labels(self.source_task_indices, self.chosen_labels)
        events = self.source.with_next_events(at)
        return self._build_full_choice_sets(events, events.repeat_indices, None)

    def iter_blocks(self) -> Iterator[Self]:
        """Iterate over ranges of tasks with their full choice sets, each of which fits in memory.

        Data that are not sampled, or that have no `source`, are one block.
        """
        if self.source is None or self.listed is None:
            return iter([self])

        cumulative_rows = np.cumsum(self.source.get_choice_set_sizes(self.source_task_indices))
        row_count = cumulative_rows[-1]
        if row_count > MAX_ENUMERATED_ROWS:
            raise ValueError(
                f"These tasks have {row_count:,} alternatives in all, and the limit for "
                f"enumerating them is {MAX_ENUMERATED_ROWS:,}. Use a subset of the tasks, from "
                f"split(test={MAX_ENUMERATED_ROWS / row_count / 2:.1g})."
            )
        block_starts = np.unique(cumulative_rows // _ROWS_PER_BLOCK, return_index=True)[1]
        block_offsets = [*block_starts, len(cumulative_rows)]
        return (self.unsampled(slice(start, stop)) for start, stop in pairwise(block_offsets))

    @property
    def attributes(self) -> list[Hashable]:
        """The attribute names: columns of the table and then the catalog that have no role.

        Columns with a role, such as the choice, alternative, task and person, are excluded.
        """
        role_columns = self.tasks.roles.columns.values()
        names = [*self.table, *([] if self.catalogue is None else self.catalogue)]
        return [name for name in names if name not in role_columns]

    def column(self, name: Hashable, where: str) -> pd.Series:
        """Return a column of the table or the catalog, for the available rows in sorted order.

        Parameters
        ----------
        name : hashable
            The column name.
        where : str
            The argument that supplied ``name``, such as ``"by="``, for the error message.

        Returns
        -------
        pandas.Series
            One value for each available row, sorted by person, task and alternative.

        Raises
        ------
        ValueError
            If neither the table nor the catalog has the column.
        """
        if name in self.table:
            return self.table[name].iloc[self.tasks.rows]
        if self.catalogue is not None and name in self.catalogue:
            return self.catalogue[name].iloc[self.tasks.alt]
        raise make_unknown_name_error(
            "column", name, dict.fromkeys([*self.attributes, *self.table]), where
        )

    def to_frame(self) -> pd.DataFrame:
        """Return the data in long format, with the input's column names and labels.

        Returns
        -------
        pandas.DataFrame
            A copy with one row for each alternative of each task, joined with any catalog columns.
            Choices and availability are coded 1 or 0, and rankings hold ranks. A long input keeps
            its row order, and added outside options come last.

        Examples
        --------
        >>> import pandas as pd
        >>> import choicezoo as cz
        >>> films = pd.DataFrame({"film": ["Alien", "Up"], "hours": [1.9, 1.6]})
        >>> watched = pd.DataFrame({"viewer": [1], "film": ["Up"]})
        >>> cz.ChoiceData.from_picks(watched, person="viewer", item="film", items=films).to_frame()
           viewer   film  picked  hours
        0       1  Alien       0    1.9
        1       1     Up       1    1.6
        """
        if self.catalogue is None:
            return self.table.copy()
        validate_table_size(len(self.table), self.catalogue.shape[1], "The long form")
        item_indices = np.empty(len(self.table), np.int64)
        item_indices[self.tasks.rows] = self.tasks.alt
        item_attributes = self.catalogue.iloc[item_indices].reset_index(drop=True)
        return pd.concat([self.table, item_attributes], axis=1)

    def split(
        self,
        test: float = 0.2,
        by: Literal["task", "person"] = "task",
        random_seed: RandomSeed = None,
    ) -> tuple[Self, Self]:
        """Split the tasks into a training set and a test set.

        Parameters
        ----------
        test : float, default 0.2
            Fraction of the tasks or persons to hold out, strictly between 0 and 1.
        by : {"task", "person"}, default "task"
            With "person", hold out random persons. With "task", hold out that fraction of each
            person's tasks at random, leaving each person at least one for training. Binary choices
            are stratified, so both sets keep each person's positive rate. For data from
            ``from_events``, "task" holds out the latest repeats, which keep their full history.
        random_seed : int or numpy.random.Generator, optional
            Seed for the split.

        Returns
        -------
        train : ChoiceData
            The training set.
        test : ChoiceData
            The test set.

        Raises
        ------
        ValueError
            If either set would be empty.

        Examples
        --------
        >>> import choicezoo as cz
        >>> table = cz.datasets.commutes(random_seed=0)
        >>> data = cz.ChoiceData.from_long(
        ...     table, choice="chosen", alt="mode", task="trip", person="person"
        ... )
        >>> train, test = data.split(test=0.25, by="person", random_seed=0)
        >>> test
        ChoiceData(50 persons, 500 tasks, 3 alternatives)
        """
        if not 0 < test < 1:
            raise ValueError(f"test is the fraction to hold out, between 0 and 1, not {test}.")
        if by not in ("task", "person"):
            raise ValueError(f"by must be 'task' or 'person', not {by!r}.")

        rng = np.random.default_rng(random_seed)
        train_source = self.source
        test_source = self.source
        if isinstance(self.source, EventSource):
            is_test_event = self.source.draw_test_mask(test, by, rng)
            is_test = is_test_event[self.source_task_indices]
            train_source = self.source.with_included_events(~is_test_event)
            test_source = self.source.with_included_events(is_test_event)
        else:
            is_test = draw_test_mask(self.tasks, test, by, rng)
        if is_test.all() or not is_test.any():
            raise ValueError(
                f"Holding out {test:.0%} by {by} leaves one part empty. Change test or by."
            )

        train_data = replace(self._select_tasks(~is_test), source=train_source)
        test_data = replace(self._select_tasks(is_test), source=test_source)
        return train_data, test_data

    def with_items(self, keep: BoolArray) -> Self:
        """Select the binary choices on a subset of the items.

        Parameters
        ----------
        keep : numpy.ndarray of bool
            A mask with one element for each item of ``tasks.alts``, the sorted item labels.

        Returns
        -------
        ChoiceData
            The positive and negative responses to the selected items.

        Raises
        ------
        ValueError
            If the data are not from ``from_picks``.
        """
        if not self.tasks.is_binary:
            raise ValueError(
                "with_items() needs binary choices, from from_picks: a choice set would lose "
                "alternatives."
            )
        return self._select_tasks(keep[self.tasks.alt])

    def _select_tasks(self, task_mask: BoolArray) -> Self:
        """Return the tasks where `task_mask` is true, without `source`."""
        table = self.table[task_mask[self.tasks.task_of_table_row]].reset_index(drop=True)
        subset = self.from_prepared_table(table, self.catalogue, self.tasks.roles)
        return replace(subset, picks_only=self.picks_only)

    def with_choices(self, chosen: IntArray) -> Self:
        """Return the same tasks with different responses.

        Parameters
        ----------
        chosen : array-like of int
            For each task, in order of person and task id, the index from 0 of the chosen
            alternative among the task's available ones, which are sorted by label with any outside
            option first. For binary choices, 0 is a positive response and -1 a negative one. For
            rankings the shape may be (task, rank position), padded with -1. For best-worst
            responses it may be (task, 2), with the worst in the second column.

        Returns
        -------
        ChoiceData
            A copy with the new responses. Data without choices gain a choice column.

        Raises
        ------
        ValueError
            If ``chosen`` has the wrong shape or dtype, or an index is out of range or repeated.
        """
        table, tasks = replace_responses(self.table, self.tasks, np.array(chosen), self.attributes)
        return replace(self, table=table, tasks=tasks)

    def __repr__(self) -> str:
        return f"ChoiceData({display.format_data_size(self)})"

    def _repr_html_(self) -> str:
        return display.build_data_summary(self).to_html()


def validate_choice_data(data: Any) -> None:
    """Raise `TypeError` unless `data` is a `ChoiceData`."""
    if not isinstance(data, ChoiceData):
        raise TypeError(
            f"The data must be a ChoiceData, not a {type(data).__name__}. Make one with "
            "ChoiceData.from_long, from_wide or from_picks."
        )
