from dataclasses import replace

import numpy as np

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.data.schema import DIAGNOSES, MEDICATIONS, EventTable
from mehpan_ray.features.counts import count_features
from mehpan_ray.features.vocabulary import Vocabulary

PROCEDURES = EventTable(name="procedures", kinds=tuple("abcdefg"))
EVENTS = Events(
    offsets=np.array([0, 3, 3, 4]),
    code=np.array([0, 1, 0, 2], np.int32),
    kind=np.array([1, 2, 1, 4], np.uint8),
    days=np.array([400, 100, 10, 0], np.int32),
    duration=np.log1p([30, 60, 15, 90], dtype=np.float32),
    vocabulary=np.array(["A10B", "A10C", "A10D"]),
)


def compute_expected_row(events, table, patient):
    """Return the timed features of one table, for a vocabulary of the first two codes."""
    indices = np.arange(*events.offsets[patient : patient + 2])
    days, kind, code = events.days[indices], events.kind[indices], events.code[indices]
    weights = [np.ones(len(days)), days <= 30, days <= 365, np.exp(-days / 180)]
    if table is DIAGNOSES:
        weights.append((kind == 2) | (kind == 3))
    if table is MEDICATIONS:
        weights.append(np.expm1(events.duration[indices]) / 30)
    by_kind = [np.log1p(np.bincount(kind, weight, len(table.kinds))) for weight in weights]
    by_code = [np.log1p(np.bincount((code + 1) % 3, weight, 3)) for weight in weights]
    by_family = by_code[0] if table is MEDICATIONS else [0, by_code[0].sum()]  # 4 characters, or 3
    return np.concatenate(by_kind), np.concatenate(by_code), by_family


def test_count_features_matches_direct_sums_for_any_tables():
    tables = MEDICATIONS, PROCEDURES, DIAGNOSES
    procedures = replace(EVENTS, kind=EVENTS.kind + 2)
    histories = Histories(medications=EVENTS, procedures=procedures, diagnoses=EVENTS)
    vocabulary = Vocabulary((EVENTS.vocabulary[:2],) * 3, tables)
    rows = np.array([2, 0, 1])
    expected = []
    for row in rows:
        sections = zip(*(compute_expected_row(histories[table.name], table, row) for table in tables), strict=True)
        expected.append(np.concatenate([block for section in sections for block in section]))
    np.testing.assert_allclose(count_features(histories, vocabulary, rows, "timed").toarray(), expected, rtol=1e-5)
    lengths = count_features(histories, vocabulary, rows, "length").toarray()
    np.testing.assert_allclose(np.expm1(lengths), [[1, 1, 1, 0], [3, 3, 3, 390], [0, 0, 0, 0]], rtol=1e-5)
