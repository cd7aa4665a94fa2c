"""Codes as extracts write them: several in a cell, unconfirmed, changed by a spreadsheet, or in a local system."""

import random

import pytest

from mehpan_ray.data.codes import icd9
from mehpan_ray.data.sources.code_cells import parse_cell
from mehpan_ray.data.unlabelled import load_unlabelled
from mehpan_ray.errors import UserError
from tests.data.extracts import decode_events
from tests.data.populations import (
    CARDIOVASCULAR,
    CEREBROVASCULAR,
    END,
    ENTRY,
    ONSET,
    get_labels,
    load_files,
    load_rows,
    make_code_rows,
    make_rows,
    to_csv,
)

ICD9_BACKGROUND = {"entry_code": "4019", "other_code": "4659"}
OMOP_HEADER = "person_id,condition_start_date,condition_source_value,condition_concept_id,condition_status_concept_id"
COLD, HYPERTENSION, INFARCTION, STROKE = 257011, 320128, 4329847, 381316


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[
            (f"E11.9{separator}I21.9", "E11.9 I21.9")
            for separator in (";", ",", ", ", "|", " ", "/", " / ", "+", "\n", "-")
        ],
        ("['E119', 'I219']", "E119 I219"),
        ("{25000,41071}", "25000 41071"),
        ("E85.4†I68.0*", "E85.4 I68.0"),
        ("E85.4+ G I68.0* G", "E85.4 I68.0"),
        ("I63.9 G L", "I63.9"),
        ("I21.9 A; I10.90 G", "I21.9=unconfirmed I10.90"),
        ("I21.9 V", "I21.9=unconfirmed"),
        ("I21.9 V45.81", "I21.9 V45.81"),
        ("i63.9 z", "i63.9=history"),
        *[
            (cell, "I21.9=unconfirmed")
            for cell in ("I21.9?", "R/O I21.9", "V.a. I21.9", "I21.9 (ruled out)", "I21.9, suspected")
        ],
        ("Z.n. I63.9", "I63.9=history"),
        ("E53.8 Vitamin B12 deficiency", "E53.8 B12?"),
        ("Z86.73 Personal history of stroke", "Z86.73"),
        ("Cerebral infarction (I63.9)", "I63.9"),
        ("22298006 |Myocardial infarction|", "22298006"),
        ("ICD-10-CM: I21.9", "I21.9"),
        ("I20-I25", "I20"),
        ("410,71", "410.71"),
        ('="04109"', "04109"),
        ("'04109", "04109"),
        ("4.1071E+04", "41071"),
        ("1.57E+16", "1.57E+16?"),
        ("COVID-19", "COVID-19"),
        ("LOCAL-410", "LOCAL-410"),
    ],
)
def test_parse_cell(cell, expected):
    actual = [
        code.text + ("" if code.status == "confirmed" else f"={code.status}") + ("?" if code.ambiguity else "")
        for code in parse_cell(cell, "unknown")
    ]
    assert actual == expected.split()


def test_split_cells_are_inputs_and_are_counted(tmp_path):
    records = {
        "1": [("2010-02-01", "E11.9; N18.3"), ("2010-03-01", "J45 A"), ("2010-04-01", "Vitamin B12"), (END, "R51")]
    }
    cohort = load_rows(tmp_path, make_rows(records))
    history = decode_events(cohort.histories["diagnoses"], 0, cohort.index_date[0])
    assert [code for _, code, _ in history] == ["I10", "E119", "N183", "VITAMIN B12"]
    counts = dict(cohort.ingestion_report.tables["diagnoses"])
    assert counts.pop("read") == sum(counts.values())


def test_status_and_certainty_columns(tmp_path):
    statuses = {"1": "Ruled out", "2": "provisional", "3": "History of", "4": "Active", "5": "A", "6": None}
    rows = [
        (*row, statuses.get(row[0]) if row[1] == ONSET else None)
        for row in make_code_rows(dict.fromkeys(statuses, "I21.9"))
    ]
    expected = {
        "1": "none",
        "2": "none",
        "3": "censored",
        "4": CARDIOVASCULAR,
        "5": CARDIOVASCULAR,
        "6": CARDIOVASCULAR,
    }
    assert get_labels(load_files(tmp_path, {"diagnoses.csv": to_csv("patient_id,date,code,status", rows)})) == expected
    german = {"diagnoses.csv": to_csv("patient_id,date,code,certainty", [(*row[:3], row[3] or "G") for row in rows])}
    assert get_labels(load_files(tmp_path, german)) == expected | {"5": "none"}


