"""The items of a code set, and the shipped sets."""

import numpy as np
import pytest

from mehpan_ray.data.codes.inference import normalize_column
from mehpan_ray.data.codes.systems import Code
from mehpan_ray.data.cohort.definition import CohortRules
from mehpan_ray.data.cohort.outcomes import CodeMatcher
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.unlabelled import load_unlabelled
from tests.data.extracts import get_load_error_message
from tests.data.populations import CARDIOVASCULAR, get_labels, load_rows, make_code_rows


def create_matcher(items, texts, system="unknown", row_counts=None):
    codes = [Code(text, system, system != "unknown", concept=text if system == "omop" else "") for text in texts]
    codes = normalize_column(codes, check_zeros=False)
    rules = CohortRules(entry="any", cardiovascular=items, cerebrovascular=[])
    return CodeMatcher(codes, np.array(row_counts or [1] * len(codes)), rules, {})


@pytest.mark.parametrize(
    ("item", "system", "event_codes", "history_codes", "other_codes"),
    [
        (
            "cardiovascular",
            "unknown",
            "I20 i25.10 410.4 41401 429.2 429.79 22298006 57054005",
            "I25.2 412 Z95.1 Z95.5 Z98.61 V45.81 V4582 399211009",
            "I19 I26 I2 410429000 415 429 429.9 Z95.0 Z95 V45.89",
        ),
        (
            "cerebrovascular",
            "unknown",
            "430 434.91 436 437 437.8 I64X I67 I67.8 I67.89 I68.0 G46.4 381316 422504002 432504007",
            "I69.398 I69 438.20 Z86.73 V12.54",
            "435.9 437.7 G45.4 G45.9 G46.0 I67.83 I67.848 432867 I70 Z86.71 V12.51",
        ),
        ("cardiovascular", "snomed", "22298006", "", "41401 I21 317576"),
        ("cardiovascular", "omop", "317576", "314666", "41401 22298006"),
        ("hypertension", "icd10", "I10 I169 I1A.0", "", "4019 I17"),
        ("I10", "icd10", "I10 I10X", "", "I100"),
        ("I21.0-I21.4", "icd10", "I210 I2109 I214", "", "I21 I219"),
        ("icd9:V10-V19", "icd10", "", "", "V1001"),
        ("E80-E88", "unknown", "E85.4", "", "E854.0"),
        *[
            (item, "unknown", "I63 I63.9 I63.411", "", "I64 I6")
            for item in ("I63.x", "i63.XX", "I63*", "I63.%", "I63.-")
        ],
        *[(item, "unknown", "410 410.71", "", "411.1 410429000") for item in ("410*", "410.x", "410.xx", "410.*")],
        ("410.x1", "unknown", "410.71 41001", "", "410.72 410.1"),
        ("I6*", "unknown", "I60 I68.0", "I69.3", "I70"),
        *[
            (f"I60{dash}I69", "unknown", "I63.9", "I69.3", "Z86.73")
            for dash in ("-", " \u2013 ", "\u2011", "\u2014", "\u2212")
        ],
        ("430.x - 438.x", "unknown", "435.9", "438.0", "439"),
        ("T36.0X1A", "unknown", "T36.0X1A", "", "T36.011A"),
        ("I69*", "unknown", "I69.3", "", "I63.9"),
        ("history:Z86.7*", "unknown", "", "Z86.79", "Z86.1"),
    ],
)
def test_items_match_expected_codes(item, system, event_codes, history_codes, other_codes):
    texts = f"{event_codes} {history_codes} {other_codes}".split()
    matches = create_matcher([item], texts, system).match_codes()
    assert np.array(texts)[matches.events[CARDIOVASCULAR]].tolist() == event_codes.split()
    assert np.array(texts)[matches.history[CARDIOVASCULAR]].tolist() == history_codes.split()


@pytest.mark.parametrize(
    "item",
    [
        "I2O",
        "I61..9",
        "I21 I22",
        "I21;I22",
        "I60-",
        "I60 to I69",
        "I2[0-5]",
        "41",
        "snomed:123",
        "icd9:I63.x",
        "icd11:BA41",
    ],
)
def test_malformed_items_are_errors(item):
    [message] = create_matcher([item, "I21.9"], ["I21.9", "I63.9"]).find_item_errors()
    assert f"{item!r} is not a code" in message


@pytest.mark.parametrize(
    ("items", "row_counts", "is_error"),
    [
        (["E11"], {"E11.9": 5}, True),
        (["E11"], {"E11": 1, "E11.9": 50}, True),
        (["250.00"], {"250": 5, "401.9": 5}, True),
        (["E11"], {"E11": 5, "E11.9": 5}, False),
        (["=E11"], {"E11.9": 5}, False),
        (["E11", "E11.9"], {"E11.9": 5, "E11.2": 5}, False),
        (["E11", "E10"], {"E11": 5}, False),
        (["DX-7"], {"dx-7": 5}, False),
    ],
)
def test_category_that_misses_its_subcodes_is_an_error(items, row_counts, is_error):
    matcher = create_matcher(items, list(row_counts), row_counts=list(row_counts.values()))
    assert len(list(matcher.find_item_errors())) == is_error


def test_item_errors_refuse_a_study_but_not_a_saved_run(tmp_path):
    rows = make_code_rows({"1": "E11.9"})
    saved = load_rows(tmp_path / "internal", make_code_rows({"1": "E11"}), "cohort: {cardiovascular: [E11]}").study
    load_rows(tmp_path, rows, "{}")
    assert "E11*" in load_cohort(tmp_path, saved_study=saved).ingestion_report.warnings[0]
    assert len(load_unlabelled(tmp_path, saved).patient_id) == 41
    (tmp_path / "study.yaml").write_text("cohort: {cardiovascular: [E11]}")
    assert (
        "cohort.cardiovascular: E11 matches no other code than itself, and the extract has longer"
        in get_load_error_message(tmp_path)
    )


def test_outcome_with_codes_but_no_case_is_a_warning(tmp_path):
    rows = [*make_code_rows({"1": "I21.9"}), ("2", "2005-01-01", "I63.9")]
    assert load_rows(tmp_path, rows).ingestion_report.warnings == [
        "No patient of the cohort has the cerebrovascular outcome."
    ]


def test_unmatched_outcome_or_system_is_a_warning(tmp_path):
    rows = make_code_rows({"1": "I21.9"}, other_code="465.9")
    cohort = load_rows(tmp_path, rows, "cohort: {cardiovascular: I21.x}")
    assert get_labels(cohort) == {"1": CARDIOVASCULAR}
    assert cohort.ingestion_report.warnings == [
        "`cardiovascular` lists no icd9 code, and 66% of the diagnoses are in that system.",
        "The cerebrovascular outcome matches no diagnosis and no cause of death in this extract.",
    ]
