"""Sentences on how a run chose its recommended model, and on the searches whose ranges may be too narrow."""

import pandas as pd

from mehpan_ray.evaluation.results import Results


def list_selected_models(results: Results) -> list[str]:
    """Return, for each split, the model that was chosen without its test patients."""
    models_by_split = results.run.get("recommendation", {}).get("models_by_split")
    return models_by_split or [results.reference] * results.run["settings"]["splits"]


def select_blind_rows(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `table` whose `model` is the one chosen for their `split`."""
    return table[table["model"] == table["split"].map(dict(enumerate(list_selected_models(results))))]


def describe_recommendation(results: Results) -> str:
    """Return an empty string if the run compared no models on folds."""
    if not (recommendation := results.run.get("recommendation")):
        return ""
    title, models_by_split = results.get_title(results.reference), recommendation["models_by_split"]
    folds = "one fold" if recommendation["fold_count"] == 1 else f"{recommendation['fold_count']} folds"
    rule = f"the highest mean AUROC on {folds} of {{}}, or a simpler model that ties with it"
    if recommendation["has_pretraining_prior"]:
        rule += ", with a prior in favour of a pre-trained model that matters when cases are few"
    if not models_by_split:
        patients = "the earlier patients" if results.run["settings"]["validation"] == "temporal" else "the tuning pool"
        text = f"{title} was chosen without any test patient, by {rule.format(patients)}."
        if (best_model := recommendation["best_model"]) != results.reference:
            text += f" {results.get_title(best_model)} scored higher there, but not clearly."
        return text
    text = f"Each split chose a model without its test patients, by {rule.format('its other patients')}."
    if recommendation["is_blind"]:
        return f"{text} All chose {title}."
    auroc = select_blind_rows(results, results.splits)["auroc"].mean()
    return (
        f"{text} {title} is recommended because {models_by_split.count(results.reference)} of {len(models_by_split)} "
        "chose it. That count depends on test patients, so its own row may be optimistic: the mean test AUROC of each "
        f"split's own choice is {auroc:.3f}."
    )


def describe_range_edges(results: Results) -> list[str]:
    """Return a sentence for each model whose best trial is at the edge of a range, the recommended model's first."""
    range_edges = results.run.get("range_edges", {})
    sentences = []
    for model in sorted(range_edges, key=lambda model: model != results.reference):
        parameters = results.run["parameters"][model]
        ends = [f"{name} {parameters[name]:.3g} ({end} end)" for name, end in range_edges[model].items()]
        sentences.append(f"The best trial of {model} is at the edge of its range: {', '.join(ends)}.")
    return sentences
