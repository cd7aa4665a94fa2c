"""Each layout on a small extract like the public samples, and the example study files on those samples."""

import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.unlabelled import load_unlabelled
from tests.data.extracts import EXPECTED, PLAIN, decode_cohort, get_load_error_message, write_extract

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
SHORT_STUDY = "cohort: {index: 10, horizon_days: 100}\n"
INT64_ID = "-9223372036854775807"


def test_omop_layout_reads_all_tables(tmp_path):
    files = {
        "CONDITION_OCCURRENCE.csv": f"""\
            person_id,condition_concept_id,condition_start_date,condition_source_value,visit_occurrence_id
            {INT64_ID},999,2201-01-01,4019   ,{INT64_ID}
            {INT64_ID},0,2201-01-02,SR (Sinus Rhythm),2
            {INT64_ID},432867,2201-01-03,,3
            {INT64_ID},381316,2201-02-01,LOCAL-7,
            -9223372036854775806,316866,2201-01-01,38341003,
            """,
        "DRUG_EXPOSURE.csv": f"""\
            person_id,drug_concept_id,drug_exposure_start_date,drug_exposure_end_date,days_supply,\
            route_concept_id,drug_source_value
            {INT64_ID},0,2201-01-01,2201-01-01,,0,230690007
            {INT64_ID},11,2201-01-01,2201-01-04,,0,x
            {INT64_ID},11,2201-01-02,2201-01-02,5,4171047,x
            {INT64_ID},12,2201-01-09,2201-12-31,356,0,x
            """,
        "VISIT_OCCURRENCE.csv": f"visit_occurrence_id,visit_concept_id\n{INT64_ID},262\n2,8870\n3,38004207",
        "CONCEPT.csv": 'concept_id\tconcept_name\n11\tramipril Tablet\n13\t"Gauze 2 inch\n12\tinsulin Injection',
        "PERSON.csv": f"person_id,gender_concept_id,year_of_birth\n{INT64_ID},8532,2150",
        "OBSERVATION_PERIOD.csv": "person_id,observation_period_end_date\n"
        f"{INT64_ID},2201-01-05\n{INT64_ID},2201-12-31\n"
        "-9223372036854775806,2201-03-01",
        "DEATH.csv": "person_id,death_date\n-9223372036854775806,2201-03-01",
    }
    cohort = load_cohort(write_extract(tmp_path, files, SHORT_STUDY))
    assert decode_cohort(cohort) == {
        "-9223372036854775806": ("none", [("2201-01-01", "38341003", "unknown")], []),
        INT64_ID: (
            "cerebrovascular",
            [
                ("2201-01-01", "4019", "inpatient"),
                ("2201-01-02", "SR (SINUS RHYTHM)", "emergency"),
                ("2201-01-03", "432867", "outpatient"),
            ],
            [
                ("2201-01-01", "11", "pill", 3),
                ("2201-01-02", "11", "infusion", 5),
                ("2201-01-09", "12", "injection", 2),
            ],
        ),
    }
    assert cohort.ingestion_report.tables["medications"]["drug concept 0"] == 1
    assert (cohort.sex[1], int(cohort.age[1])) == ("female", 50)


def test_omop_with_required_columns_only(tmp_path):
    files = {
        "condition_occurrence.csv": "person_id,condition_concept_id,condition_start_date\n"
        "1,320128,2010-01-01\n1,4329847,2010-04-21",
        "drug_exposure.csv": "person_id,drug_concept_id,drug_exposure_start_date,drug_exposure_end_date",
    }
    expected = {"1": ("cardiovascular", [("2010-01-01", "320128", "unknown")], [])}
    assert decode_cohort(load_cohort(write_extract(tmp_path, files, SHORT_STUDY))) == expected


MIMIC_4 = {
    "hosp/diagnoses_icd": "subject_id,hadm_id,icd_code,icd_version\n1,10,4019,9\n1,11,I214,10\n1,12,E119,10",
    "hosp/prescriptions": "subject_id,hadm_id,starttime,stoptime,drug,route\n",
    "hosp/patients": "subject_id,gender,anchor_age,anchor_year,dod\n1,F,60,2200,",
}
MIMIC_3 = {
    "DIAGNOSES_ICD": '"ROW_ID","SUBJECT_ID","HADM_ID","ICD9_CODE"\n1,1,10,"4019"\n2,1,11,"41071"\n3,1,12,"25000"',
    "PRESCRIPTIONS": "SUBJECT_ID,HADM_ID,STARTDATE,ENDDATE,DRUG,ROUTE\n",
    "PATIENTS": "SUBJECT_ID,GENDER,DOB,DOD\n1,F,2140-07-01 00:00:00,",
}


