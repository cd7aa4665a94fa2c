"""The pre-training corpus, on hand-worked patients."""

import numpy as np

from mehpan_ray.data import corpus as corpus_module
from mehpan_ray.data.load import load_cohort
from tests.data.extracts import write_extract

FILES = {
    "diagnoses.csv": """\
        patient_id,date,code
        a,2010-01-01,I10
        a,2010-01-21,J45
        a,2011-01-01,K21
        b,2010-02-01,I10
        b,2010-03-13,I21
        prevalent,2009-06-01,I21
        prevalent,2010-01-01,I10
        unentered,2010-03-01,E11
        unentered,2010-03-31,I21
        unobserved,2015-12-31,E11
        leaver,2010-01-01,E11
        """,
    "patients.csv": """\
        patient_id,observed_until,site
        a,2015-12-31,north
        b,2015-12-31,south
        prevalent,2015-12-31,north
        unentered,2015-12-31,south
        unobserved,2015-12-31,south
        leaver,2010-02-10,
        """,
}
STUDY = "{subgroups: [site], cohort: {index: 10, horizon_days: 100}}"
# The rows are a, b, leaver, prevalent and unentered.


def list_codes(events):
    return [events.vocabulary[codes].tolist() for codes in np.split(events.code, events.offsets[1:-1])]


def test_corpus_holds_outside_patients_and_later_diagnoses(tmp_path):
    extract = write_extract(tmp_path / "extract", FILES, STUDY)
    cohorts = [load_cohort(extract, cache=tmp_path / "cache") for _ in range(2)]
    assert cohorts[1].from_cache
    for cohort in cohorts:
        corpus = cohort.dated_corpus.corpus
        assert list_codes(corpus.outside["diagnoses"]) == [["E11"], ["I21", "I10"], ["E11"]]
        assert corpus.has_entry.tolist() == [True, True, False, True, False]
        assert corpus.onset_days.clip(0, 101).tolist() == [101, 30, 101, 0, 20]
        assert corpus.observed_days.tolist() == [100, 100, 30, 100, 100]
        assert list_codes(corpus.later_diagnoses) == [["J45"], ["I21"], [], [], ["I21"]]
        assert corpus.later_diagnoses.days.tolist() == [10, 30, 20]
        assert cohort.dated_corpus.hide_period(np.datetime64("2010-02-11")).visible_days.tolist() == [
            30,
            -1,
            30,
            30,
            -1,
        ]
        assert cohort.dated_corpus.hide_groups("site", ["north", ""]).visible_days.tolist() == [-1, 100, -1, -1, 100]


def test_limit_on_outside_patients_keeps_those_with_an_outcome(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "MAX_OUTSIDE_COUNT", 10)
    has_outcome = np.arange(1000) % 100 == 0
    sample = corpus_module._sample_patients(np.arange(1000) >= 500, has_outcome)
    assert (sample.sum(), sample[:500].sum(), sample[has_outcome].sum()) == (10, 0, 5)
