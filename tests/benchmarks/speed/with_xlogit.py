"""Estimate a model with xlogit and its default settings, in a subprocess started by `run.py`.

Usage: python with_xlogit.py likelihood|simulated DATA_PATH SEED DRAWS OUTPUT_PATH
"""

import sys
import time

import numpy as np
import pandas as pd
import xlogit

model_name, data_path, _, _, output_path = sys.argv[1:]
table = pd.read_csv(data_path) if data_path.endswith(".csv") else pd.read_pickle(data_path)
terms = list(table.columns[table.columns.get_loc("choice") + 1 :])
inputs = {"X": table[terms], "y": table["choice"], "varnames": terms, "alts": table["alt"]}

start_time = time.perf_counter()
if model_name == "likelihood":
    model = xlogit.MultinomialLogit()
    model.fit(**inputs, ids=table["task"])
else:
    distributions = dict.fromkeys(terms, "n")
    model = xlogit.MixedLogit()
    model.fit(**inputs, ids=table["chid"], panels=table["id"], randvars=distributions, n_draws=600)

# The sign of a standard deviation is not identified, so report its absolute value.
is_sd = np.char.startswith(model.coeff_names.astype(str), "sd.")
estimates = np.where(is_sd, abs(model.coeff_), model.coeff_)
column_names = [
    name.replace("sd.", "sd_") if "sd." in name else f"mean_{name}" for name in model.coeff_names
]
rows = pd.DataFrame([estimates, model.stderr], columns=column_names)
rows.assign(seconds=time.perf_counter() - start_time).to_csv(output_path, index=False)
