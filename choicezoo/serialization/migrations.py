"""Upgrade the manifest of an earlier format, so that a result keeps its fitted meaning."""

from typing import Any

from choicezoo.data.choice_data import ChoiceData
from choicezoo.pymc_model.priors import invert_laplace_scales
from choicezoo.serialization.formula_migrations import list_formula_candidates, migrate_formulas

_SINGULAR_HESSIAN_NOTE_PREFIX = "The likelihood is flat in some direction"
_MAX_FULL_TERMS = 40  # up to this many terms, a missing rank= still gives a full covariance matrix


def migrate_manifest(manifest: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return the manifest in the current format. The argument may be modified."""
    if format_version < 2:  # format 1 estimates store no covariance and no parameter count
        manifest["record"] |= {"free": None, "se_kind": "hessian"}
    if format_version < 3:
        manifest["prior_version"] = 1
        point_record = manifest["record"].get("inner", manifest["record"])
        point_record |= {"squared_frequencies": True, "bound_notes": ()}
        if manifest["roles"]["weight"] is not None:  # all weights were frequency weights
            manifest["roles"]["weight_type"] = "frequency"
            if "source" in manifest:
                manifest["source"][1]["weight_type"] = "frequency"
        if "source" in manifest and manifest["source"][0] == "Events":
            manifest["source"][1]["rejects_integer_dates"] = False
    if format_version < 4:
        _migrate_notes(manifest["record"].get("inner", manifest["record"]))
        if manifest["model"] == "RepeatChoice":  # it accepted base= and ignored it
            manifest["arguments"].pop("base", None)
    if format_version < 5:
        arguments = manifest["arguments"]
        is_correlated = manifest["model"] == "MixedLogit" and arguments.get("correlated")
        if is_correlated and len(manifest["layout"]["terms"]) > _MAX_FULL_TERMS:
            arguments.setdefault("rank", "full")  # every covariance matrix was full
    return manifest


def _migrate_notes(record: dict[str, Any]) -> None:
    """Add diagnostics to `record` for its notes, which formats 1 to 3 store as plain text."""
    if record["kind"] == "fit":  # its notes are listed by the name of the check
        record["diagnostics"] = [
            _parse_note(name, note) for name, notes in record["notes"].items() for note in notes
        ]
        return

    record["diagnostics"] = [
        _parse_note(
            "singular_hessian" if note.startswith(_SINGULAR_HESSIAN_NOTE_PREFIX) else "optimizer",
            note,
        )
        for note in record["notes"]
    ]
    record["bound_diagnostics"] = [_parse_note("bound", note) for note in record["bound_notes"]]


def _parse_note(name: str, note: str) -> dict[str, Any]:
    """Return the record of a failed check, from a note whose last sentence is the remedy."""
    finding, separator, remedy = note.rpartition(". ")
    if not separator:
        return {"name": name, "passed": False, "finding": note, "remedy": ""}
    return {"name": name, "passed": False, "finding": f"{finding}.", "remedy": remedy}


def migrate_arguments(
    arguments: dict[str, Any], data: ChoiceData, format_version: int
) -> tuple[list[dict[str, Any]], ChoiceData]:
    """Return candidates for the model's arguments, and its data, in the current format.

    The fitted candidate is the one that reproduces the manifest's moments.
    """
    if format_version >= 3:
        return [arguments], data
    if "priors" in arguments:
        arguments = arguments | {"priors": _migrate_priors(arguments["priors"])}
    arguments, data = migrate_formulas(arguments, data)

    if arguments.get("utility") is None:
        return [arguments], data
    utilities = list_formula_candidates(arguments["utility"], data)
    return [arguments | {"utility": utility} for utility in utilities], data


def _migrate_priors(priors: Any) -> Any:
    """Return the priors that formats 1 and 2 were sampled under.

    The `b` of an `AsymmetricLaplace` acted as a rate. A `Censored` acted as a `Truncated`, since
    NUTS never reached its point masses.
    """
    if isinstance(priors, dict):
        return {name: _migrate_priors(prior) for name, prior in priors.items()}
    if type(priors).__name__ == "Censored":
        import preliz as pz  # slow to import, and only priors need it

        priors = pz.Truncated(priors.dist, priors.lower, priors.upper)
    return invert_laplace_scales(priors)