def test_attached_letter_is_a_certainty_only_in_icd10_gm(tmp_path):
    german = make_code_rows({"1": "I21.9A", "2": "I21.9G", "3": "I63.9LV"}, entry_code="I10.90G", other_code="J06.9G")
    assert get_labels(load_rows(tmp_path, german)) == {"1": "none", "2": CARDIOVASCULAR, "3": "none"}
    assert get_labels(load_rows(tmp_path, make_code_rows({"1": "I21.4A", "2": "I21.A1"}))) == {
        "1": CARDIOVASCULAR,
        "2": CARDIOVASCULAR,
    }


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ({"1": "41071.0", "2": "412.0", "3": "430.0"}, None),  # 412 may be 041.2
        ({"1": "41071.0", "2": "430.0", "3": "845.0"}, {"1": CARDIOVASCULAR, "2": CEREBROVASCULAR, "3": "none"}),
        ({"1": "4109", "2": "88"}, None),
        ({"1": "4109", "2": "41071"}, None),
        ({"1": "4111", "2": "7054"}, None),  # 070.54
        ({"1": "4109", "2": "04109", "3": "412"}, {"1": CARDIOVASCULAR, "2": "none", "3": "censored"}),
        ({"1": "4111", "2": "41401", "3": "412"}, {"1": CARDIOVASCULAR, "2": CARDIOVASCULAR, "3": "censored"}),
        ({"1": "88", "2": "41071", "3": "4139"}, {"1": "none", "2": CARDIOVASCULAR, "3": CARDIOVASCULAR}),
        ({"1": "41.09", "2": "410.70999999999998", "3": "42"}, {"1": "none", "2": CARDIOVASCULAR, "3": "none"}),
    ],
)
def test_numeric_icd9_is_restored_or_refused(codes, expected, tmp_path):
    rows = make_code_rows(codes, **ICD9_BACKGROUND)
    if expected is None:
        with pytest.raises(UserError, match=r"lost leading zeros.*skip_checks: \[leading_zeros\]"):
            load_rows(tmp_path, rows)
        assert get_labels(load_rows(tmp_path, rows, "skip_checks: leading_zeros"))["1"] == CARDIOVASCULAR
    else:
        assert get_labels(load_rows(tmp_path, rows)) == expected


def test_circulatory_chapter_alone_has_lost_no_zeros():
    assert not icd9.has_lost_zeros(
        [code for code in icd9.load_complete_codes() if "390" <= code < "460"], is_float=False
    )


def test_is_local_dictionary_rejects_icd9_samples():
    rng = random.Random(0)
    real_codes = sorted(icd9.load_complete_codes())
    for size in (999, 5000, 99_999):
        assert icd9.is_local_dictionary([str(number) for number in rng.sample(range(1, size), 400)])
    for transform in (str, lambda code: code[:3], lambda code: code.lstrip("0"), lambda code: code.ljust(5, "0")):
        assert not icd9.is_local_dictionary({*map(transform, rng.sample(real_codes, 400)), "99999", "4000"})


def test_local_dictionary_needs_its_system_named(tmp_path):
    codes = {f"p{number}": str(number) for number in range(4060, 4130)}
    rows = make_code_rows(codes, entry_code="4010", other_code="7")
    with pytest.raises(UserError, match="code_system: other"):
        load_rows(tmp_path, rows)
    assert not len(load_rows(tmp_path, rows, "code_system: other").patient_id)
    labels = get_labels(load_rows(tmp_path, rows, "code_system: other\ncohort: {entry: 4010, cardiovascular: 4070}"))
    assert labels == dict.fromkeys(codes, "none") | {"p4070": CARDIOVASCULAR}


@pytest.mark.parametrize(
    ("code", "message"),
    [("1.57E+16", "rounded"), ("1078001000000100", "rounded"), ("no sign of I21.9 today", "inside free text")],
)
def test_uncertain_codes_are_refused(code, message, tmp_path):
    rows = make_code_rows({"1": code})
    with pytest.raises(UserError, match=message):
        load_rows(tmp_path, rows)
    assert get_labels(load_rows(tmp_path, rows, f"unreadable: drop\nmissing: ['{code}']")) == {"1": "none"}


def test_read_codes_keep_their_case_and_match_no_icd_item(tmp_path):
    codes = {"1": "XE0Uh", "2": "XE0UH", "3": "G30..00", "4": "G301.", "5": "G66..", "6": "430..", "7": "g30.."}
    rows = make_code_rows(codes, entry_code="XE0Ub", other_code="H05z.")
    study = "cohort:\n  entry: read:XE0Ub\n  cardiovascular: [read:XE0Uh, read:G30*]\n"
    study += "  cerebrovascular: [cerebrovascular, G66..]"
    expected = dict.fromkeys(codes, "none") | dict.fromkeys("134", CARDIOVASCULAR) | {"5": CEREBROVASCULAR}
    assert get_labels(load_rows(tmp_path, rows, study)) == expected
    declared = {"diagnoses.csv": to_csv("patient_id,date,code,system", [(*row, "CTV3") for row in rows])}
    assert get_labels(load_files(tmp_path, declared, study)) == expected


