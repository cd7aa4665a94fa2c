import numpy as np
import pandas as pd
import pytest

import mehpan_ray
from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.inference.baseline_codes import find_baseline_codes
from tests.stored_runs import NEW_PATIENTS, extract_released_run


def create_events(histories):
    codes = [history.split() for history in histories]
    vocabulary, code = np.unique(np.concatenate(codes), return_inverse=True)
    offsets = np.cumsum([0, *map(len, codes)])
    zeros = np.zeros(len(code), int)
    return Events(offsets=offsets, code=code, kind=zeros, days=zeros, duration=zeros, vocabulary=vocabulary)


@pytest.mark.parametrize(
    ("entry", "histories", "expected"),
    [
        ("hypertension", ["I10 I10 E119", "I10 I119", "I10"], ["I10"]),
        ("hypertension", ["I10 E119", "I10 I10", "I10 I119", "4019", "59621000 J45"], ["4019", "59621000", "I10"]),
        ("hypertension", ["I10", "E119", "J45"], []),
        ("V58.61, read:G20..", ["v5861 I10", "#G20.."], ["#G20..", "v5861"]),
        ("any", ["I10 Z000", "E119 Z000"], ["Z000"]),
    ],
)
def test_find_baseline_codes_returns_universal_and_entry_codes(entry, histories, expected):
    medications = create_events([f"COMMON RARE{index}" for index in range(len(histories))])
    histories = Histories(diagnoses=create_events(histories), medications=medications)
    actual = find_baseline_codes(histories, {"cohort": {"entry": entry}})
    assert actual == {"diagnoses": expected, "medications": ["COMMON"]}


@pytest.mark.parametrize("is_released_run", [False, True])
def test_events_gives_entry_code_zero_contribution(saved_run, tmp_path, is_released_run):
    run = extract_released_run(tmp_path) if is_released_run else saved_run.directory
    events = mehpan_ray.predict_risk(run, NEW_PATIENTS).events("P0000001")
    contributions = events.contribution.abs().groupby(events.code).sum()
    assert contributions["I10"] == 0
    assert (contributions.drop("I10") > 0).mean() > 0.2


def test_codes_table_omits_entry_code(upgraded_run_template, tmp_path):
    released = pd.read_parquet(extract_released_run(tmp_path) / "codes.parquet")
    assert set(released.code) - set(mehpan_ray.load_results(upgraded_run_template).codes.code) == {"I10"}
