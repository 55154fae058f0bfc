"""LOO with group effects, against quadrature, from exact draws of a small posterior."""

import numpy as np
import pytest
from scipy.special import log_expit, logsumexp, softmax
from scipy.stats import norm

import choicezoo as cz
from choicezoo.problem.posterior_draws import PosteriorDraws
from tests.support.group_cases import make_fit_from_draws, make_pick_table, read_pick_table

# `group_sd` is constant, so ArviZ cannot compute its R-hat.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")

PERSON_COUNT = 8
ITEM_COUNT = 30
EFFECT_SD = 1.5
INTERCEPTS = np.linspace(-4, 4, 161)
EFFECTS = np.linspace(-8, 8, 321)
TABLE = make_pick_table(PERSON_COUNT, ITEM_COUNT, np.linspace(-2, 2, PERSON_COUNT)[:, None])
PICK_COUNTS = TABLE.groupby("person")["choice"].sum().to_numpy()[:, None, None]

# The model is "(1 | person)" with a known SD. The axes are (person, intercept, effect).
UTILITY = INTERCEPTS[:, None] + EFFECTS
LOGLIK = PICK_COUNTS * log_expit(UTILITY) + (ITEM_COUNT - PICK_COUNTS) * log_expit(-UTILITY)
LOG_EFFECT_PRIOR = np.log(softmax(norm.logpdf(EFFECTS, 0, EFFECT_SD)))
MARGINAL_LOGLIK = logsumexp(LOGLIK + LOG_EFFECT_PRIOR, axis=2)
LOG_POSTERIOR = MARGINAL_LOGLIK.sum(axis=0) + norm.logpdf(INTERCEPTS)
EXACT_ELPD = logsumexp(LOG_POSTERIOR) - logsumexp(LOG_POSTERIOR - MARGINAL_LOGLIK, axis=1)


def sample_exact_fit(is_observed, rng, draw_count=600):
    """Return exact draws, given the choices of the persons in the mask `is_observed`."""
    log_posterior = is_observed @ MARGINAL_LOGLIK + norm.logpdf(INTERCEPTS)
    indices = rng.choice(len(INTERCEPTS), draw_count, p=softmax(log_posterior))
    log_conditional = is_observed[:, None, None] * LOGLIK[:, indices] + LOG_EFFECT_PRIOR
    effect_indices = (log_conditional + rng.gumbel(size=log_conditional.shape)).argmax(axis=2)
    draws = {
        "coef": INTERCEPTS[indices, None],
        "group_sd": np.full((draw_count, 1), EFFECT_SD),
        "group_effect": EFFECTS[effect_indices].T,
    }
    return make_fit_from_draws(cz.MNL("(1 | person)"), read_pick_table(TABLE), draws)


def test_loo_by_person_integrates_out_the_persons_own_effect():
    fit = sample_exact_fit(np.ones(PERSON_COUNT), np.random.default_rng(0))
    loo = fit.loo("person", refits=0)
    assert set(loo.method_i.to_numpy()) == {"integration"}
    # The importance weights have a relative SD of about 0.6, so 600 draws leave an error of 0.025.
    np.testing.assert_allclose(loo.elpd_i, EXACT_ELPD, atol=0.1)
    assert loo.elpd == pytest.approx(EXACT_ELPD.sum(), abs=0.2)


def test_refits_by_person_predict_from_the_population(monkeypatch):
    def sample_with_weights(self, task_weight, rng):
        is_observed = task_weight.reshape(PERSON_COUNT, -1)[:, 0]
        return PosteriorDraws(self._problem, sample_exact_fit(is_observed, rng, 100).idata)

    monkeypatch.setattr(cz.Fit, "_sample_with_weights", sample_with_weights)
    fit = sample_exact_fit(np.ones(PERSON_COUNT), np.random.default_rng(0), 100)
    elpd = fit.kfold("person", folds=PERSON_COUNT).elpd_i
    np.testing.assert_allclose(elpd, EXACT_ELPD, atol=0.3)  # 4 errors of 100 draws
