"""The Cluster + Logit baseline: a separate binary logit for each k-means cluster of items."""

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular
from scipy.special import expit
from threadpoolctl import threadpool_limits

from choicezoo.data.choice_data import ChoiceData
from choicezoo.design.design_matrix import DesignMatrix
from choicezoo.design.encoders.clusters import ClusterEncoder
from choicezoo.design.encoders.formula import FormulaEncoder
from choicezoo.estimation.point_estimate import PointEstimate, compute_standard_errors
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.models.mnl import MNL
from choicezoo.models.workflow import create_problem_from_design
from choicezoo.problem.problem import Problem
from choicezoo.results.estimate import Estimate
from choicezoo.utils.diagnostic import Diagnostic
from choicezoo.utils.labels import format_values
from choicezoo.utils.numerics import TINY, backtrack_step
from choicezoo.utils.typing import FloatArray, RandomSeed
from choicezoo.utils.validation import validate_integer
from choicezoo.utils.warnings import ConvergenceWarning, issue_warning

_MAX_CLUSTERS = 1000
# Under separation, each unpenalized Newton step adds about 1 to some utility, indefinitely.
# Otherwise the steps vanish within about ten iterations.
_MAX_UNPENALIZED_ITERATIONS = 25
_MAX_FIRTH_ITERATIONS = 1000
_MAX_LINE_SEARCH_STEPS = 30
_CONVERGENCE_TOLERANCE = 1e-7  # on the largest change in utility
_OBJECTIVE_RELATIVE_TOLERANCE = 1e-11  # the line search accepts a decrease this small


class ClusterEstimate(Estimate):
    """Point estimate of a ``ClusterLogit``, with methods that describe its clusters.

    ``ClusterLogit.estimate`` creates it. It has all attributes and methods of ``Estimate``.

    Attributes
    ----------
    params : xarray.Dataset
        The coefficients, with one term for each pair of cluster and formula term.
    """

    @property
    def _encoder(self) -> ClusterEncoder:
        return cast(ClusterEncoder, self._problem.encoder)

    def coefficients(self) -> pd.DataFrame:
        """Tabulate the coefficients by cluster and term.

        Returns
        -------
        pandas.DataFrame
            One row per cluster and one column per term. NaN marks a term that is omitted from a
            cluster, because it is constant or collinear there.
        """
        encoder = self._encoder
        values = np.full((len(encoder.clusters.centers), len(encoder.formula_terms)), np.nan)
        values[*encoder.cluster_term_pairs.T] = self.params["coef"].to_numpy()
        cluster_index = pd.RangeIndex(1, len(values) + 1, name="cluster")
        return pd.DataFrame(values, cluster_index, pd.Index(encoder.formula_terms, name="term"))

    def clusters(self) -> pd.Series:
        """Return the cluster of each item in the fitted data.

        Returns
        -------
        pandas.Series
            Cluster number by item. Clusters are numbered from 1 in order of decreasing size.
        """
        return self._encoder.item_clusters.rename_axis(self.data.tasks.roles.alt)

    def silhouettes(self) -> pd.Series:
        """Return the mean silhouette coefficient of each number of clusters that was tried.

        Returns
        -------
        pandas.Series
            Mean silhouette coefficient by number of clusters.
        """
        return self._encoder.clusters.silhouette.copy()


