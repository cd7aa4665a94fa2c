"""The recommended model's results by the study's `subgroups`, and by the values of --split-by."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from mehpan_ray.evaluation.group_metrics import ESTIMATE_SCALES, GroupMetrics, compute_group_metrics
from mehpan_ray.evaluation.meta_analysis import RandomEffects, fit_random_effects
from mehpan_ray.evaluation.metrics import is_case
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE, suppress_cells, suppress_marginals
from mehpan_ray.evaluation.recommendation import select_blind_rows
from mehpan_ray.evaluation.results import Results

GROUP_COLUMN_PREFIX = "group:"  # in private/cohort.parquet
MAX_SUBGROUP_COUNT = 30  # of one column; the smallest beyond these are merged
MAX_CALIBRATED_RATIO = 1.25  # an observed ratio or a slope within this factor of 1 is never called miscalibrated
_FAMILY_ERROR_RATE = 0.05
_MAX_LISTED_GROUPS = 5
_UNKNOWN_NAME, _MERGED_NAME = "(unknown)", "(other values)"


@dataclass(frozen=True, kw_only=True)
class Group:
    """The test patients with one value of one column. A count that may not be shared is None."""

    column: str
    name: str
    patient_count: int | None
    case_count: int | None
    metrics: GroupMetrics
    has_small_class: bool  # `metrics` may not be shared


@lru_cache(maxsize=1)
def evaluate_subgroups(results: Results) -> list[Group]:
    """Return the groups of every column but that of --split-by. A value that few patients have is never named."""
    predictions = results.predictions[results.predictions["model"] == results.reference]
    groups = []
    for label in results.cohort.columns[results.cohort.columns.str.startswith(GROUP_COLUMN_PREFIX)]:
        column = label.removeprefix(GROUP_COLUMN_PREFIX)
        if column != results.run["settings"].get("split_by"):
            values = results.cohort.set_index("patient_id")[label].replace("", _UNKNOWN_NAME)
            sizes = values.loc[predictions["patient_id"].unique()].value_counts().sort_index()
            named_values = sizes[sizes >= MIN_CELL_SIZE].nlargest(MAX_SUBGROUP_COUNT).index
            names = values.where(values.isin(named_values), _MERGED_NAME)
            groups += _evaluate_column(results, column, names, predictions)
    return groups


@lru_cache(maxsize=1)
def evaluate_test_groups(results: Results) -> list[Group]:
    """Return each value that --split-by tested, scored by the model that was chosen without it."""
    if not (column := results.run["settings"].get("split_by")):
        return []
    names = results.cohort.set_index("patient_id")[GROUP_COLUMN_PREFIX + column]
    return _evaluate_column(results, column, names, select_blind_rows(results, results.predictions))


def _evaluate_column(results: Results, column: str, names: pd.Series, predictions: pd.DataFrame) -> list[Group]:
    """`names` is each patient's group, indexed by patient id in the order of `results.cohort`."""
    is_tested, case = names.index.isin(predictions["patient_id"]), is_case(results.cohort)
    rows_by_name = dict(list(predictions.groupby(names.loc[predictions["patient_id"]].to_numpy())))
    ordered_names = sorted(rows_by_name, key=lambda name: (name in (_UNKNOWN_NAME, _MERGED_NAME), name))
    memberships = [(names == name).to_numpy() for name in ordered_names]
    # The cohort's totals are published, so the untested patients are one more row, which is never shown.
    parts = [*(members & is_tested for members in memberships), ~is_tested]
    counts = np.array([[(part & case).sum(), (part & ~case).sum()] for part in parts])
    # So are its counts by sex, so a column that divides the cohort as sex does has such a row for each value.
    if pd.crosstab(names.to_numpy(), results.cohort["sex"].to_numpy()).astype(bool).sum().max() == 1:
        untested = np.array(
            [[(members & ~is_tested & mask).sum() for mask in (case, ~case)] for members in memberships]
        )
        hides_all = bool(((untested > 0) & (untested < MIN_CELL_SIZE)).any())
    else:
        hides_all = False
    hides_size, hides_cases = suppress_marginals(counts.sum(1)), suppress_cells(counts)[:, 0]
    is_control = (results.cohort["label"] == "none").to_numpy()
    return [
        Group(
            column=column,
            name=name,
            patient_count=None if hides_all or hides_size[index] else int(counts[index].sum()),
            case_count=None if hides_all or hides_cases[index] else int(counts[index, 0]),
            metrics=compute_group_metrics(rows_by_name[name]),
            has_small_class=min(counts[index, 0], (parts[index] & is_control).sum()) < MIN_CELL_SIZE,
        )
        for index, name in enumerate(ordered_names)
    ]


def summarize_groups(groups: list[Group]) -> dict[str, RandomEffects]:
    """Return the summary of each of ESTIMATE_SCALES that two or more groups define, on that estimate's scale."""
    summaries = {}
    for name in ESTIMATE_SCALES:
        estimates = np.reshape([getattr(group.metrics, name) for group in groups], (-1, 2))
        estimates = estimates[np.isfinite(estimates).all(1) & (estimates[:, 1] > 0)]
        if len(estimates) > 1:
            summaries[name] = fit_random_effects(*estimates.T)
    return summaries


def find_miscalibrated_groups(groups: list[Group]) -> dict[Group, str]:
    """Describe each group whose miscalibration is both large and significant, by Bonferroni over all the tests."""
    descriptions = {}
    for group in groups:
        metrics, threshold = group.metrics, _FAMILY_ERROR_RATE / (2 * len(groups))
        log_ratio, slope = metrics.log_observed_ratio.value, metrics.slope.value
        if group.has_small_class and group.name == _MERGED_NAME:
            continue
        if metrics.ratio_p_value < threshold and abs(log_ratio) > math.log(MAX_CALIBRATED_RATIO):
            detail = "" if group.has_small_class else f", observed/expected {math.exp(log_ratio):.2f}"
            descriptions[group] = f"too {'low' if log_ratio > 0 else 'high'}{detail}"
        elif (
            not group.has_small_class
            and metrics.slope_p_value < threshold
            and not 1 / MAX_CALIBRATED_RATIO <= slope <= MAX_CALIBRATED_RATIO
        ):
            descriptions[group] = f"too {'extreme' if slope < 1 else 'moderate'}, slope {slope:.2f}"
    return descriptions


def list_group_cautions(results: Results) -> list[str]:
    """Return the verdict's sentences on badly calibrated groups, and on metrics that vary between tested values."""
    test_groups = evaluate_test_groups(results)
    groups = [*test_groups, *evaluate_subgroups(results)]
    cautions = []
    if miscalibrated := find_miscalibrated_groups(groups):
        items = [f"{group.column} {group.name} ({text})" for group, text in miscalibrated.items()]
        remainder = f"; and {len(items) - _MAX_LISTED_GROUPS} more" if len(items) > _MAX_LISTED_GROUPS else ""
        cautions.append(
            f"Risks are badly calibrated in {len(items)} of {len(groups)} groups, allowing for their number: "
            f"{'; '.join(items[:_MAX_LISTED_GROUPS])}{remainder}."
        )
    for name, summary in summarize_groups(test_groups).items():
        if summary.heterogeneity_p_value < _FAMILY_ERROR_RATE / len(ESTIMATE_SCALES):
            scale, limits = ESTIMATE_SCALES[name], (summary.prediction_low, summary.prediction_high)
            prediction = "" if math.isnan(limits[0]) else f": expect {scale.format_interval(*limits)} in a new one"
            cautions.append(f"{scale.title} differs between the values of {test_groups[0].column}{prediction}.")
    return cautions
