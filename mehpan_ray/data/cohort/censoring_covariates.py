"""What may predict a patient's loss to follow-up: the history, age, sex and index date. Nothing here is learned."""

import numpy as np
from scipy import sparse

from mehpan_ray.data.packed import Cohort, Events
from mehpan_ray.data.schema import DAYS_PER_YEAR

MIN_PATIENTS_PER_COVARIATE = 20
_PREFIX_TYPES = "U1", "U3"  # about a chapter and a category of codes
_DEFAULT_AGE = 60


def _count_events(events: Events, columns: np.ndarray, column_count: int) -> sparse.csc_array:
    shape = len(events.lengths), column_count
    counts = sparse.csr_array((np.ones(len(columns), np.float32), columns, events.offsets), shape=shape).tocsc()
    counts.sum_duplicates()
    return counts


def _build_table_covariates(events: Events, kind_count: int) -> list[sparse.sparray]:
    code_counts = _count_events(events, events.code, len(events.vocabulary))
    blocks = [code_counts.sign(), _count_events(events, events.kind.astype(np.int32), kind_count).log1p()]
    for prefix_type in _PREFIX_TYPES:
        prefixes, prefix_indices = np.unique(events.vocabulary.astype(prefix_type), return_inverse=True)
        to_prefix = sparse.eye_array(len(prefixes), dtype=np.float32, format="csr")[prefix_indices]
        blocks.append((code_counts @ to_prefix).sign())
    has_events = events.lengths > 0
    days = np.append(events.days, 0)
    oldest_days, newest_days = (has_events * days[indices] for indices in (events.offsets[:-1], events.offsets[1:] - 1))
    sizes = np.log1p(np.column_stack([events.lengths, oldest_days, newest_days]))
    return [*blocks, sparse.csc_array(np.column_stack([sizes, ~has_events]))]


def build_censoring_covariates(cohort: Cohort) -> sparse.csc_array:
    """Return [patient, covariate]. A dropped column has too few patients for any fit to select it."""
    years = (cohort.index_date - np.datetime64("2000-01-01")) / np.timedelta64(DAYS_PER_YEAR, "D")
    age = np.nan_to_num(cohort.age, nan=_DEFAULT_AGE)
    static = np.column_stack([np.nan_to_num(years), age, (age - _DEFAULT_AGE) ** 2, cohort.sex == "female"])
    blocks = [sparse.csc_array(static)]
    for table in cohort.schema.tables:
        blocks += _build_table_covariates(cohort.histories[table.name], len(table.kinds))
    covariates = sparse.hstack([sparse.csc_array(block) for block in blocks], format="csc", dtype=np.float64)
    return covariates[:, np.diff(covariates.indptr) >= MIN_PATIENTS_PER_COVARIATE]
