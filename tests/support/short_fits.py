"""Fits that ignore the convergence warnings of short chains and of redundant components."""

import warnings

import choicezoo as cz


def call_without_convergence_warnings(function, *arguments, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cz.ConvergenceWarning)
        return function(*arguments, **keywords)


def fit_two_chains(model, data, **options):
    options = {"chains": 2, "random_seed": 0, "progressbar": False} | options
    return call_without_convergence_warnings(model.fit, data, **options)
