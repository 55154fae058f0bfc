"""Splitting large inputs into chunks, and chunks among threads, must not change a result."""

import numpy as np
import pytensor
import pytest

import choicezoo as cz
from choicezoo.design import model_matrix
from choicezoo.likelihood.numba import parallel
from choicezoo.likelihood.numba.ops import LogLikelihoodOp
from choicezoo.sampling import sampler
from tests.support.model_cases import CASES, simulate_table


@pytest.mark.parametrize("name", ["mnl", "mixed", "latent", "tastes", "crossed-ranked"])
def test_likelihood_in_chunks_matches_single_chunk(name, monkeypatch):
    case = CASES[name]
    model = case.create_model()
    rng = np.random.default_rng(0)
    data = case.read_data(simulate_table(case, 60, 9, seed=0, is_ragged=True))
    problem = model._create_problem(data)
    likelihood = problem.likelihood
    parameters = model._parse_params(case.true_params, problem).sample_parameters(likelihood, rng)

    def compute_outputs():
        outputs = [
            likelihood.compute_group_loglik(parameters),
            *likelihood.compute_gradient(parameters),
        ]
        if not likelihood.nesting:
            outputs.append(likelihood.compute_information(parameters))
        return outputs

    single_chunk_outputs = compute_outputs()
    monkeypatch.setattr(parallel, "_MULTIPLICATIONS_PER_CHUNK", 2000)

    assert parallel.count_chunks(likelihood.packed) > 5
    for expected, actual in zip(single_chunk_outputs, compute_outputs(), strict=True):
        assert expected.shape == actual.shape
        assert np.allclose(expected, actual, rtol=1e-12, atol=1e-10)


def test_fit_uses_idle_cores_for_gradient(monkeypatch):
    case = CASES["mnl"]
    data = case.read_data(simulate_table(case, 100, 10, seed=0))
    original_map_in_threads = parallel.map_in_threads
    thread_counts = set()

    def record_thread_count(function, items, thread_count):
        thread_counts.add(thread_count)
        return original_map_in_threads(function, items, thread_count)

    chunk_size = parallel._MULTIPLICATIONS_PER_CHUNK // 200
    monkeypatch.setattr(parallel, "_MULTIPLICATIONS_PER_CHUNK", chunk_size)
    monkeypatch.setattr(parallel, "map_in_threads", record_thread_count)

    with pytest.warns(cz.ConvergenceWarning, match="One chain"):
        fit = case.create_model().fit(
            data, chains=1, cores=2, draws=400, progressbar=False, random_seed=0
        )

    z_scores = fit.cross_check().table["z"]
    assert 2 in thread_counts
    assert (abs(z_scores) < 4 / np.sqrt(fit.summary()["ess_bulk"])).all()


def test_gradient_thread_count_does_not_oversubscribe_cores():
    for chain_count, core_count, expected in [(4, 2, 1), (4, 7, 1), (4, 16, 4), (1, 2, 2)]:
        config = sampler.SamplerConfig(chains=chain_count)
        assert config.get_gradient_thread_count(core_count) == expected

    # A small problem uses one thread, even if 8 are available.
    case = CASES["mnl"]
    problem = case.create_model()._create_problem(case.read_data(simulate_table(case, 9, 5, 0)))
    pymc_model, _ = case.create_model()._build_pymc_model(problem, None, 8)
    graph = pytensor.graph.rewrite_graph(pymc_model.logp(), include=["canonicalize"])
    variables = pytensor.graph.traversal.ancestors([graph])
    ops = [variable.owner.op for variable in variables if variable.owner]
    assert {op.thread_count for op in ops if isinstance(op, LogLikelihoodOp)} == {1}


@pytest.mark.parametrize(
    "utility",
    [
        "alt + time + np.log(cost) + alt:wait",
        "C(wait):cost + I(time > 40) + kind",
        "scale(time) + poly(cost, 2)",
        "C(time > 40) + cost",
    ],
)
def test_design_matrix_in_chunks_matches_single_chunk(utility, monkeypatch):
    """Some levels are absent from the first chunks, and only the last has a fractional `wait`."""
    table = cz.datasets.commutes(random_seed=0)
    row_index = np.arange(len(table))
    table["wait"] = np.where(row_index > len(table) - 9, 0.5, 1.0) * (row_index % 4)
    has_late_level = (row_index > 2000) & (row_index % 5 == 0)
    table["kind"] = np.where(has_late_level, "a", np.where(row_index % 2, "b", "c"))
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip", person="person")
    expected = cz.MNL(utility)._create_problem(data).design

    monkeypatch.setattr(model_matrix, "_CHUNK_ELEMENTS", 3000)
    problem = cz.MNL(utility)._create_problem(data)

    for actual in (problem.design, problem.encoder.transform(data)):
        assert actual.terms == expected.terms
        assert np.allclose(actual.dense_matrix, expected.dense_matrix, rtol=1e-13, atol=1e-13)