@pytest.mark.parametrize("tables", [MIMIC_3, MIMIC_4], ids=["III", "IV"])
def test_mimic_dates_diagnoses_at_discharge(tables, tmp_path):
    drugs = "1,10,2201-01-02 12:00:00,2201-01-01 10:00:00,Heparin,SC\n1,10,2201-01-03 12:00:00,,Nicotine Patch,"
    admissions = """subject_id,hadm_id,admittime,dischtime
1,10,2201-01-01 14:00:00,2201-01-05 10:00:00
1,11,2201-01-14 14:00:00,2201-01-16 10:00:00
1,12,2201-06-01 14:00:00,2201-06-02 10:00:00"""
    files = {
        f"{name}.csv.gz": gzip.compress((text + drugs if text.endswith("\n") else text).encode())
        for name, text in (tables | {"admissions": admissions}).items()
    }
    cohort = load_cohort(write_extract(tmp_path, files, SHORT_STUDY))
    medications = [("2201-01-02", "HEPARIN", "injection", 0), ("2201-01-03", "NICOTINE PATCH", "other", 2)]
    assert decode_cohort(cohort) == {"1": ("cardiovascular", [("2201-01-05", "4019", "inpatient")], medications)}
    assert int(cohort.age[0]) == 60
    assert "stop before they start" in cohort.ingestion_report.list_notes()[0]


MEDS = [
    (None, "GENDER//F"),
    ("1950-01-01 00:00", "MEDS_BIRTH"),
    ("2010-01-01 09:00", "MEDICATION//START//Heparin Injection"),
    ("2010-01-02 09:00", "MEDICATION//Senna//Not Given"),
    ("2010-01-03 09:00", "MEDICATION//STOP//Heparin Injection"),
    ("2010-01-05 10:00", "DIAGNOSIS//ICD//9//4019"),
    ("2010-01-05 10:00", "HOSPITAL_DISCHARGE//HOME"),
    ("2010-01-05 18:00", "RxNorm/197361"),
    ("2010-01-05 18:00", "SNOMED/410429000"),
    (None, "DIAGNOSIS//ICD//9//496"),
    ("2010-03-01 10:00", "ICD10CM/I63.9"),
    ("2011-01-01 10:00", "TRANSFER_TO//ED"),
]


