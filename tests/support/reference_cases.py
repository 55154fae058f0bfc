"""The data readers and models for the cases in the public reference data's reference.json."""

import json

import numpy as np
import pandas as pd

import choicezoo as cz

ELECTRICITY_UTILITY = "pf + cl + loc + wk + tod + seas"
_COOLING_ALTS = ["gcc", "ecc", "erc", "hpc"]


def read_electricity(data_directory):
    return cz.ChoiceData.from_long(
        data_directory / "electricity.csv", choice="choice", alt="alt", task="chid", person="id"
    )


def read_camera(data_directory):
    return cz.ChoiceData.from_long(
        data_directory / "camera.csv", choice="choice", alt="alt", task="task", person="id"
    )


def read_heating_and_cooling(data_directory):
    table = pd.read_csv(data_directory / "hc.csv")
    alts = [*_COOLING_ALTS, "gc", "ec", "er"]

    def restrict_attribute(column, included_alts):
        return {alt: column if alt in included_alts else 0 for alt in alts}

    attributes = {
        "ich": "ich.{alt}",
        "och": "och.{alt}",
        "icca": restrict_attribute("cooling_ic", _COOLING_ALTS),
        "occa": restrict_attribute("cooling_oc", _COOLING_ALTS),
        "inc_room": restrict_attribute("income", ["erc", "er"]),
        "inc_cooling": restrict_attribute("income", _COOLING_ALTS),
        "int_cooling": restrict_attribute(1, _COOLING_ALTS),
    }
    table = table.rename(columns={"icca": "cooling_ic", "occa": "cooling_oc"})
    return cz.ChoiceData.from_wide(table, choice="depvar", attributes=attributes)


def read_heating(data_directory):
    attributes = {"ic": "ic.{alt}", "oc": "oc.{alt}"}
    return cz.ChoiceData.from_wide(
        data_directory / "heating.csv", choice="depvar", attributes=attributes
    )


def read_swissmetro(data_directory):
    table = pd.read_csv(data_directory / "swissmetro.dat", sep="\t")
    table = table.query("PURPOSE in (1, 3) and CHOICE != 0")
    columns = {"chosen": table["CHOICE"].map({1: "train", 2: "sm", 3: "car"})}
    for alt in ("train", "sm", "car"):
        pays_cost = (table["GA"] == 0) | (alt == "car")  # GA is an annual season ticket
        is_offered = (table["SP"] != 0) | (alt == "sm")
        columns[f"time.{alt}"] = table[f"{alt.upper()}_TT"] / 100
        columns[f"cost.{alt}"] = (table[f"{alt.upper()}_CO"] / 100).where(pays_cost, 0)
        columns[f"available.{alt}"] = table[f"{alt.upper()}_AV"].where(is_offered, 0)
    return cz.ChoiceData.from_wide(
        pd.DataFrame(columns),
        choice="chosen",
        attributes={"time": "time.{alt}", "cost": "cost.{alt}"},
        available="available.{alt}",
    )


def read_travelmode(data_directory, include_air=True):
    table = pd.read_csv(data_directory / "travelmode.csv")
    table["income_air"] = table["income"].where(table["mode"] == "air", 0)
    if not include_air:
        air_travelers = table.query("mode == 'air' and choice == 'yes'")["individual"]
        table = table[~table["individual"].isin(air_travelers) & (table["mode"] != "air")]
    return cz.ChoiceData.from_long(table, choice="choice", alt="mode", task="individual")


def read_yogurt(data_directory):
    attributes = {"price": "price.{alt}", "feat": "feat.{alt}"}
    return cz.ChoiceData.from_wide(
        data_directory / "yogurt.csv", choice="choice", attributes=attributes
    )


_HEATING_COOLING_UTILITY = "ich + och + icca + occa + inc_room + inc_cooling + int_cooling"
_HEATING_COOLING_NESTS = {"cooling": _COOLING_ALTS, "other": ["gc", "ec", "er"]}
_TRAVEL_UTILITY = "alt + gcost + wait + income_air"
_CAMERA_UTILITY = "canon + sony + nikon + panasonic + pixels + zoom + video + swivel + wifi + price"

