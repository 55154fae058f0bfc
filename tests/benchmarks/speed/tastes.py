"""Time the multi-taste gradient against two PyTensor graphs, and time a default fit.

Usage: python -m tests.benchmarks.speed.tastes

The data are the simulation study of Liu and Dzyabura (2017).
"""

import time
import timeit
import warnings

import numpy as np
import pytensor
import pytensor.tensor as pt

import choicezoo as cz
from choicezoo.likelihood.likelihood import LikelihoodParameters


def compute_masked_logsumexp(scaled_utility, membership):
    """Compute the smooth maximum over each subset of tastes directly from its definition."""
    return pt.logsumexp(scaled_utility[..., None, :] + np.where(membership, 0, -np.inf), axis=-1)


def compute_shared_logsumexp(scaled_utility, membership):
    """Share the exponentials among subsets: faster, but underflows if utilities differ widely."""
    maximum = scaled_utility.max(axis=-1, keepdims=True)
    return maximum + pt.log(pt.exp(scaled_utility - maximum) @ membership.T)


def compile_reference_gradient(compute_logsumexp, x, signs, membership, temperature):
    """Compile a function from individual-level coefficients to the log-likelihood and gradient."""
    coef = pt.dtensor3()
    scaled_utility = pytensor.shared(x) @ coef.mT / temperature
    utility = temperature * compute_logsumexp(scaled_utility, membership)
    subset_loglik = -pt.softplus(-signs * utility).sum(axis=1) - np.log(len(membership))
    loglik = pt.logsumexp(subset_loglik, -1).sum()
    return pytensor.function([coef], [loglik, pt.grad(loglik, coef)])


def measure_milliseconds(function, argument):
    return min(timeit.repeat(lambda: function(argument), number=10, repeat=10)) * 100


def benchmark_gradient(study, model, data):
    problem = model._create_problem(data)
    design = problem.design
    likelihood = problem.likelihood
    person_count = len(design.persons)
    membership = likelihood.subset_membership.astype(float)
    x = design.dense_matrix[design.unique_row_index].reshape(person_count, -1, len(design.terms))
    signs = np.where(design.responses[:, 0] == 0, 1.0, -1.0).reshape(person_count, -1, 1)

    # Evaluate near the true values, as the sampler does. Far from them, more subsets have a
    # negligible weight.
    noise = np.random.default_rng(0).normal(0, 0.1, (person_count, 3, x.shape[2]))
    person_coef = study.truth["coef"].to_numpy() + noise
    log_weights = np.full((1, len(membership)), -np.log(len(membership)))
    parameters = LikelihoodParameters(person_coef, log_weights, np.array([model.temperature]))

    variants = {"masked": compute_masked_logsumexp, "shared": compute_shared_logsumexp}
    for name, compute_logsumexp in variants.items():
        compute_reference = compile_reference_gradient(
            compute_logsumexp, x, signs, membership, model.temperature
        )
        actual = likelihood.compute_gradient(parameters)
        expected_loglik, expected_gradient = compute_reference(person_coef)
        assert np.isclose(actual.loglik.sum(), expected_loglik)
        assert np.allclose(actual.coef, expected_gradient, atol=1e-6)

        kernel_ms = measure_milliseconds(likelihood.compute_gradient, parameters)
        graph_ms = measure_milliseconds(compute_reference, person_coef)
        print(
            f"{name}: {kernel_ms:.2f} versus {graph_ms:.1f} ms, {graph_ms / kernel_ms:.0f}x",
            flush=True,
        )


def benchmark_fit(model, data):
    warnings.simplefilter("ignore", cz.ConvergenceWarning)  # R-hat is printed below
    model.fit(data, draws=10, tune=10, random_seed=0, progressbar=False)  # compiles the model

    start_time = time.perf_counter()
    fit = model.fit(data, random_seed=0, progressbar=False)
    seconds = time.perf_counter() - start_time
    print(f"{fit}, {seconds:.0f} s, R-hat {fit.summary()['r_hat'].max():.3f}")


def main():
    study = cz.datasets.multi_taste_study(random_seed=0)
    data = study.data.split(random_seed=0)[0]
    model = cz.MultiTaste(study.utility, 3)
    benchmark_gradient(study, model, data)
    benchmark_fit(model, data)


if __name__ == "__main__":
    main()
