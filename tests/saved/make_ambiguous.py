"""Write results whose model arguments are invalid, or have a different meaning, since format 3.

Run it under the release that wrote format 2, with the output directory as its argument.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from choicezoo.results.saving.file import FORMAT  # exists only in that release

import choicezoo as cz

if __name__ == "__main__":
    assert FORMAT == 2
    output_directory = Path(sys.argv[1])

    rng = np.random.default_rng(0)
    table = pd.MultiIndex.from_product(
        [range(16), range(5), ["bus", "car", "rail [express]"]], names=["person", "trip", "mode"]
    ).to_frame(index=False)
    table = table.assign(
        time=rng.integers(25, 36, len(table)),
        cost=rng.integers(1, 9, len(table)),
        wifi=rng.integers(0, 2, len(table)),
        toll=rng.choice(["R$ 5,00", "R$ 10,00"], len(table)),
        income=table["person"] % 5,
        chosen=np.eye(3, dtype=int)[rng.integers(0, 3, len(table) // 3)].ravel(),
    )

    models = {
        "ambiguous-utility": cz.MNL(
            "alt - income + 0.01:cost + time:time + I(time > 30 | wifi) + I(wifi ^ 3) + toll"
        ),
        "ambiguous-random": cz.MixedLogit(
            "alt + cost", random=["alt"], covariates={"alt": "0.5:income"}
        ),
    }
    for name, model in models.items():
        data = cz.ChoiceData.from_long(
            table, choice="chosen", alt="mode", task="trip", person="person"
        )
        options = {"draws": 8} if isinstance(model, cz.MixedLogit) else {}
        result = model.estimate(data, random_seed=0, **options)
        result.data.table["expected"] = result.predict()["probability"]
        result.save(output_directory / f"{name}-{FORMAT}.nc")
