import pytest

import mehpan_ray
from mehpan_ray.errors import UserError
from tests.data.extracts import write_extract

FILES = {
    "diagnoses.csv": """\
        patient_id,date,code,kind
        active,2019-01-01,I10,outpatient
        active,2020-12-01,E11.9,outpatient
        died,2019-01-01,I10,outpatient
        died,2020-05-01,E11.9,outpatient
        infarct,2019-01-01,I10,outpatient
        infarct,2020-11-01,I21.4,inpatient
        left,2019-01-01,I10,outpatient
        no entry,2020-12-01,E11.9,outpatient
        silent,2015-01-01,I10,outpatient
        """,
    "patients.csv": """\
        patient_id,observed_until,death_date
        active,2020-12-31,
        died,2020-06-01,2020-06-01
        left,2019-02-01,
        registered,2020-12-31,
        silent,2020-12-31,
        """,
}
PATIENT_IDS = ["active", "died", "infarct", "left", "no entry", "registered", "silent"]


@pytest.mark.parametrize(
    ("as_of", "expected"),
    [
        (None, "ok dead prior_outcome ok no_entry no_records ok"),
        ("2019-01-15", "ok ok ok ok no_records no_records stale"),
        ("2020-12-31", "ok dead prior_outcome stale no_entry no_records stale"),
        ("2026-01-01", "stale dead stale stale stale no_records stale"),
    ],
)
def test_predict_assigns_every_patient_a_status(saved_run, tmp_path, as_of, expected):
    predictions = mehpan_ray.predict_risk(saved_run.directory, write_extract(tmp_path, FILES), as_of=as_of)
    patients = predictions.patients
    statuses = expected.split()
    assert patients.patient_id.tolist() == PATIENT_IDS
    assert patients.status.tolist() == statuses
    has_score = [status in ("ok", "prior_outcome", "no_entry") for status in statuses]
    for column in ("probability", "p_cardiovascular", "p_cerebrovascular", "risk_year_1"):
        assert patients[column].notna().tolist() == has_score
    assert not patients.above_threshold[patients.probability.isna()].any()
    assert f"Scored {sum(has_score)} of 7 patients" in repr(predictions)
    for status in set(statuses) - {"ok"}:
        [note] = [note for note in predictions.notes if f"(status {status})" in note]
        assert note.startswith(f"{statuses.count(status)} ")


def test_events_and_timeline_require_a_score(saved_run, tmp_path):
    predictions = mehpan_ray.predict_risk(saved_run.directory, write_extract(tmp_path, FILES), as_of="2020-12-31")
    assert set(predictions.events().patient_id) == {"active", "infarct", "no entry"}
    assert b"active: risk" in predictions.timeline()
    with pytest.raises(UserError, match="no score to explain"):
        predictions.timeline("died")
    with pytest.raises(UserError, match="No patient has a score"):
        mehpan_ray.predict_risk(saved_run.directory, tmp_path, as_of="2026-01-01").timeline()
