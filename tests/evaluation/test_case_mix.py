import numpy as np
import pandas as pd
import pytest

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.data.schema import Schema
from mehpan_ray.evaluation import case_mix
from mehpan_ray.evaluation.case_mix import compare_case_mix, summarize_histories, summarize_patients

SCHEMA = Schema(outcomes=("stroke",), horizon_days=365)


def build_patients(label_counts, sex_counts, age):
    labels = np.repeat(["none", "stroke", "censored"], label_counts)
    sexes = np.repeat(["female", "male", "unknown"], sex_counts)
    ages = age + np.resize([-10.0, 10.0], len(labels))
    return pd.DataFrame({"label": labels, "sex": sexes, "age": ages, "diagnoses": 2, "medications": 0})


def compare_patients(*frames):
    return compare_case_mix(*(summarize_patients(frame, SCHEMA) for frame in frames)).set_index("characteristic")


def test_standardized_differences_match_a_worked_case():
    table = compare_patients(build_patients([90, 10, 0], [50, 50, 0], 60), build_patients([70, 30, 0], [20, 80, 0], 65))
    assert table["standardized_difference"].to_dict() == pytest.approx(
        {
            "Outcome within the horizon": 0.2 / ((0.09 + 0.21) / 2) ** 0.5,
            "Age, years": 5 / (100 * 100 / 99) ** 0.5,
            "Female": -0.3 / ((0.25 + 0.16) / 2) ** 0.5,
            "Number of diagnoses": 0,
        }
    )


def test_small_counts_and_their_complements_are_masked():
    table = compare_patients(
        build_patients([60, 20, 20], [40, 60, 0], 60), build_patients([77, 20, 3], [30, 68, 2], 60)
    )
    masked = table[table["validation_is_masked"]]
    assert masked.index.tolist() == ["Outcome within the horizon", "Lost to follow-up", "Female", "Sex unknown"]
    assert masked[["validation_mean", "validation_sd", "standardized_difference"]].isna().all(axis=None)
    assert not table["development_is_masked"].any()


def test_measurements_match_pandas_and_rare_ones_are_not_named(monkeypatch):
    monkeypatch.setattr(case_mix, "_BLOCK_EVENT_COUNT", 100)
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"patient": np.sort(random.integers(0, 200, 500)), "code": random.integers(0, 2, 500)})
    rows["value"] = np.where(random.random(500) < 0.2, np.nan, random.normal(100, 15, 500)).astype(np.float32)
    rows.loc[:2, "code"] = 2

    def summarize_rows(vocabulary):
        events = Events(
            offsets=np.searchsorted(rows["patient"], np.arange(201)),
            code=rows["code"].to_numpy(),
            value=rows["value"].to_numpy(),
            vocabulary=np.array(vocabulary),
            **dict.fromkeys(["kind", "days", "duration"], np.zeros(500, int)),
        )
        return summarize_histories(Histories(measurements=events), np.arange(200))

    summaries = summarize_rows(["ldl|mg/dL", "sbp", "rare"]), summarize_rows(["ldl|mmol/L", "sbp", "rare"])
    table = compare_case_mix(*summaries).set_index("characteristic")
    latest = rows[rows["code"] == 1].groupby("patient")["value"].last()
    assert table.loc["sbp: measured", "validation_mean"] == len(latest) / 200
    actual = table.loc["sbp: latest value", ["validation_mean", "validation_sd"]].tolist()
    assert actual == pytest.approx([latest.mean(), latest.std()])
    assert table.loc["ldl in mg/dL: measured", "validation_mean"] == 0
    assert table.loc["ldl in mmol/L: measured", "development_mean"] == 0
    assert not table.index.str.contains("rare").any()
