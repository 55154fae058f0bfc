"""The keys of saved files, and the attributes that they store.

The keys are part of the file format and never change, so an attribute can be renamed by editing
only its entry here. Not listed are a model's arguments, which are stored under their public names,
and the keys that the `get_state` and `to_record` methods of encoders and results spell out.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from choicezoo.data.sampled.catalog import CatalogSource
from choicezoo.data.sampled.events import EventSource
from choicezoo.data.sampled.trips import TripSource
from choicezoo.data.task_index import ColumnRoles
from choicezoo.estimation.point_estimate import PointEstimate
from choicezoo.likelihood.likelihood import LikelihoodParameters
from choicezoo.sampling.sampler import SamplerConfig
from choicezoo.utils.diagnostic import Diagnostic, Diagnostics


@dataclass(frozen=True)
class Schema[T]:
    """The stored form of the class `cls`: a record with one key for each attribute."""

    cls: type[T]
    attribute_by_key: Mapping[str, str]

    def to_record(self, instance: T) -> dict[str, Any]:
        """Return the attributes of `instance` under their stored keys."""
        return {key: getattr(instance, name) for key, name in self.attribute_by_key.items()}

    def from_record(self, record: Mapping[str, Any], **other_attributes: Any) -> T:
        """Create an instance. A key that an earlier format lacks leaves its attribute's default."""
        attributes = {
            name: record[key] for key, name in self.attribute_by_key.items() if key in record
        }
        return self.cls(**attributes, **other_attributes)


def _map_keys(*unchanged_keys: str, **attribute_by_key: str) -> dict[str, str]:
    """Map each of `unchanged_keys` to the attribute of that name, and add `attribute_by_key`."""
    return {key: key for key in unchanged_keys} | attribute_by_key


COLUMN_ROLES_SCHEMA = Schema(
    ColumnRoles,
    _map_keys(
        "choice",
        "alt",
        "task",
        "person",
        "available",
        "weight",
        "worst",
        "ranked",
        "outside",
        "stands_for",
        "weight_type",
    ),
)
SAMPLER_CONFIG_SCHEMA = Schema(
    SamplerConfig,
    _map_keys("draws", "tune", "chains", "target_accept", "method", depth="max_treedepth"),
)
LIKELIHOOD_PARAMETERS_SCHEMA = Schema(
    LikelihoodParameters, _map_keys("coef", "log_weight", shape="structural_parameters")
)
# The fields other than arrays and diagnostics. `Estimate` stores the arrays as groups of the file.
POINT_ESTIMATE_SCHEMA = Schema(
    PointEstimate,
    _map_keys(
        "method",
        "loglik",
        "trace",
        "squared_frequencies",
        conditional="is_conditional",
        free="parameter_count",
    ),
)
DIAGNOSTIC_SCHEMA = Schema(Diagnostic, _map_keys("name", "passed", "finding", "remedy"))

_CATALOG_KEYS = _map_keys(
    "choices", "items", "item", "person", "weight", "importance", "weight_type"
)
_TRIP_KEYS = _CATALOG_KEYS | _map_keys("origin", "location", floor="min_distance_km")
_EVENT_KEYS = _map_keys(
    "events", "items", "person", "item", "time", "ties", "rejects_integer_dates", dated="has_dates"
)
# The sources of sampled alternatives, by their stored names.
SOURCE_SCHEMAS: dict[str, Schema[Any]] = {
    "Catalogue": Schema(CatalogSource, _CATALOG_KEYS),
    "Trips": Schema(TripSource, _TRIP_KEYS),
    "Events": Schema(EventSource, _EVENT_KEYS),
}


def encode_diagnostics(diagnostics: Diagnostics) -> list[dict[str, Any]]:
    """Return a record for each diagnostic."""
    return [DIAGNOSTIC_SCHEMA.to_record(diagnostic) for diagnostic in diagnostics]


def decode_diagnostics(records: list[dict[str, Any]]) -> Diagnostics:
    """Return the diagnostics that `encode_diagnostics` stored."""
    return tuple(DIAGNOSTIC_SCHEMA.from_record(record) for record in records)
