"""The cautions that follow the verdict."""

from collections.abc import Iterator

import pandas as pd

from mehpan_ray.evaluation.group_metrics import compute_group_metrics
from mehpan_ray.evaluation.metrics import is_case
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE
from mehpan_ray.evaluation.recommendation import describe_range_edges, describe_recommendation
from mehpan_ray.evaluation.report.participants import assign_subgroups
from mehpan_ray.evaluation.result_warnings import collect_warnings
from mehpan_ray.evaluation.results import Results
from mehpan_ray.evaluation.sharing import count_patients
from mehpan_ray.evaluation.subgroups import GROUP_COLUMN_PREFIX, Group, find_miscalibrated_groups, list_group_cautions
from mehpan_ray.evaluation.thresholds import describe_missing_thresholds
from mehpan_ray.formatting import join_words
from mehpan_ray.operating_point import OperatingPoint

_MIN_CONCLUSIVE_SPLIT_COUNT = 8


def list_cautions(results: Results, point: OperatingPoint | None, operating_metrics: pd.DataFrame) -> Iterator[str]:
    yield from collect_warnings(results)
    yield from list_group_cautions(results)
    yield from _list_demographic_cautions(results)
    if not results.run.get("recommendation", {}).get("is_blind", True):
        yield describe_recommendation(results)
    if results.reference in results.run.get("range_edges", {}):
        yield f"{describe_range_edges(results)[0]} A wider range may do better."
    split_count = results.run["settings"]["splits"]
    if 1 < split_count < _MIN_CONCLUSIVE_SPLIT_COUNT and len(results.models) > 1:
        yield f"With only {split_count} splits the intervals are wide, so even a large difference may not be clear."
    missing = [model for model in results.models if model not in set(operating_metrics["model"])]
    if point and missing:
        yield describe_missing_thresholds(missing, point)


def _list_demographic_cautions(results: Results) -> Iterator[str]:
    """Test the sexes and the age bands, which every report has, as a family of their own."""
    predictions = results.predictions[results.predictions["model"] == results.reference]
    cohort_rows = pd.Index(results.cohort["patient_id"]).get_indexer(predictions["patient_id"])
    groups = [
        Group(
            column=column.lower(),
            name=name.lower(),
            patient_count=None,
            case_count=None,
            metrics=compute_group_metrics(rows),
            has_small_class=False,
        )
        for column, categories in assign_subgroups(results.cohort).items()
        if GROUP_COLUMN_PREFIX + column.lower() not in results.cohort and categories.nunique() > 1
        for name, rows in predictions.groupby(categories.array[cohort_rows], observed=True)
        if min(count_patients(rows, mask) for mask in (is_case(rows), rows["label"] == "none")) >= MIN_CELL_SIZE
    ]
    if faults := find_miscalibrated_groups(groups):
        items = [f"{group.column} {group.name} ({fault})" for group, fault in faults.items()]
        yield f"Risks are badly calibrated for {join_words(items)}."