def write_meds_events(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    times, codes = zip(*MEDS, strict=True)
    pd.DataFrame({"subject_id": 7, "time": pd.to_datetime(list(times)), "code": codes, "value": 1.0}).to_parquet(path)


def test_meds_as_one_file(tmp_path):
    write_meds_events(tmp_path / "events.parquet")
    cohort = load_cohort(write_extract(tmp_path, {"LICENSE.txt": "Free."}, SHORT_STUDY))
    assert decode_cohort(cohort)["7"] == (
        "cerebrovascular",
        [("2010-01-05", "4019", "inpatient"), ("2010-01-05", "410429000", "unknown")],
        [("2010-01-01", "HEPARIN INJECTION", "injection", 2), ("2010-01-05", "197361", "unknown", 0)],
    )
    assert (cohort.sex[0], int(cohort.age[0])) == ("female", 60)
    assert list(cohort.ingestion_report.files["data"].values()) == [len(MEDS), 1]
    assert load_unlabelled(tmp_path / "events.parquet", cohort.study).has_outcome.all()


def test_meds_history_ends_at_prediction_time(tmp_path):
    write_meds_events(tmp_path / "data" / "train" / "0.parquet")
    write_extract(tmp_path, {"metadata/dataset.json": "{}", "labels/.keep": ""})
    times = pd.to_datetime(["2010-02-01 00:00", "2010-01-05 10:00"])
    labels = pd.DataFrame({"subject_id": 7, "prediction_time": times, "boolean_value": [False, True]})
    labels.to_parquet(tmp_path / "labels" / "0.parquet")
    assert decode_cohort(load_cohort(tmp_path))["7"] == (
        "cerebrovascular",
        [("2010-01-05", "4019", "inpatient")],
        [("2010-01-01", "HEPARIN INJECTION", "injection", 2)],
    )


CONDITIONS = "START,STOP,PATIENT,ENCOUNTER,CODE\n2010-01-01,,a,e1,59621000\n2010-01-02,,a,,41001\n2011-01-01,,a,,1"
MEDICATION_ROW = "2010-01-01T23:38:03Z,,a,308192,Amoxicillin 500 MG Oral Tablet"


def test_synthea_layout_reads_all_tables(tmp_path):
    files = {
        "conditions.csv": CONDITIONS,
        "medications.csv": f"START,STOP,PATIENT,CODE,DESCRIPTION\n{MEDICATION_ROW}",
        "encounters.csv": "Id,START,PATIENT,ENCOUNTERCLASS\ne1,2010-01-01T07:13:55Z,a,wellness\ne2,2012-01-01,a,snf",
        "patients.csv": "Id,BIRTHDATE,DEATHDATE,GENDER\na,1950-01-01,,M",
    }
    assert decode_cohort(load_cohort(write_extract(tmp_path, files, SHORT_STUDY)))["a"] == (
        "none",
        [("2010-01-01", "59621000", "outpatient"), ("2010-01-02", "41001", "unknown")],
        [("2010-01-01", "308192", "pill", 10)],
    )


def set_up_example(name, directory, extract=None):
    shutil.copytree(EXAMPLES, directory, dirs_exist_ok=True)
    if extract:
        write_extract(directory / name, extract)
    elif samples := os.environ.get("MEHPAN_SAMPLE_DATA"):
        (directory / name).symlink_to(Path(samples).resolve() / name)
    else:
        pytest.skip("MEHPAN_SAMPLE_DATA is not set")
    return directory / f"{name}.yaml"


def test_synthea_with_renamed_headers_and_bad_dates(tmp_path):
    files = {
        "conditions.csv": CONDITIONS + "\n2024-12-30,,a,,1",
        "medications.csv": "med_start_date,med_stop_date,med_pat_id,med_code,med_description,med_days_supply\n"
        + MEDICATION_ROW.replace(",,", ",2010-01-08,")
        + ",99",
        "patients.csv": "pat_id,birth_date,death_date,gender\na,1950-01-01,,M\nb,BAD_DATA,,F",
    }
    cohort = load_cohort(set_up_example("synthea_2018_mn_5k", tmp_path, files))
    assert decode_cohort(cohort)["a"][2] == [("2010-01-01", "308192", "pill", 7)]
    assert cohort.ingestion_report.files["patients"] == {"read": 2, "unreadable date or number": 1}


def test_custom_layout_reads_wide_claims(tmp_path):
    header = "DESYNPUF_ID,CLM_FROM_DT,CLM_THRU_DT,ICD9_DGNS_CD_1,ICD9_DGNS_CD_2\r\n"
    files = {
        "a_Carrier_Claims_A.csv": header + "0A,,20080105,4019,V5861\r\n0A,20100101,20100101,7245,\r\n",
        "a_Carrier_Claims_B.csv": header,
        "a_Outpatient_Claims_A.csv": header + "0A,,,4280,\r\n",
        "a_Inpatient_Claims_A.csv": header + "0A,20080401,20080410,7802,41401\r\n",
        "a_Prescription_Drug_Events_A.csv": "DESYNPUF_ID,SRVC_DT,PROD_SRVC_ID,DAYS_SUPLY_NUM\r\n0A,20080103,00247,20",
        "a_Beneficiary_Summary_A.csv": "DESYNPUF_ID,BENE_BIRTH_DT,BENE_SEX_IDENT_CD\r\n0A,19230501,2\r\n",
    }
    cohort = load_cohort(
        set_up_example("synpuf_raw_500", tmp_path, {name: text.encode() for name, text in files.items()})
    )
    assert decode_cohort(cohort)["0A"] == (
        "cardiovascular",
        [("2008-01-05", "4019", "outpatient"), ("2008-01-05", "v5861", "outpatient")],
        [("2008-01-03", "00247", "unknown", 20)],
    )
    assert cohort.ingestion_report.tables["diagnoses"]["no date"] == 1


def test_custom_layout_opens_files_and_hides_rows_in_errors(tmp_path):
    script = "".join(
        f"CREATE VIEW {Path(name).stem} AS FROM read_csv('{name}', types = {{patient_id: 'TEXT'}});" for name in PLAIN
    )
    write_extract(tmp_path, PLAIN | {"custom.sql": script}, "format: custom.sql")
    assert decode_cohort(load_cohort(tmp_path, cache=tmp_path / "cache")) == EXPECTED
    assert not load_cohort(tmp_path, cache=tmp_path / "cache").from_cache
    failing = script.replace("AS FROM", "AS SELECT *, patient_id::DATE AS stop FROM")
    message = get_load_error_message(write_extract(tmp_path, {"custom.sql": failing}))
    assert "custom.sql failed on the data" in message
    assert "712" not in message
    assert "90210" not in message
    assert "must define the view diagnoses" in get_load_error_message(
        write_extract(tmp_path, {"custom.sql": "SELECT 1"})
    )
    assert "syntax error" in get_load_error_message(write_extract(tmp_path, {"custom.sql": "CRATE VIEW"}))


@pytest.mark.parametrize(
    ("name", "cohort", "counts"),
    [
        ("synthea_omop_1k", "{}", [299, 267, 0, 0, 264, 3]),
        ("synthea_omop_1k", "{index: 1999-01-01, horizon_days: 6940}", [299, 170, 6, 21, 127, 16]),
        ("synthea_omop_1k", None, [1097, 497, 19, 34, 385, 59]),
        ("synpuf_raw_500", None, [379, 156, 61, 18, 54, 23]),
        ("nhanes", None, [16311, 8303, 412, 107, 7132, 652]),
        ("meps_odd_panels", None, [23899, 18468, 396, 188, 17881, 3]),
    ],
)
def test_sample_counts_equal_independent_counts(name, cohort, counts, tmp_path):
    study = set_up_example(name, tmp_path)
    if cohort:
        study.write_text(f"source: {name}\ncohort: {cohort}")
    actual = load_cohort(study)
    classes = np.bincount(actual.outcomes.label, minlength=4)[[1, 2, 0, 3]]
    assert [actual.flow[1][1], len(actual.patient_id), *classes] == counts


def test_mimic_layouts_agree(tmp_path):
    flags_by_sample = {}
    for name in ("mimic4_demo", "mimic4_demo_omop", "mimic4_demo_meds"):
        study = set_up_example(name, tmp_path)
        actual = load_unlabelled(study, load_cohort(study).study)
        flags_by_sample[name] = pd.DataFrame(
            {"entry": actual.has_entry, "outcome": actual.has_outcome}, actual.patient_id
        )
    person = pd.read_csv(tmp_path / "mimic4_demo_omop" / "person.csv", dtype=str).set_index("person_id")
    flags_by_sample["mimic4_demo_omop"] = (
        flags_by_sample["mimic4_demo_omop"].rename(person["person_source_value"].to_dict()).sort_index()
    )
    native = flags_by_sample["mimic4_demo"]
    assert (native.entry.sum(), (native.entry & ~native.outcome).sum()) == (68, 28)
    pd.testing.assert_frame_equal(flags_by_sample["mimic4_demo_meds"], native)
    # Two patients have only Z95.1 or V12.54. Those belong in the observation table, which the OMOP sample lacks.
    differs = flags_by_sample["mimic4_demo_omop"] != native
    assert (differs.entry.sum(), differs.outcome.sum(), native.outcome[differs.outcome].all()) == (0, 2, True)


@pytest.mark.parametrize(("name", "patients"), [("synthea_csv_111", 111), ("synthea_2018_mn_5k", 5682)])
def test_synthea_examples_count_entries(name, patients, tmp_path):
    cohort = load_cohort(set_up_example(name, tmp_path))
    conditions = pd.read_csv(tmp_path / name / "conditions.csv")
    conditions = conditions[conditions.START != "2018-12-31"]  # eight months after every other record
    entered = conditions[conditions.CODE.isin([38341003, 59621000]) | (cohort.study["cohort"]["entry"] == ["any"])]
    assert [count for _, count in cohort.flow[:2]] == [patients, entered.PATIENT.nunique()]


def test_documented_layout_runs(tmp_path):
    section = (EXAMPLES.parent / "input.md").read_text().partition("## A layout of your own")[2]
    files = {
        "custom.sql": "\n".join(line for line in section.splitlines() if line.startswith("    ")),
        "visits.csv": "PTNO,SEEN,DX1,DX2\n1,20100101,I10,E11\n1,20110101,J45,",
        "drugs.csv": "patient_id,date,code",
    }
    actual = decode_cohort(load_cohort(write_extract(tmp_path, files, SHORT_STUDY + "format: custom.sql")))
    assert actual == {"1": ("none", [("2010-01-01", "E11", "unknown"), ("2010-01-01", "I10", "unknown")], [])}
