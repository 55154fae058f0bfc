"""Write outlier-2.nc, a fit to data in which one cost is 99999.

Run it under the release that wrote format 2.
"""

from pathlib import Path

import choicezoo as cz

if __name__ == "__main__":
    table = cz.datasets.commutes(random_seed=0).iloc[:150].assign(weight=2.5)
    table.loc[table.query("chosen == 0").index[0], "cost"] = 99999
    roles = {"choice": "chosen", "alt": "mode", "task": "trip", "person": "person"}
    data = cz.ChoiceData.from_long(table, **roles, weight="weight")

    fit = cz.MNL("alt + time + cost").fit(data, method="laplace", draws=20, chains=2, random_seed=0)
    fit.data.table["expected"] = fit.predict()["probability"]
    fit.save(Path(__file__).with_name("outlier-2.nc"))
