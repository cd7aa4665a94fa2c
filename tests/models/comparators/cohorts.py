"""Small histories, written as lists of records."""

import numpy as np

from mehpan_ray.data.packed import Events, Fold, Histories, Outcomes
from mehpan_ray.data.schema import EVENT_TABLES, Schema


def build_events(records_by_patient):
    """A record is (code, days before the index date, value); the value is also a drug's days of supply."""
    records = [record for patient in records_by_patient for record in sorted(patient, key=lambda record: -record[1])]
    vocabulary, code = np.unique(np.array([record[0] for record in records], str), return_inverse=True)
    value = np.array([record[2] for record in records], np.float32)
    return Events(
        offsets=np.append(0, np.cumsum([len(patient) for patient in records_by_patient])),
        code=code.astype(np.int32),
        kind=np.zeros(len(records), np.uint8),
        days=np.array([record[1] for record in records], np.int32),
        duration=np.log1p(value),
        value=value,
        vocabulary=vocabulary,
    )


def build_study(static_features, label, outcome_names=("event",), **records_by_table):
    """Return the arguments of `fit_model`. The last quarter of the patients is the test set."""
    row_count = len(label)
    features = {name: np.asarray(values, np.float32) for name, values in static_features.items()}
    histories = Histories(features, **{name: build_events(records) for name, records in records_by_table.items()})
    tables = tuple(table for table in EVENT_TABLES if table.name in records_by_table)
    schema = Schema(outcomes=outcome_names, horizon_days=None, tables=tables, static_features=tuple(features))
    outcomes = Outcomes(label=label.astype(np.int8), follow_up_days=np.full(row_count, -1, np.int32), schema=schema)
    train, validation, test = np.split(np.arange(row_count), [row_count // 2, 3 * row_count // 4])
    return histories, outcomes, Fold(train=train, validation=validation, test=test, weight=np.ones(row_count, "f4"))
