"""A run saved by 0.1.0 gets the inputs that its models learned. The expected tokens are that release's."""

import pandas as pd

from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.unlabelled import load_unlabelled
from tests.data.extracts import decode_events, write_extract
from tests.data.populations import END, ONSET, get_labels, make_rows, to_csv

SAVED_STUDY = {
    "cohort": {"entry": ["hypertension"], "cardiovascular": ["cardiovascular", "I60\u201169", "E11"]},
    "codes": {"diagnosis_prefix": None, "medication_prefix": None},
    "max_events": 10**12,
}


def get_tokens(directory, study=SAVED_STUDY):
    scored = load_unlabelled(directory, study)
    return [[row[1] for row in decode_events(table, 0, scored.as_of[0])] for table in scored.histories.tables]


def test_tokens_are_whole_cells(tmp_path):
    cells = ["V58.61", "E849.0", "E11.9;I21.9", "I10.90 A", "4019.0", "41.01", "I10X", "1.57E+16", "4109", "88"]
    rows = [("1", f"2010-01-{day:02}", cell) for day, cell in enumerate(cells, 1)] + [("1", "2099-01-01", "J45")]
    files = {
        "diagnoses.csv": to_csv("patient_id,date,code", rows),
        "medications.csv": "patient_id,date,code\n1,2010-01-01,7.0",
    }
    assert get_tokens(write_extract(tmp_path, files)) == [
        ["V5861", "E8490", "E119;I219", "I1090 A", "40190", "04101", "I10X", "157E+16", "4109", "88", "J45"],
        ["70"],
    ]
    shortened, _ = get_tokens(tmp_path, SAVED_STUDY | {"codes": {"diagnosis_prefix": 3}})
    assert shortened[:5] == ["V58", "E84", "E11", "I1090 A", "401"]


def test_meds_events_are_those_of_the_release(tmp_path):
    codes = ["SNOMED//59621000//start", "SNOMED/80146002", "MIMIC_IV_Drug/Senna", "SNOMED/419620001"]
    times = pd.date_range("2010-01-01", periods=len(codes))
    pd.DataFrame({"subject_id": 1, "time": times, "code": codes, "table": "procedure"}).to_parquet(
        tmp_path / "0.parquet"
    )
    assert get_tokens(tmp_path) == [["59621000//START", "80146002", "419620001"], []]


def test_validation_has_old_tokens_and_current_labels(tmp_path):
    records = {"1": [("2010-02-01", "V58.61"), (ONSET, "J45;I63.9")], "2": [("2010-02-01", "Z86.73"), (END, "J45")]}
    cohort = load_cohort(
        write_extract(tmp_path, {"diagnoses.csv": to_csv("patient_id,date,code", make_rows(records))}),
        saved_study=SAVED_STUDY,
    )
    assert get_labels(cohort) == {"1": "cerebrovascular"}
    assert cohort.histories["diagnoses"].vocabulary.tolist() == ["I10", "V5861"]
    assert (cohort.study["input_revision"], cohort.study["label_revision"]) == (1, 2)
