"""Dates that are shifted for each patient are compared only on the real calendar."""

from datetime import date, timedelta

import numpy as np
import pytest

from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.summary import require_sample_size
from mehpan_ray.errors import UserError
from tests.data.extracts import get_load_error_message, write_extract
from tests.data.populations import LAYOUTS, make_files, to_csv

STUDY = "cohort: {index: 0, horizon_days: 730}\n"
GROUPS = ("2008 - 2010", "2011 - 2013", "2014 - 2016", "2017 - 2019")
PATIENTS = range(1000, 1160)  # patient i is in group i % 4


def get_anchor_year(patient):
    return 2110 + patient * 37 % 80


def build_rows(get_entry):
    """Half of each group are cases, 100 days after entry. Every patient has a visit 800 days after entry."""
    return [
        (patient, get_entry(patient) + timedelta(days), code)
        for patient in PATIENTS
        for days, code in [(0, "I10"), (100, "I21.9" if patient // 4 % 2 else "J45"), (800, "J45")]
    ]


SHIFTED_ROWS = build_rows(lambda patient: date(get_anchor_year(patient), 6, 1))


def build_anchored_files(layout, groups=GROUPS):
    anchors = [(patient, get_anchor_year(patient), groups[patient % 4]) for patient in PATIENTS]
    header = f"{'subject' if layout == 'mimic' else 'patient'}_id,anchor_year,anchor_year_group"
    return make_files(layout, SHIFTED_ROWS) | {"patients.csv": to_csv(header, anchors)}


def get_groups(patient_ids):
    return np.bincount(patient_ids.astype(int) % 4, minlength=4).tolist()


@pytest.mark.parametrize("layout", ["mimic", "tables"])
def test_anchors_determine_data_end_and_temporal_split(layout, tmp_path):
    write_extract(tmp_path, build_anchored_files(layout), STUDY)
    load_cohort(tmp_path, cache=tmp_path / "cache")
    cohort = load_cohort(tmp_path, cache=tmp_path / "cache")
    assert cohort.from_cache
    assert cohort.flow[-1] == ("horizon within the data, which ends 2019-12-31", 120)
    assert get_groups(cohort.patient_id) == [40, 40, 40, 0]
    test = make_splits(cohort, splits=1, validation="temporal").fits["split-0"].test
    assert get_groups(cohort.patient_id[test])[:2] == [0, 0]
    # The third group may have entered as late as June 2016.
    earlier = load_cohort(write_extract(tmp_path, {}, "cohort: {index: 0, horizon_days: 730, data_end: 2018-05-01}"))
    assert get_groups(earlier.patient_id) == [40, 40, 0, 0]


@pytest.mark.parametrize(
    ("groups", "study", "message"),
    [
        (GROUPS, "cohort: {index: 2150-01-01}", "index cannot be a calendar date"),
        (GROUPS, "cohort: {data_end: 2210-01-01}", "data_end is a real date"),
        (["early"] * 4, STUDY, "each anchor_year_group must be a year"),
        (GROUPS, "date_shift_days: -3", "the largest shift"),
    ],
)
def test_invalid_shift_settings_are_refused(groups, study, message, tmp_path):
    assert message in get_load_error_message(write_extract(tmp_path, build_anchored_files("tables", groups), study))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_future_dates_without_anchors_are_refused(layout, tmp_path):
    cohort = load_cohort(write_extract(tmp_path, make_files(layout, SHIFTED_ROWS), STUDY))
    with pytest.raises(UserError, match="shifted for each patient by an unknown amount"):
        require_sample_size(cohort)


def test_date_shift_days_bounds_horizon(tmp_path):
    rows = build_rows(lambda patient: date(2010, 1, 1) + timedelta(patient - 1000))
    unshifted = load_cohort(write_extract(tmp_path, make_files("tables", rows), STUDY))
    assert len(unshifted.patient_id) == 160
    assert unshifted.ingestion_report.sample_size_error is None
    # The records end on day 159 + 800. Entry + 730 must be at most 959 - 2 * 50, so entry is on day 0 to 129.
    bounded = load_cohort(write_extract(tmp_path, {}, STUDY + "date_shift_days: 50"))
    assert len(bounded.patient_id) == 130
    assert bounded.ingestion_report.sample_size_error is None
    with pytest.raises(UserError, match=r"--temporal compares .* shifted"):
        make_splits(bounded, splits=1, validation="temporal")
    with pytest.raises(UserError, match="unknown amount"):
        load_cohort(write_extract(tmp_path, {}, STUDY + "date_shift_days: unknown"), saved_study=unshifted.study)


def test_common_shift_and_case_control_need_no_anchors(tmp_path):
    write_extract(tmp_path, make_files("tables", SHIFTED_ROWS))
    for study in (STUDY + "date_shift_days: 0", "cohort: {design: case_control}"):
        assert load_cohort(write_extract(tmp_path, {}, study)).ingestion_report.sample_size_error is None
