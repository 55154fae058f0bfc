"""Sampling that is interrupted by SIGINT returns the completed draws."""

import os
import signal
import threading

import nutpie
import pandas as pd
import pytest

import choicezoo as cz
from choicezoo.sampling import trace_storage
from tests.support.model_cases import CASES, read_data, simulate_table


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_fit_returns_partial_draws_after_sigint(is_on_disk, monkeypatch, tmp_path, request):
    # A background job starts with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    original_sample = nutpie.sample
    signal_sent = threading.Event()

    def send_sigint_once(chains):
        if max(chain.finished_draws for chain in chains) > 500 and not signal_sent.is_set():
            signal_sent.set()
            os.kill(os.getpid(), signal.SIGINT)

    def sample_with_interrupt(compiled_model, **options):
        return original_sample(compiled_model, **options | {"progress_callback": send_sigint_once})

    monkeypatch.setattr(nutpie, "sample", sample_with_interrupt)
    if is_on_disk:
        monkeypatch.setattr(trace_storage, "MAX_IN_MEMORY_ELEMENTS", 1000)
    data = read_data(simulate_table(CASES["mixed"], 100, 20, seed=0), False)
    model = CASES["mixed"].create_model()

    with pytest.warns(cz.ConvergenceWarning, match="draws are partial"):
        fit = model.fit(data, draws=20_000, random_seed=0, progressbar=False)

    assert fit.partial
    assert "partial" in repr(fit)
    summary = fit.summary()
    assert (abs(summary["mean"] - [1, -0.7, 0.4, 0.8, 0.6]) < 4 * summary["sd"]).all()
    assert pd.notna(fit.predict()["probability"]).all()

    fit.save(tmp_path / "fit.nc")
    assert cz.load(tmp_path / "fit.nc").partial
