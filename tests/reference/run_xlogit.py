"""Write xlogit.json in this directory: mixing distributions and WTP space on Electricity.

In an environment that has xlogit and pandas:

    CHOICEZOO_REFERENCE_DATA=DIRECTORY OMP_NUM_THREADS=1 python tests/reference/run_xlogit.py
"""

import json
import os
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import xlogit

DRAW_COUNT = 1500
TERMS = ["pf", "cl", "loc", "wk", "tod", "seas"]


class CachingMixedLogit(xlogit.MixedLogit):
    """A mixed logit that caches gradients, which xlogit's numerical Hessian requests per row."""

    def __init__(self):
        super().__init__()
        self.gradient_cache = {}

    def _loglik_gradient(self, betas, *args, return_gradient=True):
        self.gradient_args = args
        key = betas.tobytes(), return_gradient
        if key not in self.gradient_cache:
            self.gradient_cache[key] = super()._loglik_gradient(
                betas, *args, return_gradient=return_gradient
            )
        return self.gradient_cache[key]

    def compute_large_step_se(self):
        """Return Hessian standard errors by central differences of half a standard error."""

        def compute_gradient(betas):
            return self._loglik_gradient(betas, *self.gradient_args)[1]

        steps = np.diag(self.stderr / 2)
        differences = [
            compute_gradient(self.coeff_ + step) - compute_gradient(self.coeff_ - step)
            for step in steps
        ]
        hessian = np.array(differences) / self.stderr[:, None]
        return np.sqrt(np.diag(np.linalg.inv((hessian + hessian.T) / 2)))


def make_fit_options(table, wtp_space):
    terms = TERMS[1:] if wtp_space else TERMS
    return {
        "X": table[terms],
        "y": table["choice"],
        "varnames": terms,
        "alts": table["alt"],
        "ids": table["chid"],
        "scale_factor": table["pf"] if wtp_space else None,
        "num_hess": True,
        "verbose": 0,
    }


def label_parameters(fit, values):
    names = [
        name.replace("sd.", "sd_").replace("_scale_factor", "scale") for name in fit.coeff_names
    ]
    return dict(zip(names, values.tolist(), strict=True))


def make_case_record(fit, description):
    newton_step = np.abs(fit.hess_inv @ fit.grad_n.sum(axis=0) / fit.stderr).max()
    if not (fit.convergence and newton_step < 0.01):
        raise RuntimeError(
            f"No convergence (Newton step of {newton_step:.2g} standard errors): {description}"
        )
    return {
        "tool": f"xlogit {version('xlogit')}",
        "model": description,
        "newton_step_in_se": newton_step,
        "loglik": fit.loglikelihood,
        "aic": fit.aic,
        "bic": fit.bic,
        "bic_sample_size": fit.sample_size,
        "estimates": label_parameters(fit, fit.coeff_),
        "se": {"hessian": label_parameters(fit, fit.stderr)},
    }


def estimate_mnl(table, description, wtp_space=False):
    fit = xlogit.MultinomialLogit()
    # From its default initial values, xlogit stops far from the optimum in WTP space.
    initial_values = np.array([0, 2, 1.5, -9, -9, 0.5]) if wtp_space else None
    fit.fit(**make_fit_options(table, wtp_space), init_coeff=initial_values)
    return make_case_record(fit, description)


def estimate_mixed_logit(table, description, random, wtp_space=False):
    """Fit from the MNL estimates with small standard deviations, and refit from large ones."""
    mnl_estimates = estimate_mnl(table, description, wtp_space)["estimates"]
    scale = [mnl_estimates.pop("scale")] if wtp_space else []
    means = np.array(
        [
            np.log(value) if random.get(term) == "ln" else value
            for term, value in mnl_estimates.items()
        ]
    )
    options = make_fit_options(table, wtp_space) | {"randvars": random, "panels": table["id"]}
    options |= {"n_draws": DRAW_COUNT, "batch_size": 100}

    fit = CachingMixedLogit()
    fit.fit(**options, init_coeff=np.r_[means, [0.1] * len(random), scale])
    second_fit = CachingMixedLogit()
    second_fit.fit(
        **options, init_coeff=np.r_[1.2 * means, [0.7] * len(random), scale], skip_std_errs=True
    )

    case = make_case_record(fit, description)
    case |= {"draws": DRAW_COUNT, "draw_type": "Halton (xlogit defaults)"}
    case["second_start"] = {
        "loglik": second_fit.loglikelihood,
        "max_estimate_gap_in_se": np.abs((second_fit.coeff_ - fit.coeff_) / fit.stderr).max(),
    }
    if "tn" in random.values():
        case["se"] = {
            "hessian": label_parameters(fit, fit.compute_large_step_se()),
            "hessian_as_reported": case["se"]["hessian"],
        }
        case["note"] = (
            "The gradient jumps where a draw crosses zero, and xlogit's step of 1.5e-8 misses that "
            "curvature. So hessian is from central differences of xlogit's gradient, half a "
            "standard error each way, and hessian_as_reported is xlogit's own."
        )
    return case


def main():
    table = pd.read_csv(Path(os.environ["CHOICEZOO_REFERENCE_DATA"]) / "electricity.csv")
    wtp_utility = "utility scale * (w . x - pf), where cl, loc, wk, tod and seas name the WTPs w"
    cases = {
        "lognormal": estimate_mixed_logit(
            table.assign(tod=-table["tod"], seas=-table["seas"]),
            "Panel mixed logit where the coefficient of tod is -exp(tod + sd_tod * z), that of "
            "seas likewise, and that of cl is cl + sd_cl * z, for independent standard normal z.",
            {"cl": "n", "tod": "ln", "seas": "ln"},
        ),
        "bounded": estimate_mixed_logit(
            table,
            "Panel mixed logit where the coefficient of cl is uniform on cl +- sd_cl and that of "
            "loc is symmetric triangular on loc +- sd_loc, so each sd_ is a half-width.",
            {"cl": "u", "loc": "t"},
        ),
        "censored": estimate_mixed_logit(
            table,
            "Panel mixed logit where the coefficient of loc is max(0, loc + sd_loc * z) and that "
            "of wk likewise, for independent standard normal z.",
            {"loc": "tn", "wk": "tn"},
        ),
        "wtp_mnl": estimate_mnl(table, f"MNL with {wtp_utility}.", wtp_space=True),
        "wtp_mixed": estimate_mixed_logit(
            table,
            f"Panel mixed logit with {wtp_utility}, those of cl, loc and wk are independent "
            "normals with standard deviations sd_, and scale is the same for everyone.",
            {"cl": "n", "loc": "n", "wk": "n"},
            wtp_space=True,
        ),
    }
    text = json.dumps({"cases": cases}, indent=1, allow_nan=False)
    Path(__file__).with_name("xlogit.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
