"""A latent class posterior with three modes, and its NumPy reference implementation."""

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

import choicezoo as cz

TASK_COUNT = 12  # per person


class ThreeSegments:
    """Choices of three equal segments, and their posterior under a model with two segments.

    The true coefficients are the vertices of an equilateral triangle with circumradius `radius`.
    Each mode fits one true segment separately and merges the other two.

    A parameter vector `theta` has the two segments' coefficients of `a` and `b`, followed by the
    logit of the first segment's share. A `person_mask` is 1 for the persons in the likelihood.
    """

    def __init__(self, seed, person_count, radius):
        rng = np.random.default_rng(seed)
        angles = 2 * np.pi * np.arange(3) / 3
        vertices = radius * np.column_stack([np.cos(angles), np.sin(angles)])
        x = rng.normal(size=(person_count * TASK_COUNT, 3, 2))
        coef = vertices[np.arange(person_count) % 3].repeat(TASK_COUNT, axis=0)
        choice = (np.matvec(x, coef) + rng.gumbel(size=x.shape[:2])).argmax(axis=1)

        deviation = (x - x.mean(axis=1, keepdims=True)).reshape(-1, 2)
        self.gram = deviation.T @ deviation / len(deviation)
        self.person_count = person_count
        self.differences = (x - x[np.arange(len(x)), choice][:, None]).reshape(-1, 2)

        table = pd.DataFrame(x.reshape(-1, 2), columns=["a", "b"])
        table["noise"] = rng.normal(size=len(table))
        table["task"], table["alt"] = np.divmod(table.index, 3)
        table["person"] = table["task"] // TASK_COUNT
        table["chosen"] = table["alt"] == choice.repeat(3)
        roles = {"choice": "chosen", "alt": "alt", "task": "task", "person": "person"}
        self.data = cz.ChoiceData.from_long(table, **roles)

        def compute_objective(theta):
            return -self.compute_log_density(theta[None])[0]

        self.optima = [
            minimize(compute_objective, [*vertex, *(-vertex / 2), -0.7]).x for vertex in vertices
        ]

    def compute_person_loglik(self, theta):
        """Return the log-likelihood (point, person) at `theta` (point, 5)."""
        shape = (len(theta), self.person_count, TASK_COUNT, 3)
        share = expit(theta[:, 4:])
        first_loglik, second_loglik = (
            -np.log(np.exp(coef @ self.differences.T).reshape(shape).sum(axis=3)).sum(axis=2)
            for coef in (theta[:, :2], theta[:, 2:4])
        )
        return np.logaddexp(first_loglik + np.log(share), second_loglik + np.log1p(-share))

    def compute_log_density(self, theta, person_mask=None):
        """Return the unnormalized log posterior density under the default priors."""
        loglik = self.compute_person_loglik(theta)
        share = expit(theta[:, 4])
        coef = theta[:, :4].reshape(-1, 2, 2)
        log_prior = (
            2 * np.log(share * (1 - share)) - (coef @ self.gram * coef).sum(axis=(1, 2)) / 50
        )
        return log_prior + (loglik.sum(axis=1) if person_mask is None else loglik @ person_mask)

    def compute_log_masses(self, person_mask):
        """Refit each mode by Newton's method, and return its log mass by Laplace's method."""
        step = 1e-3
        signs = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
        axis_pairs = np.array([[first, second] for first in np.eye(5) for second in np.eye(5)])
        stencil = step * (signs @ axis_pairs).reshape(-1, 5)

        log_masses = []
        for theta in self.optima:
            for _ in range(3):
                values = self.compute_log_density(theta + stencil, person_mask).reshape(5, 5, 4)
                information = -values @ signs.prod(axis=1) / (4 * step**2)
                gradient = np.diag(values[..., 0] - values[..., 3]) / (4 * step)
                theta = theta + np.linalg.solve(information, gradient)
            max_log_density = self.compute_log_density(theta[None], person_mask)[0]
            log_masses.append(max_log_density - np.linalg.slogdet(information)[1] / 2)
        return np.array(log_masses)

    def compute_exact_loo(self):
        """Return the leave-one-person-out elpd, with one refit for each person."""
        log_evidence = logsumexp(self.compute_log_masses(np.ones(self.person_count)))
        person_masks = 1 - np.eye(self.person_count)
        return sum(log_evidence - logsumexp(self.compute_log_masses(mask)) for mask in person_masks)
