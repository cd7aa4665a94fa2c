"""A study's `cohort.outcomes`, from the study file to the labels."""

import io
import json
import re
from pathlib import Path

import pytest
from rich.console import Console

from mehpan_ray.data.load import load_cohort, prepare_cohort
from mehpan_ray.data.study import open_study
from mehpan_ray.data.summary import show_ingestion_report
from mehpan_ray.data.template import write_template
from mehpan_ray.data.unlabelled import load_unlabelled
from mehpan_ray.errors import UserError
from tests.data.extracts import PLAIN, decode_cohort, get_load_error_message, write_extract
from tests.data.populations import (
    BACKGROUND_IDS,
    END,
    LAYOUTS,
    ONSET,
    get_labels,
    load_files,
    load_rows,
    make_code_rows,
    make_files,
    make_rows,
    to_csv,
)

# Not in alphabetical order, which no step may impose.
STUDY = """\
cohort:
  outcomes:
    kidney_failure: [N18.5-N18.6, "history:Z94.0"]
    heart_failure: {codes: [I50.x]}
    stroke: I60-I69
"""
OUTCOMES = ("kidney_failure", "heart_failure", "stroke")
ROWS = make_rows(
    {
        "1": [(ONSET, "N18.6")],
        "2": [(ONSET, "I50.9")],
        "3": [(ONSET, "I63.9")],
        "4": [(ONSET, "I21.9"), (END, "J45")],  # a default outcome
        "5": [(ONSET, "I63.9"), (ONSET, "I50.9")],
        "6": [(ONSET, "I63.9"), (END, "N18.5")],
        "7": [("2010-06-01", "I50.9"), (END, "J45")],
        "8": [(ONSET, "Z94.0"), (END, "J45")],
        "9": [(ONSET, "I69.3"), (END, "J45")],
        "10": [("2010-06-01", "I25.2"), (END, "J45")],  # a default outcome's history code
    }
)
CASE_LABELS = {"1": "kidney_failure", "2": "heart_failure", "3": "stroke", "5": "heart_failure", "6": "stroke"}
EXPECTED_LABELS = CASE_LABELS | {"4": "none", "8": "censored", "9": "censored", "10": "none"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_named_outcomes_replace_defaults(layout, tmp_path):
    cohort = load_files(tmp_path, make_files(layout, ROWS), STUDY)
    assert cohort.schema.outcomes == OUTCOMES
    assert get_labels(cohort) == EXPECTED_LABELS


@pytest.mark.parametrize("outcome_count", [1, 8])
def test_outcome_count_limits_are_accepted(outcome_count, tmp_path):
    code_sets = {f"outcome_{index}": [f"K5{index}.x"] for index in range(outcome_count)}
    rows = [*make_code_rows({str(index): f"K5{index}.1" for index in range(8)}), ("8", "2010-01-01", "I10")]
    cohort = load_rows(tmp_path, [*rows, ("8", ONSET, "J45")], json.dumps({"cohort": {"outcomes": code_sets}}))
    expected = {str(index): f"outcome_{index}" if index < outcome_count else "none" for index in range(8)}
    assert get_labels(cohort) == expected | {"8": "censored"}
    assert f"has {outcome_count} cases" in cohort.ingestion_report.sample_size_error


def test_case_control_uses_named_outcomes(tmp_path):
    labels = {
        patient: row[0]
        for patient, row in decode_cohort(load_rows(tmp_path, ROWS, STUDY + "  design: case_control")).items()
    }
    assert {patient: label for patient, label in labels.items() if label != "none"} == CASE_LABELS | {
        "7": "heart_failure"
    }


def test_death_cause_and_empty_outcome_are_reported(tmp_path):
    files = make_files("tables", make_rows({"1": [(ONSET, "J45")], "2": [(ONSET, "J45")]}))
    files["patients.csv"] = to_csv("patient_id,death_date,death_cause", [("1", ONSET, "I50.0"), ("2", ONSET, "I21.9")])
    cohort = load_files(tmp_path, files, STUDY)
    assert get_labels(cohort) == {"1": "heart_failure", "2": "none"}
    assert cohort.ingestion_report.case_codes == {
        "kidney_failure": {},
        "heart_failure": {"I500 (cause of death)": 1},
        "stroke": {},
    }
    output = io.StringIO()
    show_ingestion_report(cohort, Console(file=output, width=200))
    assert "41 none, 0 kidney_failure, 1 heart_failure, 0 stroke, 0 censored" in output.getvalue()
    assert "The stroke outcome matches no diagnosis" in output.getvalue()


def test_outcome_named_entry_does_not_replace_entry_set(tmp_path):
    cohort = load_rows(tmp_path, make_code_rows({"1": "I50.9"}), "cohort: {outcomes: {entry: I50.x}}")
    assert get_labels(cohort) == {"1": "entry"}


def test_overlapping_concept_set_does_not_override_earlier_outcome(tmp_path):
    rows = [(*row, 4329847 if row[2].startswith("I21") else 0) for row in make_code_rows({"1": "I21.0", "2": "I21.4"})]
    header = "person_id,condition_start_date,condition_source_value,condition_concept_id"
    study = "cohort: {outcomes: {stemi: I21.0-I21.3, infarction: 'omop:4329847'}}"
    cohort = load_files(tmp_path, {"condition_occurrence.csv": to_csv(header, rows)}, study)
    assert get_labels(cohort) == {"1": "stemi", "2": "infarction"}


def test_labels_table_accepts_outcome_names(tmp_path):
    labels = {"1": "Heart Failure", "2": "case", "3": "3", "4": "case", "5": "kidney_failure", "6": "none"}
    files = make_files("tables", ROWS) | {
        "labels.csv": to_csv("patient_id,label,index_date", [(*row, "2011-01-01") for row in labels.items()])
    }
    cohort = load_files(tmp_path, files, STUDY + "maps: {label: {3: stroke}}")
    expected = ["heart_failure", "heart_failure", "stroke", "kidney_failure", "kidney_failure", "none"]
    assert [row[0] for row in decode_cohort(cohort).values()] == expected

    # An external extract maps its labels to the saved study's outcomes.
    write_extract(tmp_path, {}, "maps: {label: {3: stroke}}")
    assert load_cohort(tmp_path, saved_study=cohort.study).fingerprint == cohort.fingerprint
    assert "none, cardiovascular, cerebrovascular, case; got 'stroke'" in get_load_error_message(tmp_path)
    assert "none, kidney_failure, heart_failure, stroke, case" in get_load_error_message(
        write_extract(tmp_path, {}, STUDY)
    )


def test_saved_study_and_cache_restore_outcomes(tmp_path):
    extract = write_extract(tmp_path / "extract", make_files("tables", ROWS), STUDY)
    cohort = prepare_cohort(extract, cache=tmp_path / "cache")
    cached = prepare_cohort(extract, cache=tmp_path / "cache")
    assert cached.from_cache
    assert cached.schema == cohort.schema
    write_extract(extract, {}, STUDY.replace("stroke", "brain"))
    assert prepare_cohort(extract, cache=tmp_path / "cache").schema.outcomes[-1] == "brain"

    saved_study = json.loads(json.dumps(cohort.study))
    write_extract(extract, {}, "cohort: {cardiovascular: [J45]}")
    assert get_labels(load_cohort(extract, saved_study=saved_study)) == EXPECTED_LABELS
    scored = load_unlabelled(extract, saved_study)
    assert set(scored.patient_id[~scored.has_outcome]) == {*BACKGROUND_IDS, "4", "10"}


def test_default_study_saves_no_outcomes_key(tmp_path):
    rules = open_study(write_extract(tmp_path, {}, "cohort: {cerebrovascular: I63.x, outcomes: }")).cohort
    assert rules.outcome_code_sets == {"cardiovascular": ["cardiovascular"], "cerebrovascular": ["I63.x"]}
    assert "outcomes" not in rules.model_dump()


def test_template_outcomes_are_valid(tmp_path):
    path = write_template(write_extract(tmp_path, PLAIN), tmp_path)
    path.write_text(re.sub(r"(?m)^  # (outcomes:|  )", r"  \1", path.read_text()))
    assert list(open_study(path).cohort.outcome_code_sets) == ["heart_failure", "stroke"]


def test_documented_outcomes_are_valid(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "cohort.md").read_text()
    study = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    assert get_labels(load_rows(tmp_path, ROWS, study)).items() >= CASE_LABELS.items()


def test_malformed_item_error_names_outcome(tmp_path):
    message = get_load_error_message(write_extract(tmp_path, PLAIN, "cohort: {outcomes: {stroke: [I6O]}}"))
    assert message.startswith("cohort.outcomes.stroke: 'I6O'")


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ("{}", "1 to 8 outcomes; got 0"),
        (json.dumps(dict.fromkeys("abcdefghi", "I50.x")), "1 to 8 outcomes; got 9"),
        ("[stroke]", "map each name to a code set"),
        ("{a: I50.x, a: I63.x}", "a is given twice"),
        *((f"{{{name}: I50.x}}", "lower-case letter") for name in ("Stroke", "1st", "a-b", "null", "é", "x" * 41)),
        *((f"{{{name}: I50.x}}", "collides with the label") for name in ("none", "censored", "case", "unknown")),
        ("{a_b: I50.x, ab: I63.x}", "'ab' collides with the label 'a_b'"),
        *((f"{{{name}: I50.x}}", f"column auroc_{name}") for name in ("which", "year_1", "low", "year_12_sd")),
        ("{x_high: I50.x, x: I63.x}", "column auroc_x_high"),
        ("{x: }", "cohort.outcomes.x: give a code set"),
        ("{x: {}}", "cohort.outcomes.x: give a code set"),
        ("{x: any}", "cohort.outcomes.x: 'any' is not a code"),
        ("{x: {codes: I50.x, kind: [inpatient]}}", "min_count, within_days; got 'kind'"),
        ("{x: I50.x}, cerebrovascular: I63.x", "`cerebrovascular` cannot be given with it"),
    ],
)
def test_invalid_outcomes_are_refused(outcomes, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        open_study(write_extract(tmp_path, {}, f"cohort: {{outcomes: {outcomes}}}"))
