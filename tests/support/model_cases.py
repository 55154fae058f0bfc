"""Model configurations with known parameters, and tables that are simulated from them.

The tests that apply to all models are parametrized over `CASES`. Add a case for a new model.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import stats

import choicezoo as cz
from tests.support import numpy_likelihoods

UTILITY = "a + b + c"
COEF = np.array([1.0, -0.7, 0.4])
TASTE_COEF = np.array([[-2.0, 2.0, 0.0, 0.3], [-2.0, -0.5, 2.0, -0.3]])

NESTS = {"odd": ["p", "r"], "even": ["q", "s"]}  # interleaved, and "t" is in no nest
MULTILEVEL_NESTS = {"outer": ["p", {"inner": ["r", "t"]}], "even": ["q", "s"]}
OVERLAPPING_NESTS = {"odd": ["p", "r", "t"], "even": ["q", "s", "t"]}

_ATTRIBUTES = ["a", "b", "c"]
_SKEWED_FAMILIES = ("lognormal", "-lognormal", "censored", "-censored")
_ITEM_SD = 0.5
_ITEM_EFFECTS = np.random.default_rng(0).normal(0, _ITEM_SD, 1000)
_QUADRATURE_NODE_COUNT = 2_000_000
# The sign of the utility in each stage of a response, by response type.
_STAGE_SIGNS = {"rank": [1, 1, 1], "worst": [1, -1]}


def compute_person_covariate(person):
    """Return the person covariate `z` for the ids in `person`."""
    return 5.0 + 2 * (np.asarray(person) % 3)


def _to_person_ids(ids_or_count):
    return np.arange(ids_or_count) if np.ndim(ids_or_count) == 0 else ids_or_count


def _find_skewed_indices(families):
    return [index for index, family in enumerate(families) if family in _SKEWED_FAMILIES]


def _compute_person_coefficients(params, families, centered_z, rng):
    """Return the persons' underlying normals and their coefficients.

    The normals are drawn with `rng`, or read from `params` if `rng` is None.
    """
    population_mean = np.array(params["coef"], float)
    sd = np.array(params["coef_sd"])
    if skewed_indices := _find_skewed_indices(families):
        population_mean[..., skewed_indices] = params["normal_mean"]
        sd[..., skewed_indices] = params["normal_sd"]

    if "coef_shift" in params:
        shift = np.array(params["coef_shift"])[..., 0]
    else:
        shift = np.zeros_like(population_mean)
    for index, family in enumerate(families):
        if family == "lognormal":  # convert the shift to the log scale
            shift[index] /= stats.lognorm(sd[index], scale=np.exp(population_mean[index])).mean()
    mean = population_mean + np.multiply.outer(centered_z, shift)

    normals = mean.copy()
    if rng is None:
        is_random = np.atleast_2d(sd)[0] > 0
        normals[..., is_random] = params.get("person_normal", params.get("person_coef"))
    else:
        noise = rng.normal(size=mean.shape)
        if "coef_corr" in params:
            noise = np.matvec(np.linalg.cholesky(params["coef_corr"]), noise)
        normals += sd * noise

    columns = [
        numpy_likelihoods.transform_to_natural_scale(
            family, normals[..., index], mean[..., index], sd[..., index]
        )
        for index, family in enumerate(families)
    ]
    return normals, np.stack(columns, axis=-1)


def _add_shared_deviations(params, person_count, rng):
    """Return the coefficients (person, taste, term), with the noise in `params` or from `rng`."""
    coef = np.asarray(params["coef"])
    if "person_noise" in params:
        person_noise, taste_noise = params["person_noise"], params["taste_noise"]
    else:
        person_noise = rng.normal(size=(person_count, coef.shape[1]))
        taste_noise = rng.normal(size=(person_count, len(coef)))
    coef = coef + (params["coef_sd"] * person_noise)[:, None]
    coef[..., 0] += params["taste_sd"] * taste_noise
    return coef


@dataclass(frozen=True)
class ModelCase:
    """A model class with its options, the true parameters and the type of response."""

    kind: str  # the `kind` argument of the functions in `numpy_likelihoods`
    model_class: type
    true_params: dict
    options: dict = field(default_factory=dict)
    is_binary: bool = False
    response_type: str | None = None  # "rank", "worst" or "outside"
    nest_labels: tuple = ()  # the labels of a network's nests, and those of its allocations
    has_item_effects: bool = False  # on picks, whose column "task" is the item

    def create_model(self, utility=UTILITY, **options):
        group_terms = " + (1 | task)" if self.has_item_effects else ""
        return self.model_class(utility + group_terms, **self.options | options)

    def get_simulation_params(self, item_count):
        """Return `true_params` with any effects of the first `item_count` items."""
        if not self.has_item_effects:
            return self.true_params
        return self.true_params | {"group_sd": _ITEM_SD, "group_effect": _ITEM_EFFECTS[:item_count]}

    def read_data(self, frame):
        return read_data(frame, self.is_binary, self.response_type)

    @property
    def has_zero_utility_option(self):
        return self.is_binary or self.response_type == "outside"

    @property
    def terms(self):
        if self.has_zero_utility_option or self.kind == "tastes":
            return ["Intercept", *_ATTRIBUTES]
        return list(_ATTRIBUTES)

    @property
    def numpy_options(self):
        """The keyword arguments of `numpy_likelihoods.list_components`."""
        nests = self.options["nests"] if self.kind == "network" else NESTS.values()
        return {"picks": self.has_zero_utility_option, "nests": nests}

    def _get_families(self):
        """Return the mixing distribution of each term."""
        random = self.options.get("random")
        families = random if isinstance(random, dict) else {}
        return [families.get(term, "normal") for term in self.terms]

    def resolve_params(self, params, persons, rng=None, fitted=None):
        """Convert the model's variables to the `params` that `numpy_likelihoods` reads.

        `persons` and `fitted` are lists of ids, or counts. The covariate `z` is centered at its
        mean over `fitted`, which defaults to `persons`. With `rng`, the individual-level
        coefficients are drawn from the population distribution.
        """
        z = compute_person_covariate(_to_person_ids(persons))
        params = dict(params)
        if "membership_coef" in params:
            params["person_logits"] = np.transpose(params["membership_coef"] @ [np.ones_like(z), z])
        if self.nest_labels:
            nest_names, allocation_names = self.nest_labels
            params["by_name"] = [
                dict(zip(nest_names, params["dissimilarity"], strict=True)),
                dict(zip(allocation_names, params.get("allocation", ()), strict=True)),
            ]

        if self.has_item_effects:
            params["effect_by_item"] = params.get("group_effect", _ITEM_EFFECTS)

        if "taste_sd" in params:
            coef_name = "person_coef"
            params["normals"] = coef = _add_shared_deviations(params, len(z), rng)
        elif "coef_sd" in params:
            coef_name = "person_coef"
            fitted_mean = compute_person_covariate(_to_person_ids(fitted or persons)).mean()
            params["normals"], coef = _compute_person_coefficients(
                params, self._get_families(), z - fitted_mean, rng
            )
        else:
            coef_name = "coef"
            coef = np.array(params["coef"], float)

        if "wtp_space" in self.options:
            is_price = np.array(self.terms) == self.options["wtp_space"]
            coef = np.where(is_price, coef, -coef[..., is_price] * coef)
        return params | {coef_name: coef}

    def compute_loglik(self, params, frame):
        persons = numpy_likelihoods.group_tasks_by_person(frame, self.terms)
        params = self.resolve_params(params, len(persons))
        return numpy_likelihoods.compute_loglik(self.kind, params, persons, **self.numpy_options)


def _make_mixed_logit_params(families, mean, sd):
    """Return a mixed logit's variables on both scales, by quadrature from the normals' moments."""
    nodes = stats.norm.ppf((np.arange(_QUADRATURE_NODE_COUNT) + 0.5) / _QUADRATURE_NODE_COUNT)
    skewed_indices = _find_skewed_indices(families)
    coef = np.array(mean)
    coef_sd = np.array(sd)
    for index in skewed_indices:
        values = numpy_likelihoods.transform_to_natural_scale(
            families[index], mean[index] + sd[index] * nodes, mean[index], sd[index]
        )
        coef[index] = values.mean()
        coef_sd[index] = values.std()
    return {
        "coef": coef,
        "coef_sd": coef_sd,
        "normal_mean": np.array(mean)[skewed_indices],
        "normal_sd": np.array(sd)[skewed_indices],
    }


_FAMILIES = {"a": "lognormal", "b": "-censored", "c": "uniform"}
_WTP_SPACE_FAMILIES = {"a": "normal", "b": "-lognormal", "c": "triangular"}
_SEGMENT_COEF = np.array([COEF, [-0.5, 0.8, 1.2]])
_MEMBERSHIP_COEF = np.array([[-2.0, 0.35], [2.0, -0.35]])
_COEF_SD = np.array([0.8, 0.5, 0.6])
_COEF_CORR = np.array([[1, 0.6, -0.3], [0.6, 1, 0], [-0.3, 0, 1]])
_TASTE_HETEROGENEITY = {"coef_sd": np.full((2, 4), 0.2), "membership": np.array([0.7, 0.45])}

CASES = {
    "mnl": ModelCase("mnl", cz.MNL, {"coef": COEF}),
    "mnl-picks": ModelCase("mnl", cz.MNL, {"coef": np.append(-1, COEF)}, is_binary=True),
    "nested": ModelCase(
        "nested",
        cz.NestedLogit,
        {"coef": COEF, "dissimilarity": np.array([0.4, 0.7])},
        {"nests": NESTS},
    ),
    "mixed": ModelCase(
        "mixed",
        cz.MixedLogit,
        {"coef": COEF, "coef_sd": _COEF_SD * [1, 0, 1]},
        {"random": ["a", "c"]},
    ),
    "mixed-correlated": ModelCase(
        "mixed",
        cz.MixedLogit,
        {"coef": COEF, "coef_sd": _COEF_SD, "coef_corr": _COEF_CORR},
        {"correlated": True},
    ),
    "latent": ModelCase(
        "latent",
        cz.LatentClass,
        {"coef": _SEGMENT_COEF, "share": np.array([0.65, 0.35])},
        {"segments": 2},
    ),
    "tastes": ModelCase(
        "tastes",
        cz.MultiTaste,
        {"coef": TASTE_COEF * [0, 1, 1, 1], **_TASTE_HETEROGENEITY},
        {"tastes": 2},
    ),
    "tastes-picks": ModelCase(
        "tastes",
        cz.MultiTaste,
        {"coef": TASTE_COEF, **_TASTE_HETEROGENEITY},
        {"tastes": 2},
        is_binary=True,
    ),
    "tastes-shared": ModelCase(
        "tastes",
        cz.MultiTaste,
        {"coef": TASTE_COEF + np.eye(2, 4) * [1, 0, 0, 0]},
        {"tastes": 2, "heterogeneous": False},
        is_binary=True,
    ),
    "tastes-items": ModelCase(
        "tastes",
        cz.MultiTaste,
        {
            "coef": TASTE_COEF,
            "coef_sd": np.array([0.5, 0.3, 0.3, 0.3]),
            "taste_sd": np.array(0.3),
            "membership": _TASTE_HETEROGENEITY["membership"],
        },
        {"tastes": 2},
        is_binary=True,
        has_item_effects=True,
    ),
    # The remaining cases combine several options, to cover all options with few compilations.
    "deep-outside": ModelCase(
        "network",
        cz.NestedLogit,
        {"coef": np.append(-1, COEF), "dissimilarity": np.array([0.3, 0.6, 0.7])},
        {"nests": MULTILEVEL_NESTS},
        response_type="outside",
        nest_labels=(["inner", "outer", "even"], []),
    ),
    "crossed-ranked": ModelCase(
        "network",
        cz.CrossNestedLogit,
        {"coef": COEF, "dissimilarity": np.array([0.4, 0.6]), "allocation": np.array([0.3, 0.7])},
        {"nests": OVERLAPPING_NESTS},
        response_type="rank",
        nest_labels=(["odd", "even"], ["t in odd", "t in even"]),
    ),
    "families-shifted": ModelCase(
        "mixed",
        cz.MixedLogit,
        {
            **_make_mixed_logit_params([*_FAMILIES.values()], [-0.2, -0.6, 0.4], [0.5, 0.7, 0.6]),
            "coef_corr": np.array([[1, -0.5, 0], [-0.5, 1, 0], [0, 0, 1]]),
            "coef_shift": np.array([[0.15], [0], [-0.2]]),
        },
        {"random": _FAMILIES, "correlated": True, "covariates": {"a": "z", "c": "z"}},
    ),
    "money-worst": ModelCase(
        "mixed",
        cz.MixedLogit,
        _make_mixed_logit_params(
            [*_WTP_SPACE_FAMILIES.values()], [1.2, -0.2, 0.5], [0.7, 0.4, 0.6]
        ),
        {"random": _WTP_SPACE_FAMILIES, "wtp_space": "b"},
        response_type="worst",
    ),
    "latent-money-ranked": ModelCase(
        "latent",
        cz.LatentClass,
        {
            "coef": np.array([[1.4, -0.7, 0.6], [-0.5, -1.0, 1.2]]),
            "membership_coef": _MEMBERSHIP_COEF,
        },
        {"segments": 2, "membership": "z", "wtp_space": "b"},
        response_type="rank",
    ),
    "latent-mixed": ModelCase(
        "latent",
        cz.LatentClass,
        {
            "coef": _SEGMENT_COEF * [1.5, 1.5, 1],
            "coef_sd": np.array([[0.5, 0, 0.6], [0.4, 0, 0.5]]),
            "coef_corr": np.array([[[1, 0, r], [0, 1, 0], [r, 0, 1]] for r in (0.5, -0.3)]),
            "share": np.array([0.65, 0.35]),
        },
        {"segments": 2, "random": ["a", "c"], "correlated": True},
    ),
    "tastes-traits": ModelCase(
        "tastes",
        cz.MultiTaste,
        {
            "coef": TASTE_COEF,
            "coef_sd": _TASTE_HETEROGENEITY["coef_sd"],
            "coef_shift": np.array([[0, 0, 0, 0.15], [0, 0, 0, -0.15]])[..., None],
            "membership_coef": _MEMBERSHIP_COEF + np.array([0.6, 0]),
        },
        {"tastes": 2, "membership": "z", "covariates": {"c": "z"}},
        response_type="outside",
    ),
}


def make_choice_sets(picks, persons, tasks, rng, is_ragged=False):
    """Return a long table without choices, for `persons` persons with `tasks` tasks each.

    With `is_ragged`, the panel is unbalanced. Unless `picks` is true, the tasks then also have
    frequency weights, unavailable alternatives and missing rows.
    """
    alts = ["p"] if picks else list("pqrst")
    index = pd.MultiIndex.from_product(
        [range(persons), range(tasks), alts], names=["person", "task", "alt"]
    )
    frame = pd.DataFrame(rng.normal(size=(len(index), 3)), index, _ATTRIBUTES).reset_index()
    frame["z"] = compute_person_covariate(frame["person"])
    if not is_ragged:
        return frame

    last_task = rng.integers(1, tasks, persons)
    frame = frame[frame["task"] <= last_task[frame["person"]]]
    if picks:
        return frame.reset_index(drop=True)

    task_index = frame.groupby(["person", "task"]).ngroup().to_numpy()
    task_count = task_index.max() + 1
    # One alternative of each task is always listed and available.
    is_guaranteed = frame["alt"].to_numpy() == rng.choice(alts, task_count)[task_index]
    weight = rng.integers(1, 4, task_count)[task_index]
    is_available = is_guaranteed | (rng.random(len(frame)) < 0.8)
    is_listed = is_guaranteed | (rng.random(len(frame)) < 0.8)
    frame = frame.assign(weight=weight, available=is_available.astype(int))
    frame.loc[~is_available, "a"] = np.nan
    return frame[is_listed].reset_index(drop=True)


def read_data(frame, picks, answers=None, **options):
    """Return `frame` as a `ChoiceData`. `answers` is a `ModelCase.response_type`."""
    has_choices = "choice" in frame
    choice_column = "choice" if has_choices else None
    if picks:
        return cz.ChoiceData.from_picks(
            frame, person="person", item="task", picked=choice_column, observed=has_choices
        )

    arguments = {name: name for name in ("available", "weight") if name in frame}
    if answers == "rank":
        choice_column = "rank" if has_choices else None
        arguments["ranked"] = True
    elif answers:
        arguments[answers] = {"worst": "worst", "outside": "none"}[answers]
    return cz.ChoiceData.from_long(
        frame, choice=choice_column, alt="alt", task="task", person="person", **arguments, **options
    )


def _draw_stages(rule, x, alts, signs, rng):
    """Return the stage, from 1, in which each row of a task is chosen, or 0 if it is not chosen."""
    stages = np.zeros(len(x), int)
    for stage, sign in enumerate(signs[: len(x)], 1):
        remaining_rows = np.flatnonzero(stages == 0)
        logp = rule(x[remaining_rows], alts.select_rows(remaining_rows), sign)
        chosen_index = np.argmax(logp + rng.gumbel(size=len(logp)))
        if chosen_index < len(remaining_rows):  # otherwise the outside option is chosen
            stages[remaining_rows[chosen_index]] = stage
    return stages


def simulate_table(case, persons, tasks, seed, is_ragged=False, choices_seed=None):
    """Return a long table whose choices are drawn by `numpy_likelihoods`, without choicezoo.

    A ranking lists the best three alternatives, or all of them if fewer are available.
    """
    rng = np.random.default_rng(seed)
    frame = make_choice_sets(case.is_binary, persons, tasks, rng, is_ragged).assign(choice=0)
    if choices_seed is not None:
        rng = np.random.default_rng(choices_seed)
    signs = _STAGE_SIGNS.get(case.response_type, [1])
    params = case.resolve_params(case.true_params, persons, rng)

    available_row_stages = []
    tasks_by_person = numpy_likelihoods.group_tasks_by_person(frame, case.terms)
    for person, person_tasks in enumerate(tasks_by_person):
        mixture = numpy_likelihoods.list_components(case.kind, params, person, **case.numpy_options)
        _, rule = mixture[np.argmax([log_prior + rng.gumbel() for log_prior, _ in mixture])]
        for x, alts, *_ in person_tasks:
            available_row_stages.extend(_draw_stages(rule, x, alts, signs, rng))

    stages = np.zeros(len(frame), int)
    available_rows = frame["available"] == 1 if "available" in frame else slice(None)
    stages[available_rows] = available_row_stages
    frame["choice"] = (stages == 1).astype(int)
    if case.response_type == "rank":
        frame["rank"] = np.where(stages > 0, stages, np.nan)
    elif case.response_type == "worst":
        frame["worst"] = (stages == 2).astype(int)
    return frame
