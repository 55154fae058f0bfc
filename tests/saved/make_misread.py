"""Write results with a transform state that two columns share, and with integer dates as times.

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
    table = pd.MultiIndex.from_product([range(40), ["bus", "car"]], names=["trip", "mode"])
    table = table.to_frame(index=False)
    table["cost ($)"] = rng.integers(1, 9, len(table))
    table["cost (%)"] = rng.integers(-5, 20, len(table))
    table["time (h)"] = rng.integers(1, 5, len(table))
    table["time [h]"] = rng.integers(2, 9, len(table))
    table["chosen"] = np.eye(2, dtype=int)[rng.integers(0, 2, len(table) // 2)].ravel()
    data = cz.ChoiceData.from_long(table, choice="chosen", alt="mode", task="trip")
    utility = (
        "scale(`cost ($)`) + alt:scale(`cost (%)`) + poly(`time (h)`, 2) + poly(`time [h]`, 2)"
    )
    result = cz.MNL(utility).estimate(data)
    result.data.table["expected"] = result.predict()["probability"]
    result.save(output_directory / f"shared-state-{FORMAT}.nc")

    integer_dates = (
        pd.date_range("2024-01-01", periods=40, freq="2D").strftime("%Y%m%d").astype(int)
    )
    table = pd.MultiIndex.from_product([range(2), integer_dates], names=["person", "day"])
    table = table.to_frame(index=False).assign(item=rng.integers(4, size=2 * len(integer_dates)))
    data = cz.ChoiceData.from_events(table, person="person", item="item", time="day")
    result = cz.RepeatChoice(recency="pleco").estimate(data)
    result.data.table["expected"] = result.predict()["probability"]
    result.save(output_directory / f"integer-dates-{FORMAT}.nc")