@dataclass(frozen=True, eq=False)
class ClusterLogit(MNL):
    """Binary logit model with separate coefficients for each k-means cluster of items.

    Items are clustered by their attributes, and all persons share each cluster's coefficients.
    Terms have labels such as ``cluster[2]:price``. The model requires binary choices (picks).

    Parameters
    ----------
    utility : str
        Formula of the item attributes, which define both the clusters and the utility.
    clusters : int, optional
        Number of clusters, from 1 to 1,000. The default is the number from 2 to 10 with the best
        mean silhouette coefficient.
    base : hashable, optional
        Label of the reference alternative, if the utility has the term ``alt``.
    priors : dict, optional
        Prior of ``coef`` under the key ``"coef"``: a PreliZ distribution, or a dict of
        distributions by term.
    cluster_seed : int, default 0
        Seed of k-means. It is part of the model, so that ``fit``, ``estimate`` and ``simulate``
        find the same clusters.

    Examples
    --------
    >>> import choicezoo as cz
    >>> study = cz.datasets.multi_taste_study(persons=20, attributes=6, random_seed=0)
    >>> estimate = cz.ClusterLogit(study.utility, clusters=2).estimate(study.data)
    >>> estimate.coefficients().shape
    (2, 7)
    """

    clusters: int | None = None
    _: KW_ONLY
    cluster_seed: int = 0
    wtp_space: None = field(default=None, init=False, repr=False)
    estimate_class: ClassVar[type[Estimate]] = ClusterEstimate

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._group_terms:
            raise ValueError(
                f"ClusterLogit takes no group term, but the utility has {self._group_terms[0]}. "
                "Remove it, or fit MNL with it."
            )
        if self.clusters is not None:
            validate_integer("clusters", self.clusters, 1, _MAX_CLUSTERS)
        validate_integer("cluster_seed", self.cluster_seed, 0, 2**32 - 1)

    def _encode_data(self, data: ChoiceData) -> tuple[FormulaEncoder, DesignMatrix]:
        if not data.tasks.is_binary:
            raise ValueError(
                "ClusterLogit needs picks (binary choices): it clusters items by their fixed "
                "attributes, and in choice sets an alternative's attributes can change from task "
                "to task. Put the groups in a column, and fit MNL('group * (price + time)')."
            )
        return ClusterEncoder.from_encoder(
            *super()._encode_data(data), self.clusters, self.cluster_seed
        )

    def restore_problem(
        self, data: ChoiceData, encoder_state: dict[str, Any], prior_version: int
    ) -> Problem:
        encoder, design = ClusterEncoder.from_state(*super()._encode_data(data), encoder_state)
        return create_problem_from_design(self, data, encoder, design, prior_version=prior_version)

    def _get_partitioned_objective(self, starts: int | None) -> None:
        return None

    def estimate(self, data: ChoiceData, *, random_seed: RandomSeed = None) -> ClusterEstimate:
        """Estimate each cluster's coefficients by maximum likelihood.

        A cluster whose likelihood has no finite maximum is estimated with Firth's penalty, and the
        ``method`` attribute of the result names it.

        Parameters
        ----------
        data : ChoiceData
            Binary choices with observed responses.
        random_seed : int or numpy.random.Generator, optional
            Unused. The clustering is seeded by ``cluster_seed``.

        Returns
        -------
        ClusterEstimate
            The coefficients with their standard errors, and the clusters.

        Warns
        -----
        ConvergenceWarning
            If the logit of a cluster does not converge even with the penalty.

        References
        ----------
        Firth, D. (1993). Bias reduction of maximum likelihood estimates. *Biometrika*, 80(1).
        """
        problem = self._create_problem(data)
        with threadpool_limits(1):
            point = _fit_cluster_logits(problem.likelihood, cast(ClusterEncoder, problem.encoder))
        for diagnostic in point.diagnostics:
            issue_warning(str(diagnostic), ConvergenceWarning)
        return ClusterEstimate(problem, point)