def test_icd9_and_icd10_tokens_are_disjoint(tmp_path):
    cells = [
        ("E849.0", None),
        ("E84.9", None),
        ("E8490", "icd9"),
        ("E8490", "icd10"),
        ("V58.61", None),
        ("V43.5", "icd10"),
    ]
    rows = [("1", f"2010-01-{day:02}", *cell) for day, cell in enumerate(cells, 1)]
    # With no system and no dot, the other codes of the day decide.
    rows += [
        ("1", day, code, None)
        for day, neighbor in (("2010-02-01", "4019"), ("2016-02-01", "I10"))
        for code in (neighbor, "E882")
    ]
    cohort = load_files(tmp_path, {"diagnoses.csv": to_csv("patient_id,date,code,system", rows)})

    def get_tokens(study):
        scored = load_unlabelled(tmp_path, study)
        return " ".join(code for _, code, _ in decode_events(scored.histories["diagnoses"], 0, scored.as_of[0]))

    assert get_tokens(cohort.study) == "e8490 E849 e8490 E8490 v5861 V435 4019 e882 E882 I10"
    assert get_tokens(cohort.study | {"codes": {"diagnosis_prefix": 3}}) == "e84 E84 e84 E84 v58 V43 401 e88 E88 I10"


def make_omop_files(probes, sources=("I10", "J06.9")):
    """`probes` maps a patient to the source value, concept and status of a condition on ONSET."""
    rows = [
        (patient, day, *(probes[patient] if code == "probe" else (code, HYPERTENSION if day == ENTRY else COLD, None)))
        for patient, day, code in make_code_rows(
            dict.fromkeys(probes, "probe"), entry_code=sources[0], other_code=sources[1]
        )
    ]
    return {"condition_occurrence.csv": to_csv(OMOP_HEADER, rows)}


def test_omop_concepts_sources_and_statuses(tmp_path):
    probes = {
        "null_source": (("NULL", STROKE, None), CEREBROVASCULAR),
        "descendant": ((None, 900001, None), CARDIOVASCULAR),
        "history_descendant": ((None, 900002, None), "censored"),
        "snomed_descendant": (("local", 900003, None), CEREBROVASCULAR),
        "ancestor": ((None, 900004, None), "none"),
        "unlisted_concept": (("I25.5", 900005, None), CARDIOVASCULAR),
        "unmapped": (("I63.9", 0, None), CEREBROVASCULAR),
        "contradicted": (("I24.9", COLD, None), "none"),
        "contradicted_number": (("41071", COLD, None), "none"),
        "other_outcome": (("I21.9", STROKE, None), CEREBROVASCULAR),
        "preliminary": (("I21.9", INFARCTION, 32899), "none"),
        "primary": (("I21.9", INFARCTION, 32902), CARDIOVASCULAR),
    }
    files = make_omop_files({patient: values[0] for patient, values in probes.items()})
    pairs = [(INFARCTION, 900001), (INFARCTION, 900002), (314666, 900002), (900006, 900003), (900004, INFARCTION)]
    files["concept_ancestor.csv"] = to_csv("ancestor_concept_id,descendant_concept_id", pairs)
    files["concept.csv"] = "concept_id,concept_name,vocabulary_id,concept_code\n900006,Stroke,SNOMED,422504002"
    assert get_labels(load_files(tmp_path, files)) == {patient: values[1] for patient, values in probes.items()}


def test_omop_local_source_values_that_are_all_valid_icd9(tmp_path):
    files = make_omop_files({"1": ("410", 900001, None), "2": ("250", INFARCTION, None)}, sources=("7", "486"))
    cohort = load_files(tmp_path, files)
    assert get_labels(cohort) == {"1": "none", "2": CARDIOVASCULAR}
    assert "no concept_ancestor table" in " ".join(cohort.ingestion_report.warnings)


def test_omop_history_in_the_observation_table(tmp_path):
    rows = [
        ("1", 1340204, ENTRY, STROKE, None),
        ("2", 0, ENTRY, None, "Z95.1"),
        ("3", 4210989, ENTRY, STROKE, "Z82.3"),  # family history
        ("4", 900001, ENTRY, None, "412"),  # a questionnaire's item
    ]
    files = make_omop_files(dict.fromkeys("1234", ("J06.9", COLD, None)))
    header = "person_id,observation_concept_id,observation_date,value_as_concept_id,observation_source_value"
    assert get_labels(load_files(tmp_path, files | {"observation.csv": to_csv(header, rows)})) == {
        "3": "none",
        "4": "none",
    }
