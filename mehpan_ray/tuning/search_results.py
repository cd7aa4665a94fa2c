"""What the results files say about the searches and the recommendation."""

from collections.abc import Collection
from statistics import fmean
from typing import Any

import pandas as pd

from mehpan_ray.data.cohort.splits import POOL
from mehpan_ray.tuning.recommendation import Comparison, ModelScore
from mehpan_ray.tuning.schedule import Schedule

CURVE_COLUMNS = ["model", "part", "trial", "inner_fold", "epoch", "loss"]


def build_curve_table(schedule: Schedule) -> pd.DataFrame:
    """Return the validation log loss after each epoch of each trial and fit. A fit has no `trial`."""
    results = [result for search in schedule.searches.values() for result in search.results]
    results += filter(None, (schedule.get_fit_result(*key) for key in sorted(schedule.fit_jobs)))
    rows = [
        (result.job.model, result.job.part, result.job.trial, inner_fold, epoch, loss)
        for result in results
        for inner_fold, curve in enumerate(result.curves)
        for epoch, loss in enumerate(curve, 1)
    ]
    return pd.DataFrame(rows, columns=CURVE_COLUMNS).astype({"trial": "Int64"})


def build_search_metadata(schedule: Schedule, models: Collection[str]) -> dict[str, Any]:
    """Return run.json's entries for the searches of `models`, which are those that have a final fit."""
    searches = {model: schedule.get_final_search(model) for model in models}
    metadata = {
        "search_scores": {model: schedule.get_search_score(model) for model in models},
        "recommended_model": schedule.recommend_model(models),
        "importance": {model: values for model, search in searches.items() if (values := search.compute_importance())},
        "range_edges": {model: edges for model, search in searches.items() if (edges := search.find_range_edges())},
    }
    if comparisons := schedule.compare_models(models):
        fold_count = max(map(len, schedule.splits.comparisons.values()))
        metadata["recommendation"] = {"fold_count": fold_count, **_summarize_comparisons(comparisons)}
    return metadata


def _summarize_comparisons(comparisons: dict[str, Comparison]) -> dict[str, Any]:
    """Without a pool, each split has its own comparison, and the scores are the means over those."""
    selected_models = [comparison.selected_model for comparison in comparisons.values()]
    mean = Comparison(
        {
            model: ModelScore(*map(fmean, zip(*(each.scores[model] for each in comparisons.values()), strict=True)))
            for model in next(iter(comparisons.values())).scores
        }
    )
    return {
        "is_blind": len(set(selected_models)) == 1,
        "models_by_split": None if POOL in comparisons else selected_models,
        "best_model": mean.best_model,
        "has_pretraining_prior": any(comparison.pretrained_models for comparison in comparisons.values()),
        "scores": {model: score._asdict() for model, score in mean.scores.items()},
    }