def _fit_cluster_logits(likelihood: Likelihood, encoder: ClusterEncoder) -> PointEstimate:
    """Fit a separate binomial logit to each cluster, since the clusters share no coefficient."""
    design = likelihood.design
    term_clusters = encoder.cluster_term_pairs[:, 0]
    trial_counts = np.bincount(design.unique_row_index, design.weight)
    success_counts = np.bincount(design.unique_row_index, design.weight * (design.chosen == 0))

    term_count = len(term_clusters)
    coef = np.zeros(term_count)
    covariance_factor = np.zeros((term_count, term_count))
    separated_clusters = []
    unconverged_clusters = []
    for cluster in np.unique(term_clusters):
        term_mask = term_clusters == cluster
        x = design.dense_matrix[:, term_mask]
        row_mask = x.any(axis=1)
        # Fit in an orthonormal basis, so that the terms' units and correlations do not matter.
        basis, triangular_factor = np.linalg.qr(x[row_mask])
        counts = (success_counts[row_mask], trial_counts[row_mask])

        result = _fit_binomial_logit(basis, *counts, firth=False)
        if not result.converged:
            separated_clusters.append(cluster + 1)
            result = _fit_binomial_logit(basis, *counts, firth=True)
        if not result.converged:
            unconverged_clusters.append(cluster + 1)

        coef[term_mask] = solve_triangular(triangular_factor, result.coef)
        covariance_factor[np.ix_(term_mask, term_mask)] = solve_triangular(
            triangular_factor, result.covariance_factor
        )

    method = "maximum likelihood"
    diagnostics = []
    if separated_clusters:
        method += f" (Firth's in cluster {format_values(separated_clusters, 10)})"
    if unconverged_clusters:
        finding = f"The logit of cluster {format_values(unconverged_clusters)} did not converge."
        diagnostics.append(Diagnostic.from_failure("optimizer", finding, "Use fewer clusters."))

    parameters = LikelihoodParameters(coef[None, None])
    loglik = float(likelihood.compute_gradient(parameters).loglik.sum())
    se = compute_standard_errors({"coef": covariance_factor})
    point = PointEstimate(method, {"coef": coef}, se, loglik, parameters, tuple(diagnostics))
    return replace(point, parameter_count=len(coef), covariance_factor={"coef": covariance_factor})


class _NewtonResult(NamedTuple):
    """The result of `_fit_binomial_logit`."""

    coef: FloatArray  # (term,)
    covariance_factor: FloatArray  # (term, term): F such that the covariance is F @ F.T
    converged: bool


def _fit_binomial_logit(
    x: FloatArray, success_counts: FloatArray, trial_counts: FloatArray, *, firth: bool
) -> _NewtonResult:
    """Fit a binomial logit to the rows of `x` by Newton's method with step halving.

    With `firth`, add Firth's penalty: half the log determinant of the Fisher information.
    """

    def evaluate_step(
        start: FloatArray, step: FloatArray, length: float
    ) -> tuple[float, tuple[FloatArray, FloatArray, FloatArray, FloatArray]]:
        """Return the objective, and the coefficients and intermediate arrays, after a step."""
        coef = start + length * step
        utility = x @ coef
        probability = expit(utility)
        variance = probability * expit(-utility)
        row_scales = np.sqrt(trial_counts * variance + TINY)
        information_factor = np.linalg.qr(x * row_scales[:, None], mode="r")
        loglik = success_counts @ utility - trial_counts @ np.logaddexp(0, utility)
        penalty = np.log(abs(np.diag(information_factor)) + TINY).sum() if firth else 0.0
        return float(loglik + penalty), (coef, probability, variance, information_factor)

    origin = np.zeros(x.shape[1])
    objective, (coef, probability, variance, information_factor) = evaluate_step(origin, origin, 0)
    for _ in range(_MAX_FIRTH_ITERATIONS if firth else _MAX_UNPENALIZED_ITERATIONS):
        covariance_factor = solve_triangular(information_factor, np.eye(len(coef)))

        # The penalty adds half a success and half a failure per unit of a row's leverage.
        pseudo_counts = np.zeros(len(x))
        if firth:
            pseudo_counts = trial_counts * variance * ((x @ covariance_factor) ** 2).sum(axis=1)
        adjusted_trials = trial_counts + pseudo_counts
        gradient = (success_counts + pseudo_counts / 2 - adjusted_trials * probability) @ x

        if firth:
            step = np.linalg.solve((x.T * (adjusted_trials * variance)) @ x, gradient)
        else:
            step = covariance_factor @ (gradient @ covariance_factor)
        if abs(x @ step).max() < _CONVERGENCE_TOLERANCE:
            return _NewtonResult(coef + step, covariance_factor, True)

        min_objective = objective - _OBJECTIVE_RELATIVE_TOLERANCE * abs(objective)
        objective, (coef, probability, variance, information_factor) = backtrack_step(
            partial(evaluate_step, coef, step), min_objective, _MAX_LINE_SEARCH_STEPS
        )
    return _NewtonResult(coef, covariance_factor, False)
