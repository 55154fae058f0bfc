"""Fit a model with pymc-marketing, in a subprocess started by `run.py`.

Usage: python with_marketing.py mnl|mixed DATA_PATH SEED DRAWS OUTPUT_PATH

It samples with nutpie, under priors wider than the defaults. The models always include
alternative-specific constants, so a Normal(0, 0.001) prior fixes them near 0.
"""

import sys

import numpy as np
import pandas as pd
from pymc_extras.prior import Prior
from pymc_marketing.customer_choice.mixed_logit import MixedLogit
from pymc_marketing.customer_choice.mnl_logit import MNLogit

model_name, data_path, seed, draw_count, output_path = sys.argv[1:]
table = pd.read_csv(data_path)
table["alt"] = "a" + table["alt"].astype(str)
terms = list(table.columns[4:])
task_keys = ["id", "chid"]

wide_table = table.pivot(index=task_keys, columns="alt", values=terms).astype(float)
wide_table.columns = [f"{alt}_{term}" for term, alt in wide_table.columns]
choices = table[table["choice"] == 1].set_index(task_keys)["alt"]
wide_table = wide_table.join(choices).reset_index()

utilities = {alt: " + ".join(f"{alt}_{term}" for term in terms) for alt in table["alt"].unique()}
priors = {"alphas_": Prior("Normal", mu=0, sigma=1e-3, dims="alts")}
model_options = {"depvar": "alt", "covariates": terms, "sampler_config": {"nuts_sampler": "nutpie"}}
if model_name == "mnl":
    priors["betas"] = Prior("Normal", mu=0, sigma=20, dims="alt_covariates")
    equations = [f"{alt} ~ {utility}" for alt, utility in utilities.items()]
    model = MNLogit(wide_table, equations, model_config=priors, **model_options)
    column_prefixes = {"betas": "mean"}
else:
    priors["mu_random"] = Prior("Normal", mu=0, sigma=20, dims="random_covariates")
    priors["sigma_random"] = Prior("HalfNormal", sigma=5, dims="random_covariates")
    equations = [f"{alt} ~ {utility} | | {utility}" for alt, utility in utilities.items()]
    model = MixedLogit(wide_table, equations, model_config=priors, group_id="id", **model_options)
    column_prefixes = {"mu_random": "mean", "sigma_random": "sd"}

model.build_model()
posterior = model.fit(
    progressbar=False,
    var_names=[variable.name for variable in model.model.free_RVs],
    chains=2,
    cores=2,
    draws=int(draw_count),
    tune=400,
    random_seed=int(seed),
)["posterior"]

columns = {
    f"{prefix}_{term}": np.ravel(posterior[name].sel({posterior[name].dims[-1]: term}))
    for name, prefix in column_prefixes.items()
    for term in terms
}
columns["chain"] = np.repeat([0, 1], int(draw_count))
pd.DataFrame(columns).to_csv(output_path, index=False)
