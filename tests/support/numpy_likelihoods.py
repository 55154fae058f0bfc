"""Reference implementations of the models' likelihoods in NumPy, computed from a long table.

This module does not import choicezoo, so that it is an independent test oracle.
"""

import re
from itertools import combinations

import numpy as np
from scipy import stats
from scipy.special import expit


def logsumexp(values, axis=None):
    """Equivalent to `scipy.special.logsumexp`, with less overhead on small arrays."""
    if axis is None:
        return np.logaddexp.reduce(np.ravel(values))
    return np.logaddexp.reduce(values, axis)


def log_softmax(values, axis=0):
    return values - np.logaddexp.reduce(values, axis, keepdims=True)


def _parse_response(columns, rows):
    """Return the chosen row of a task, or a list of (row, sign) for a multistage response."""
    is_chosen = columns["choice"][rows]
    response = int(is_chosen.argmax()) if is_chosen.any() else len(is_chosen)
    if "rank" in columns:
        ranks = columns["rank"][rows]
        ranked_count = np.isfinite(ranks).sum()
        response = [(row, 1) for row in np.argsort(ranks)[:ranked_count]]
    if "worst" in columns:
        worst_stages = [(row, -1) for row in np.flatnonzero(columns["worst"][rows])]
        response = [(response, 1), *worst_stages]
    return response


class _Alternatives(list):
    """The alternatives of a task. On picks, the id of the `task` is that of its item."""

    def __init__(self, alts, task):
        super().__init__(alts)
        self.task = task

    def select_rows(self, rows):
        return _Alternatives([self[row] for row in rows], self.task)


def group_tasks_by_person(frame, terms):
    """Return, for each person, a list of (x, alternatives, chosen row, weight).

    The index of an outside option is the task's row count. With a column `rank` or `worst`, the
    chosen row becomes a list with a (row, sign) pair for each stage of the response.
    """
    frame = frame.assign(Intercept=1.0)
    if "available" in frame:
        frame = frame[frame["available"] == 1]
    x = frame[list(terms)].to_numpy(float)
    columns = {name: frame[name].to_numpy() for name in frame}

    tasks_by_person = {}
    for (person, task_id), rows in sorted(frame.groupby(["person", "task"]).indices.items()):
        weight = columns["weight"][rows[0]] if "weight" in columns else 1
        alts = _Alternatives(columns["alt"][rows], task_id)
        task = x[rows], alts, _parse_response(columns, rows), weight
        tasks_by_person.setdefault(person, []).append(task)
    return list(tasks_by_person.values())


def compute_group_utility(frame, effects):
    """Return each row's sum of `effects`, a dict by label such as "a|store[3]" or "alt[q]|z[5]"."""
    utility = np.zeros(len(frame))
    for label, effect in effects.items():
        term, column, level = re.fullmatch(r"(.+)\|(\w+)\[(.+)\]", label).groups()
        if term.startswith("alt["):
            values = frame["alt"] == term[4:-1]
        else:
            values = 1.0 if term == "1" else frame[term]
        utility += np.where(frame[column].astype(str) == level, effect * values, 0)
    return utility


def append_unit_coefficient(params):
    """Return `params` with a last coefficient of 1, for a column from `compute_group_utility`."""
    name = "person_coef" if "person_coef" in params else "coef"
    return params | {name: np.insert(params[name], np.shape(params[name])[-1], 1.0, axis=-1)}


def compute_logit_logp(utility, picks):
    """Return logit log-probabilities. `picks` appends an outside option with utility 0."""
    return log_softmax(np.append(utility, 0.0) if picks else utility)


def compute_nested_logp(utility, alts, nests, dissimilarity):
    """Return log-probabilities by the decomposition P(nest) P(alternative | nest)."""
    branches = []
    for members, scale in zip(nests, dissimilarity, strict=True):
        rows = [row for row, alt in enumerate(alts) if alt in members]
        if rows:
            branches.append((rows, scale))
    nested_rows = {row for rows, _ in branches for row in rows}
    branches += [([row], 1.0) for row in range(len(alts)) if row not in nested_rows]

    inclusive_values = [scale * logsumexp(utility[rows] / scale) for rows, scale in branches]
    logp = np.empty(len(alts))
    for (rows, scale), nest_logp in zip(branches, log_softmax(inclusive_values), strict=True):
        logp[rows] = nest_logp + log_softmax(utility[rows] / scale)
    return logp


def compute_network_logp(utility, alts, nests, dissimilarity, allocation):
    """Return log-probabilities as a sum over the paths from the root of a nest network.

    `dissimilarity` and `allocation` are dicts keyed by label.
    """

    def iter_branches(members, nest_name):
        """Yield each branch's inclusive value, and the log-probabilities conditional on it."""
        for member in members:
            if isinstance(member, dict):
                for subnest_name, subnest_members in member.items():
                    if branches := list(iter_branches(subnest_members, subnest_name)):
                        yield merge_branches(branches, dissimilarity.get(subnest_name, 1.0))
            elif member in alts:
                row = alts.index(member)
                fraction = allocation.get(f"{member} in {nest_name}", 1.0)
                conditional_logp = np.where(np.arange(len(alts)) == row, 0, -np.inf)
                yield utility[row] + np.log(fraction), conditional_logp

    def merge_branches(branches, scale):
        inclusive_values = np.array([value for value, _ in branches])
        conditional_logp = np.array([logp for _, logp in branches])
        branch_logp = log_softmax(inclusive_values / scale)[:, None]
        return (
            scale * logsumexp(inclusive_values / scale),
            np.logaddexp.reduce(branch_logp + conditional_logp),
        )

    unnested_alts = [alt for alt in alts if repr(alt) not in repr(nests)]
    _, logp = merge_branches(list(iter_branches([nests, *unnested_alts], None)), 1.0)
    return logp


