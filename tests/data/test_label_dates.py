"""Labels tables over one population whose outcome is noise, dated with and without knowledge of it."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.data.populations import load_files
from tests.stored_runs import sweep_into

PATIENT_COUNT = 600
END_DAY = 4000
rng = np.random.default_rng(0)
ENTRY = rng.integers(0, 1000, PATIENT_COUNT)
ONSET = rng.integers(1400, END_DAY, PATIENT_COUNT)
IS_CASE = rng.random(PATIENT_COUNT) < 0.3
JITTER = rng.integers(1, 365, PATIENT_COUNT)


def build_files(case_day, control_day, *, has_outcome_codes=True):
    def build_rows(day, **columns):
        dates = np.datetime64("2008-01-01") + np.broadcast_to(day, PATIENT_COUNT)
        return pd.DataFrame({"patient_id": np.arange(PATIENT_COUNT), "date": dates, **columns})

    outcomes = build_rows(ONSET, code="I21.9")[IS_CASE & has_outcome_codes]
    diagnoses = pd.concat([build_rows(ENTRY, code="I10"), build_rows(END_DAY, code="J45"), outcomes])
    labels = build_rows(np.where(IS_CASE, case_day, control_day), label=np.where(IS_CASE, "case", "none"))
    return {
        "diagnoses.csv": diagnoses.to_csv(index=False),
        "labels.csv": labels.rename(columns={"date": "index_date"}).to_csv(index=False),
    }


@pytest.mark.parametrize(
    ("files", "evidence"),
    [
        (build_files(ONSET - 1, END_DAY), "same number of days"),
        (build_files(ONSET - 182 + JITTER % 3, ONSET - 182), "same number of days"),
        (build_files(ONSET - JITTER, END_DAY - JITTER), "earlier than the controls'"),
        (build_files(ONSET - 1, END_DAY, has_outcome_codes=False), "earlier than the controls'"),
        (build_files(ONSET - JITTER, ENTRY + 365), "later than the controls'"),
        (build_files((ONSET - 1) // 365 * 365, END_DAY // 365 * 365), "earlier than the controls'"),
    ],
    ids=["day before", "matched controls", "random lag", "no outcome codes", "controls at entry", "whole years"],
)
def test_dates_that_depend_on_the_outcome_are_retrospective(files, evidence, tmp_path):
    cohort = load_files(tmp_path, files)
    assert cohort.retrospective
    assert evidence in cohort.ingestion_report.warnings[0]


@pytest.mark.parametrize("day", [1200, ENTRY + 365, ENTRY + JITTER, 1000 + JITTER], ids=range(4))
def test_dates_from_one_rule_are_prospective(day, tmp_path):
    cohort = load_files(tmp_path, build_files(day, day))
    assert not cohort.retrospective
    assert not any("index_date" in warning for warning in cohort.ingestion_report.warnings)


@pytest.mark.usefixtures("started_jobs")
def test_sweep_marks_outputs_as_retrospective(tmp_path):
    load_files(tmp_path / "extract", build_files(ONSET - 1, END_DAY))
    run = tmp_path / "run"
    printed = sweep_into(run, ["record_length"], data=tmp_path / "extract", lag=1, trials=0, splits=1)
    assert json.loads((run / "run.json").read_text())["cohort"]["retrospective"]
    texts = [(run / name).read_text() for name in ("report.html", "private/accounting.txt")]
    assert all("depends on the outcome" in text for text in [printed, *texts])
    assert all(
        "retrospective" in (run / name).read_text().lower()
        for name in ("table.csv", "table.md", "table.tex", "figures/flow.svg")
    )