# The reader and the model of each case, by its name in reference.json.
REFERENCE_CASES = {
    "camera_mnl": (read_camera, cz.MNL(_CAMERA_UTILITY)),
    "electricity_mnl": (read_electricity, cz.MNL(ELECTRICITY_UTILITY)),
    "electricity_mixed": (read_electricity, cz.MixedLogit(ELECTRICITY_UTILITY)),
    "electricity_latent_class_2": (read_electricity, cz.LatentClass(ELECTRICITY_UTILITY, 2)),
    "electricity_latent_class_3": (read_electricity, cz.LatentClass(ELECTRICITY_UTILITY, 3)),
    "hc_mnl": (read_heating_and_cooling, cz.MNL(_HEATING_COOLING_UTILITY)),
    "hc_nested_separate": (
        read_heating_and_cooling,
        cz.NestedLogit(_HEATING_COOLING_UTILITY, _HEATING_COOLING_NESTS),
    ),
    "hc_nested_shared": (
        read_heating_and_cooling,
        cz.NestedLogit(_HEATING_COOLING_UTILITY, _HEATING_COOLING_NESTS, shared=True),
    ),
    "heating_mnl": (read_heating, cz.MNL("alt + ic + oc", base="hp")),
    "heating_mnl_income": (read_heating, cz.MNL("alt + ic + oc + alt:income", base="hp")),
    "heating_mnl_no_asc": (read_heating, cz.MNL("ic + oc")),
    "swissmetro_mnl": (read_swissmetro, cz.MNL("alt + time + cost", base="sm")),
    "swissmetro_nested": (
        read_swissmetro,
        cz.NestedLogit("alt + time + cost", {"existing": ["train", "car"]}, base="sm"),
    ),
    "travelmode_mnl": (read_travelmode, cz.MNL(_TRAVEL_UTILITY, base="car")),
    "travelmode_mnl_without_air": (
        lambda data_directory: read_travelmode(data_directory, include_air=False),
        cz.MNL("alt + gcost + wait", base="car"),
    ),
    "travelmode_nested": (
        read_travelmode,
        cz.NestedLogit(_TRAVEL_UTILITY, {"ground": ["train", "bus", "car"]}, base="car"),
    ),
    "yogurt_mnl": (read_yogurt, cz.MNL("alt + price + feat", base="dannon")),
}


def read_reference_estimates(data_directory, name):
    """Return the log-likelihood, and a table of estimates and Hessian standard errors."""
    fits = json.loads((data_directory / "reference.json").read_text())["cases"][name]["fits"]
    if "latent" in name:
        fits = fits[1:]
    se = next(fit["se"]["hessian"] for fit in fits if "hessian" in fit["se"])
    return fits[0]["loglik"], pd.DataFrame({"estimate": fits[0]["estimates"], "se": se})


def to_reference_names(params, names):
    """Return a Series of the parameters that reference.json calls `names`.

    `params` is a Dataset. If it has draws, the result has their means.
    """
    values = {}
    for term in params["term"].to_numpy():
        reference_name = str(term)
        if reference_name.startswith("alt["):
            alt, _, variable = reference_name.removeprefix("alt[").partition("]")
            reference_name = f"{variable.lstrip(':') or 'asc'}_{alt}"
        coef = params["coef"].sel(term=term)
        if "segment" in coef.dims:
            for segment in coef["segment"].values:
                values[f"class{segment}_{reference_name}"] = coef.sel(segment=segment)
        values[reference_name] = coef
        if "coef_sd" in params:
            values[f"sd_{reference_name}"] = params["coef_sd"].sel(term=term)

    if "nest" in params.dims:
        for nest in params["nest"].to_numpy():
            dissimilarity = params["dissimilarity"].sel(nest=nest)
            values["lambda"] = dissimilarity
            values[f"lambda_{nest}"] = dissimilarity

    if "segment" in params.dims:
        for segment in params["segment"].to_numpy():
            odds = params["share"].sel(segment=segment) / params["share"].sel(segment=1)
            values[f"class{segment}_share_logit"] = np.log(odds)

    return pd.Series({name: float(values[name].mean()) for name in names})


def compute_camera_mean_gaps(fit, data_directory):
    """Return each population mean's distance from bayesm's, in posterior standard deviations."""
    cases = json.loads((data_directory / "reference.json").read_text())["cases"]
    reference = cases["camera_hierarchical_bayes"]["fits"][0]
    posterior_means = fit.summary()["mean"]
    gaps = {}
    for term in _CAMERA_UTILITY.split(" + "):
        difference = posterior_means[f"coef[{term}]"] - reference["estimates"][f"mean_{term}"]
        gaps[term] = difference / reference["posterior_sd"][f"mean_{term}"]
    return pd.Series(gaps).abs()
