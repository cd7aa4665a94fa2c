"""The codes that define a cohort. Training saw no history without them, so ablating them is meaningless."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mehpan_ray.data.codes.sets import CodeIndex, parse_code_set
from mehpan_ray.data.codes.systems import Code, infer_icd_systems
from mehpan_ray.data.codes.treatment_sets import parse_treatment_item
from mehpan_ray.data.cohort.definition import TREATMENT_TABLES, Definition
from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.data.schema import DIAGNOSES, MEASUREMENTS
from mehpan_ray.data.study import Study

MIN_UNIVERSAL_FRACTION = 0.95  # below 1, because `max_events` truncates the oldest events


def find_baseline_codes(histories: Histories, saved_study: dict[str, Any]) -> dict[str, list[str]]:
    """Return each table's codes that are near-universal, or the only entry code of over half of their patients."""
    entry = Study().apply_saved_settings(saved_study).cohort.entry
    # A measurement that most patients have is given a typical value, and never removed.
    tables = {table: events for table, events in histories.events_by_table.items() if table != MEASUREMENTS.name}
    has_code = {table: _build_indicator_matrix(events) for table, events in tables.items()}
    is_entry = {table: match_entry_tokens(events.vocabulary, table, entry) for table, events in tables.items()}
    entry_counts = sum((has_code[table] @ is_entry[table].astype(int) for table in tables), np.zeros(len(histories)))
    baseline_codes = {}
    for table, events in tables.items():
        patient_counts = has_code[table].sum(axis=0)
        is_baseline = patient_counts >= MIN_UNIVERSAL_FRACTION * len(histories)
        if np.mean(entry_counts > 0) >= MIN_UNIVERSAL_FRACTION:  # a labels table requires no entry code
            is_baseline |= is_entry[table] & (2 * ((entry_counts == 1).astype(int) @ has_code[table]) > patient_counts)
        baseline_codes[table] = events.vocabulary[is_baseline].tolist()
    return baseline_codes


def match_entry_tokens(tokens: np.ndarray, table: str, entry: Definition) -> np.ndarray:
    """Return a mask of the sorted `tokens` of `table` that `entry` lists; with `entry: any`, of none."""
    is_entry = np.zeros(len(tokens), bool)
    if table == DIAGNOSES.name:
        index = CodeIndex([_parse_token(token) for token in tokens.tolist()], {})
        for term in parse_code_set(entry.code_items):
            is_entry[index.find_by_code(term)] = True
    elif table in TREATMENT_TABLES:
        vocabulary = tokens.tolist()
        for item in getattr(entry, table):
            is_entry[parse_treatment_item(item).find_codes(vocabulary)] = True
    return is_entry


def is_baseline_code(rows: pd.DataFrame, baseline_codes: dict[str, list[str]]) -> np.ndarray:
    """`rows` has the columns `table` and `code`."""
    pairs = [(table, code) for table, codes in baseline_codes.items() for code in codes]
    return pd.MultiIndex.from_frame(rows[["table", "code"]]).isin(pairs)


def _parse_token(token: str) -> Code:
    """Invert `get_token`: a Read code starts with #, and an ICD-9 code is in lower case."""
    if token.startswith("#"):
        return Code(token[1:], "read", is_declared=True)
    system = "icd9" if token.islower() else ("unknown", *infer_icd_systems(token))[-1]
    return Code(token.upper(), system, is_declared=False)


def _build_indicator_matrix(events: Events) -> sparse.csr_array:
    """Return [patient, code], with 1 where the patient has the code."""
    patient = np.repeat(np.arange(len(events.lengths), dtype=np.int32), events.lengths)
    shape = len(events.lengths), len(events.vocabulary)
    return sparse.csr_array((np.ones(len(patient), bool), (patient, events.code)), shape=shape).astype(np.int32)
