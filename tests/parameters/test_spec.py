"""The specs describe every variable of a model, and the code outside the model follows them."""

from dataclasses import dataclass, replace

import numpy as np
import preliz as pz
import pytest
import xarray as xr

import choicezoo as cz
from choicezoo.parameters.spec import (
    CORRELATION,
    NONNEGATIVE,
    PROBABILITY,
    ParameterSpec,
    PriorType,
)
from choicezoo.problem.covariance import draw_krinsky_robb
from choicezoo.problem.parameter_table import flatten_parameters, parse_params
from tests.support.model_cases import CASES, make_choice_sets, simulate_table

# The estimates are from small samples, and only their structure is tested.
pytestmark = [
    pytest.mark.filterwarnings("ignore::choicezoo.utils.warnings.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::choicezoo.utils.warnings.SeparationWarning"),
]


@dataclass(frozen=True, eq=False)
class ScaledMNL(cz.MNL):
    """A model with a variable whose name occurs nowhere in the library."""

    def _create_parameter_specs(self):
        spec = ParameterSpec(
            "term_width",
            ("term",),
            NONNEGATIVE,
            PriorType.BY_LABEL,
            has_structural_zeros=True,
            defaults_to_zero=True,
        )
        return [*super()._create_parameter_specs(), spec]


def create_problem(model, case=CASES["mnl"]):
    table = make_choice_sets(case.is_binary, 6, 4, np.random.default_rng(0))
    return model._create_problem(case.read_data(table), for_estimation=False)


def assert_params_match_specs(estimate):
    specs = estimate.model.parameter_specs
    point_params = estimate._point_estimate.params
    expected_dims = {
        name: spec.dims
        for name, spec in specs.items()
        if not spec.is_absent_from_posterior or name in point_params
    }
    assert {name: array.dims for name, array in estimate.params.items()} == expected_dims
    assert {name for name, value in point_params.items() if np.size(value)} <= set(specs)
    for name, array in estimate.params.items():
        lower, upper = specs[name].support.closed_bounds
        assert ((lower <= array) & (array <= upper + 1e-12)).all(), name


@pytest.mark.parametrize("case_name", CASES)
def test_estimate_params_match_specs(case_name):
    case = CASES[case_name]
    model = case.create_model()
    options = {"starts": 1} if model.component_dim else {}
    if case.kind == "mixed" or "random" in case.options:
        options["draws"] = 8
    data = case.read_data(simulate_table(case, 30, 30 if case.is_binary else 8, seed=0))
    assert_params_match_specs(model.estimate(data, random_seed=0, **options))


def test_geographic_params_match_specs():
    trips, venues = cz.datasets.dinners(trips=200, venues=15, random_seed=0)
    data = cz.ChoiceData.from_trips(
        trips, venue="venue", origin=("from_lat", "from_lon"), venues=venues
    )
    assert_params_match_specs(cz.GeographicChoice(rank="bucketed").estimate(data))


@pytest.mark.parametrize("recency", ["free", "pleco"])
def test_repeat_params_match_specs(recency):
    plays = cz.datasets.listening(persons=6, events=60, songs=20, random_seed=0)
    data = cz.ChoiceData.from_events(plays, person="listener", item="song", time="minute")
    assert_params_match_specs(cz.RepeatChoice(recency=recency, window=10).estimate(data))


def test_new_variable_is_parsed_and_summarized_by_its_spec():
    problem = create_problem(ScaledMNL("a + b"))
    params = parse_params({"coef": [1, 0], "term_width": {"b": 2}}, problem)
    flat_params = flatten_parameters(problem.to_dataset(params), problem.parameter_specs)
    assert flat_params.to_series().to_dict() == {"coef[a]": 1, "coef[b]": 0, "term_width[b]": 2}
    with pytest.raises(ValueError, match=r"params\['term_width'\] must be finite, from 0 to inf"):
        parse_params({"term_width": {"b": -2}}, problem)


def test_new_variable_prior_is_validated_by_its_spec():
    ScaledMNL("a", priors={"term_width": {"a": pz.HalfNormal(1)}})
    with pytest.raises(ValueError, match=r"term_width lies in \(0, inf\)"):
        ScaledMNL("a", priors={"term_width": pz.Normal(0, 1)})


@pytest.mark.parametrize(
    ("model", "expected_names"),
    [
        (cz.LatentClass("a", 2), ["coef", "share"]),
        (cz.LatentClass("a", 2, "z"), ["coef", "membership_coef"]),
        (cz.MultiTaste("a", 2), ["coef", "coef_sd", "membership"]),
        (cz.MultiTaste("a", 2, membership="z"), ["coef", "coef_sd", "membership_coef"]),
        (CASES["nested"].create_model(), ["coef", "dissimilarity", "dissimilarity_ratio"]),
        (cz.RepeatChoice(), ["quality_sd"]),
    ],
)
def test_only_free_variables_accept_priors(model, expected_names):
    assert list(model._prior_specs) == expected_names


def test_krinsky_robb_draws_stay_within_support():
    specs = {
        "width": ParameterSpec("width", ("x",), NONNEGATIVE),
        "fraction": ParameterSpec("fraction", ("x",), PROBABILITY),
        "matrix": ParameterSpec("matrix", ("x", "x_2"), CORRELATION),
        "ratio": ParameterSpec("ratio", ("x",), NONNEGATIVE, default_bounds=(0, 1)),
    }
    params = {
        "width": np.full(2, 0.1),
        "fraction": np.full(2, 0.5),
        "matrix": np.eye(2),
        "ratio": np.array([0.9, 1.5]),
    }
    factor = dict.fromkeys(params, np.ones((2, 1))) | {"matrix": 1 - np.eye(2)[..., None]}
    draws = draw_krinsky_robb(params, specs, factor, 64)
    stacked = {name: np.array([draw[name] for draw in draws]) for name in params}
    assert stacked["width"].min() >= 0
    assert stacked["fraction"].min() > 0
    assert np.linalg.eigvalsh(stacked["matrix"]).min() > 0
    np.testing.assert_allclose(np.linalg.diagonal(stacked["matrix"]), 1)
    assert stacked["ratio"].max(axis=0).tolist() == [1, 1.5]


def test_item_level_variable_is_not_summarized():
    values = xr.Dataset({"appeal": ("item", [1.0, 2.0])}, {"item": ["p", "q"]})
    spec = ParameterSpec("appeal", ("item",))
    assert flatten_parameters(values, {"appeal": spec}).size == 2
    assert flatten_parameters(values, {"appeal": replace(spec, is_item_level=True)}).size == 0


@pytest.mark.parametrize(
    ("model", "has_subsets", "expected_incidence"),
    [
        (cz.MNL("a"), False, [[1]]),
        (cz.LatentClass("a", 2), False, [[1, 0], [0, 1]]),
        (cz.MultiTaste("a", 1), True, [[1]]),
        (cz.MultiTaste("a", 2), True, [[1, 0], [0, 1], [1, 1]]),
    ],
)
def test_class_incidence(model, has_subsets, expected_incidence):
    problem = create_problem(model)
    assert problem.has_component_subsets is has_subsets
    assert problem.class_incidence.tolist() == expected_incidence


@pytest.mark.parametrize(
    "model", [cz.MNL("a"), cz.RepeatChoice(), cz.GeographicChoice(distance=None, rank=None)]
)
def test_choose_count_rejects_model_without_components(model):
    with pytest.raises(ValueError, match="has no tastes or segments to count"):
        cz.choose_count(model, create_problem(cz.MNL("a")).data, counts=[1, 2])