def transform_to_natural_scale(family, normal, mean, sd):
    """Return a coefficient, from its underlying normal and that normal's `mean` and `sd`."""
    sign = -1 if family.startswith("-") else 1
    if "lognormal" in family:
        return sign * np.exp(normal)
    if "censored" in family:
        return np.where(sign * normal > 0, normal, 0.0)
    if family == "normal":
        return normal
    distribution = stats.uniform() if family == "uniform" else stats.triang(0.5)
    quantile = distribution.ppf(stats.norm.cdf(normal, mean, sd))
    return mean + sd * (quantile - 0.5) / distribution.std()


def list_components(kind, params, person, picks, nests=(), temperature=0.25):
    """Return a person's mixture components as (log prior, choice rule) pairs.

    A choice rule maps `(x, alts, sign)` to log-probabilities, where `sign` is -1 for a choice of
    the worst alternative. `picks` is true if there is an outside option.
    """
    coef = np.asarray(params["person_coef"][person] if "person_coef" in params else params["coef"])
    logits = params["person_logits"][person] if "person_logits" in params else None

    def get_item_effect(alts):
        return params["effect_by_item"][alts.task] if "effect_by_item" in params else 0.0

    def make_linear_rule(component_coef):
        def compute_logp(x, alts, sign=1):
            return compute_logit_logp(sign * (x @ component_coef + get_item_effect(alts)), picks)

        return compute_logp

    def make_smooth_maximum_rule(taste_coef):
        def compute_logp(x, alts, sign=1):
            utility = temperature * logsumexp(x @ taste_coef.T / temperature, axis=1)
            return compute_logit_logp(sign * (utility + get_item_effect(alts)), picks)

        return compute_logp

    def apply_nested_rule(x, alts, sign=1):
        return compute_nested_logp(sign * x @ coef, alts, nests, params["dissimilarity"])

    def apply_network_rule(x, alts, sign=1):
        utility = sign * x @ coef
        if picks:
            utility = np.append(utility, 0.0)
            alts = [*alts, "none"]
        return compute_network_logp(utility, alts, nests, *params["by_name"])

    if kind in ("mnl", "mixed"):
        return [(0.0, make_linear_rule(coef))]
    if kind == "nested":
        return [(0.0, apply_nested_rule)]
    if kind == "network":
        return [(0.0, apply_network_rule)]
    if kind == "latent":
        log_priors = np.log(params["share"]) if logits is None else log_softmax(logits)
        return list(zip(log_priors, map(make_linear_rule, coef), strict=True))
    if "person_coef" not in params:
        return [(0.0, make_smooth_maximum_rule(coef))]

    # The heterogeneous multi-taste model has one component for each nonempty subset of tastes.
    membership = np.asarray(params["membership"]) if logits is None else expit(logits)
    taste_indices = range(len(membership))
    nonempty_probability = 1 - np.prod(1 - membership)
    components = []
    for size in range(1, len(membership) + 1):
        for subset in combinations(taste_indices, size):
            prior = np.prod(
                [membership[k] if k in subset else 1 - membership[k] for k in taste_indices]
            )
            rule = make_smooth_maximum_rule(coef[list(subset)])
            components.append((np.log(prior / nonempty_probability), rule))
    return components


def compute_response_logp(rule, x, alts, chosen):
    """Return the log-probability of a choice, or of successive choices among the remaining rows."""
    if not isinstance(chosen, list):
        return rule(x, alts)[chosen]
    remaining_rows = list(range(len(x)))
    logp = 0.0
    for chosen_row, sign in chosen:
        remaining_alts = [alts[row] for row in remaining_rows]
        logp += rule(x[remaining_rows], remaining_alts, sign)[remaining_rows.index(chosen_row)]
        remaining_rows.remove(chosen_row)
    return logp


def compute_person_loglik(tasks, mixture):
    """Return the log-likelihood of a person's `tasks`, marginalized over the `mixture`."""
    log_joint = [
        log_prior + sum(weight * compute_response_logp(rule, *task) for *task, weight in tasks)
        for log_prior, rule in mixture
    ]
    return logsumexp(log_joint)


def compute_loglik(kind, params, persons, picks, **options):
    """Return the total log-likelihood of `persons`, a result of `group_tasks_by_person`."""
    return sum(
        compute_person_loglik(tasks, list_components(kind, params, person, picks, **options))
        for person, tasks in enumerate(persons)
    )


def compute_leave_one_out_loglik(kind, params, persons, picks, **options):
    """Return each choice's log-probability conditional on the person's other choices."""
    logliks = []
    for person, tasks in enumerate(persons):
        mixture = list_components(kind, params, person, picks, **options)
        for index, (x, alts, chosen, weight) in enumerate(tasks):
            other_tasks = [*tasks[:index], (x, alts, chosen, weight - 1), *tasks[index + 1 :]]
            log_posterior = log_softmax(
                [compute_person_loglik(other_tasks, [component]) for component in mixture]
            )
            component_logp = [compute_response_logp(rule, x, alts, chosen) for _, rule in mixture]
            logliks += [logsumexp(log_posterior + component_logp)] * int(weight)
    return np.array(logliks)
