"""Ranks codes, measurements and static features by their contribution to a model's scores across a cohort."""

import numpy as np
import pandas as pd

from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import MEASUREMENTS, SEX
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE
from mehpan_ray.inference.explainer import STATIC_TABLE, describe_entries
from mehpan_ray.inference.saved_models import THREAD_COUNT
from mehpan_ray.inference.values import find_typical_values, sample_patients, tabulate_values
from mehpan_ray.models.explanation import list_patient_codes
from mehpan_ray.models.predictor import Predictor

MAX_RANKED_PATIENTS = 2000
# Each contribution costs one more scoring. So every code is measured in MIN_CELL_SIZE patients, and the top in more.
_REFINED_CODE_COUNT = 50
_REFINED_PATIENT_COUNT = 200
_NUMERIC_TABLES = [MEASUREMENTS.name, STATIC_TABLE]
_COLUMNS = ["table", "code", "contribution", "share", "impact", "title", "unit", "comparison"]


def rank_codes(predictor: Predictor, histories: Histories, thread_count: int = THREAD_COUNT) -> pd.DataFrame:
    """Sort the inputs by `impact`: the standard deviation across patients of the log odds due to each.

    `contribution` is the mean among the patients who have the input or, where `comparison` names a group such as
    "above 130 mmHg", the difference between that group's mean and the other patients'.
    """
    histories = predictor.select_inputs(histories)
    typical_values = find_typical_values(histories)
    sample = sample_patients(histories, MAX_RANKED_PATIENTS)
    entries = describe_entries(predictor, sample)
    ablation = predictor.create_ablation(sample, typical_values, thread_count)
    pairs = _list_pairs(sample, ablation.compute_static_contributions())
    draw_index = pairs.groupby("entry").cumcount()

    def measure_pairs(mask: pd.Series) -> None:
        for table, rows in pairs[mask & pairs["contribution"].isna()].groupby("table"):
            patients, codes = rows["row"].to_numpy(), rows["code"].to_numpy()
            pairs.loc[rows.index, "contribution"] = ablation.compute_decreases(str(table), patients, codes)

    measure_pairs(draw_index < MIN_CELL_SIZE)
    top_entries = _summarize_pairs(pairs, entries, len(sample))["impact"].nlargest(_REFINED_CODE_COUNT).index
    measure_pairs(pairs["entry"].isin(top_entries) & (draw_index < _REFINED_PATIENT_COUNT))
    codes = _summarize_pairs(pairs, entries, len(sample)).assign(comparison="")

    values = tabulate_values(sample).set_index(["name", "row"])["value"]
    contributions = pairs.dropna().set_index(["entry", "row"])["contribution"].sort_index()
    # An input that is compared with its absence is shown that way, unless its value matters more than having it.
    is_compared = codes["name"].isin(list(typical_values)) | codes["is_driven_by_value"]
    is_compared &= codes["table"].isin(_NUMERIC_TABLES) & codes["name"].isin(values.index.unique("name"))
    for entry in codes.index[is_compared]:
        name, unit = codes.loc[entry, ["name", "unit"]]
        mean = float(f"{values[name].mean():.3g}")
        groups = contributions[entry].groupby(values[name] > mean).agg(["size", "mean"])
        if len(groups) == 2 and groups["size"].min() >= MIN_CELL_SIZE:
            codes.loc[entry, "contribution"] = groups["mean"].diff().iloc[1]
            codes.loc[entry, "comparison"] = "male" if name == SEX else f"above {mean:g} {unit}".strip()
    return codes[_COLUMNS].sort_values("impact", ascending=False, kind="stable", ignore_index=True)


def _list_pairs(histories: Histories, static_contributions: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return, in random order, a row for each patient and each of their inputs that MIN_CELL_SIZE patients have."""
    frames = []
    entry_offset = 0
    for table, events in histories.events_by_table.items():
        rows, codes, _ = list_patient_codes(events)
        frames.append(
            {"table": table, "row": rows, "code": codes, "entry": entry_offset + codes, "contribution": np.nan}
        )
        entry_offset += len(events.vocabulary)
    for entry, contribution in enumerate(static_contributions.values(), entry_offset):
        rows = np.arange(len(histories))
        frames.append({"table": STATIC_TABLE, "row": rows, "code": 0, "entry": entry, "contribution": contribution})
    pairs = pd.concat(map(pd.DataFrame, frames), ignore_index=True)
    return pairs[pairs.groupby("entry")["row"].transform("size") >= MIN_CELL_SIZE].sample(frac=1, random_state=0)


def _summarize_pairs(pairs: pd.DataFrame, entries: pd.DataFrame, patient_count: int) -> pd.DataFrame:
    groups = pairs.groupby("entry")["contribution"]
    counts, means = groups.size(), groups.mean()
    # Rounded, because the exact prevalence of a near-universal code would reveal a count below MIN_CELL_SIZE.
    prevalence = (counts.round(-1) / patient_count).where(patient_count - counts >= MIN_CELL_SIZE, 1)
    codes = entries.loc[counts.index]
    # A code counts only by being present or absent, and a numeric input by its value too.
    value_variance = groups.var(ddof=0).where(codes["table"].isin(_NUMERIC_TABLES), 0)
    presence_variance = (1 - prevalence) * means**2
    return codes.assign(
        contribution=means,
        share=prevalence,
        impact=np.sqrt(prevalence * (value_variance + presence_variance)),
        is_driven_by_value=value_variance > presence_variance,
    )
