"""The sentences that say where a run's models were recalibrated, for `validate`, its report and `predict`."""

from collections.abc import Iterator
from typing import Any

from mehpan_ray.formatting import join_words


def list_recalibrations(run: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the recalibrations of the models saved in `run`, oldest first."""
    return [*run.get("earlier_recalibrations", []), *filter(None, [run.get("recalibration")])]


def describe_scored_models(run: dict[str, Any]) -> Iterator[str]:
    """Yield sentences on the origin of the models whose scores are in `run`, the results of `validate`."""
    source = run["fitted_on"]
    steps = [f"fitted on the {_describe_patients(source)}", *map(_describe_step, run.get("earlier_recalibrations", []))]
    yield f"The models were {', then '.join(steps)}, and are {'otherwise ' if steps[1:] else ''}unchanged."
    if run.get("recalibration"):
        yield (
            "Copies recalibrated on these patients are saved here, for predict and validate. Every figure is from "
            "before that: only other patients can test the recalibrated models."
        )
    if absent_inputs := run.get("absent_inputs"):
        names = join_words(absent_inputs, "or")
        yield f"This extract has no {names}, which the study had, so the models were scored without that input."
    if run.get("has_mismatched_inputs"):
        yield (
            "Inputs that the recommended model relies on are missing or out of range here, as by another unit or code "
            "system, so the scores may describe the export and not the model. validate names them in the terminal."
        )
    for model, reason in run.get("models_unavailable", {}).items():
        yield f"Not validated: {model}. {reason}"


def describe_saved_models(run: dict[str, Any]) -> Iterator[str]:
    """Yield sentences on the origin of the models saved in `run`, if they were recalibrated."""
    if recalibrations := list_recalibrations(run):
        source = run["fitted_on"]
        steps = ", then ".join(map(_describe_step, recalibrations))
        yield f"The model was fitted on the {_describe_patients(source)}, then {steps}."
        yield from (f"In {source['name']}: {warning}" for warning in source.get("warnings", []))


def list_saved_model_marks(run: dict[str, Any]) -> list[str]:
    """Return the marks that the scores of a recalibrated model inherit from every cohort that it was fitted on."""
    if not (recalibrations := list_recalibrations(run)):
        return []
    cohorts = [run["fitted_on"], *recalibrations]
    return [
        "recalibrated",
        *(mark for mark in ("simulated", "retrospective") if any(cohort[mark] for cohort in cohorts)),
    ]


def _describe_patients(cohort: dict[str, Any]) -> str:
    return f"{'simulated ' if cohort['simulated'] else ''}patients of {cohort['name']}"


def _describe_step(recalibration: dict[str, Any]) -> str:
    return f"recalibrated on {recalibration['patients']:,} {_describe_patients(recalibration)}"
