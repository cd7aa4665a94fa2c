"""What a reader must know before trusting a run's table."""

from collections.abc import Iterator

from mehpan_ray.evaluation.external_notes import describe_scored_models
from mehpan_ray.evaluation.results import MIN_TEST_CLASS_COUNT, Results
from mehpan_ray.formatting import join_words

_CONTROL_AUROC_MARGIN = 0.05  # a control within this of the best model gets a warning
_MAX_UNKNOWN_CODE_FRACTION = 0.5


def describe_unknown_codes(fractions: dict[str, float]) -> str:
    if not fractions:
        return "The model reads no codes."
    message = f"Unknown codes: {join_words([f'{value:.1%} of {table}' for table, value in fractions.items()])}."
    if max(fractions.values()) > _MAX_UNKNOWN_CODE_FRACTION:
        message += " The model cannot read most of them: check the code systems."
    return message


def describe_censoring(results: Results) -> str:
    """Return an empty string if no test patient was censored."""
    if not (censoring := results.run.get("censoring")):
        return ""
    predictor = "the history" if censoring["uses_history"] else "time alone, as the history does not predict it"
    return (
        f"Loss to follow-up is weighted for by {predictor}. A test set of {censoring['test_size']:,} patients has an "
        f"effective size of about {censoring['effective_test_size']:,}."
    )


def _warn_of_data(results: Results) -> Iterator[str]:
    cohort = results.run["cohort"]
    if cohort["simulated"]:
        message = "Simulated patients: these figures say nothing about real ones."
        if ceiling := cohort["true_risk_auroc"]:
            message += f" Their true risk scores AUROC {ceiling:.3f}, the ceiling for any model."
        yield message
    if source := results.run.get("fitted_on"):
        yield from describe_scored_models(results.run)
        if results.run["study_patients_left_out"]:
            yield "Some of this extract's patients were in that study too, and are left out of the scores."
        if results.run.get("unrelated_ids"):
            yield "Equal ids in the two extracts were declared to be different people (--unrelated-ids)."
        if models := results.run.get("models_left_out"):
            yield f"Not validated, since no --plugin defined them: {', '.join(models)}."
        if unknown_fractions := results.run["unknown_codes"]:
            yield describe_unknown_codes(unknown_fractions)
        yield from (f"In {source['name']}: {warning}" for warning in source.get("warnings", []))
    yield from cohort.get("warnings", [])
    if cohort["retrospective"]:
        yield "Retrospective: histories were cut with the outcome known, so scores may be higher than in use."


def _warn_of_scores(results: Results) -> Iterator[str]:
    settings, summary = results.run["settings"], results.summary.set_index("model")
    if not results.run["complete"]:
        split_counts = summary["splits"].reindex(settings["models"], fill_value=0)
        parts = [f"{model} {n} of {settings['splits']}" for model, n in split_counts.items() if n < settings["splits"]]
        yield f"Incomplete: splits finished are {', '.join(parts)}. Run the same command again for the rest."
    if results.run["few_cases"]:
        yield (
            f"Too few cases for precise scores: a test set has fewer than {MIN_TEST_CLASS_COUNT} cases or controls. "
            "Go by the intervals, not by the order of the means."
        )
    controls = [model for model in results.models if results.get_model_metadata(model)["is_control"]]
    aurocs = summary["auroc"].drop(controls)
    for control in controls if len(aurocs) else ():
        if (auroc := summary.loc[control, "auroc"]) >= aurocs.max() - _CONTROL_AUROC_MARGIN:
            yield (
                f"{control}, {results.get_model_metadata(control)['description']}, scores AUROC {auroc:.3f}, against "
                f"{aurocs.max():.3f} for the best other model ({aurocs.idxmax()}). "
                "The models may see little more than the control does."
            )


def collect_warnings(results: Results) -> list[str]:
    return [*_warn_of_data(results), *_warn_of_scores(results)]
