"""Stores a prepared cohort, so that a repeated run on unchanged files does not read them."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mehpan_ray.checksums import read_arrays
from mehpan_ray.data.packed import Cohort, Corpus, DatedCorpus, Events, Histories, Outcomes
from mehpan_ray.data.schema import Schema
from mehpan_ray.data.sources.databases.base import Database
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.sources.layout import Layout
from mehpan_ray.data.study import Study
from mehpan_ray.errors import DamagedFileError
from mehpan_ray.files import open_atomically

FILE = "cohort.npz"
# `predict` also reads `rest`, its `fingerprint` and `histories.TABLE.COLUMN` from the caches of earlier releases.
_PATIENT_ARRAYS = ("patient_id", "index_date", "sex", "age")
_CORPUS_ARRAYS = ("has_entry", "onset_days", "observed_days", "visible_days")
_METADATA_FIELDS = ("name", "study", "fingerprint", "retrospective", "simulated", "true_risk_auroc")
_FILE_ACCESS_SQL = re.compile(r"read_\w+\s*\(|_scan\s*\(|\battach\b|\b(from|join)\s+['\"]", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True, eq=False)
class PreparedCohort(Cohort):
    """A cohort that was read from an extract."""

    ingestion_report: IngestionReport
    from_cache: bool = False


def compute_key(*inputs: object) -> str:
    """Hash `inputs` and the source of this package, so that no release uses another's cache."""
    digest = hashlib.sha256(repr(inputs).encode())
    for path in sorted(path for pattern in ("*.py", "*.yaml") for path in Path(__file__).parent.rglob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def compute_extract_key(study: Study, layout: Layout) -> str | None:
    """Return None for a database, or if `layout` may open undeclared files, since their changes cannot be detected."""
    if isinstance(study.source, Database) or not layout.tables or _FILE_ACCESS_SQL.search(layout.script):
        return None
    file_stats = [(path, (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in layout.files]
    return compute_key(study.model_dump_json(), layout.script, file_stats)


def save(directory: Path, key: str, cohort: PreparedCohort) -> None:
    arrays: dict[str, Any] = {name: getattr(cohort, name) for name in _PATIENT_ARRAYS}
    arrays |= {"outcomes.label": cohort.outcomes.label, "outcomes.follow_up_days": cohort.outcomes.follow_up_days}
    if cohort.real_index_date is not None:
        arrays["real_index_date"] = cohort.real_index_date
    arrays |= _flatten_histories(cohort.histories, "") | _flatten_columns(cohort.groups, "groups")
    if dated_corpus := cohort.dated_corpus:
        corpus = dated_corpus.corpus
        arrays |= {f"corpus.{name}": getattr(corpus, name) for name in _CORPUS_ARRAYS}
        arrays |= _flatten_histories(corpus.outside, "corpus.") | _flatten_events(
            corpus.later_diagnoses, "corpus.later"
        )
        arrays |= {"corpus.anchor_date": dated_corpus.anchor_date} | _flatten_columns(
            dated_corpus.groups, "corpus.groups"
        )
    metadata = {name: getattr(cohort, name) for name in _METADATA_FIELDS} | {
        "flow": cohort.flow,
        "groups": list(cohort.groups),
        "schema": cohort.schema.to_json(),
        "ingestion_report": asdict(cohort.ingestion_report),
    }
    with open_atomically(directory / FILE) as file:
        np.savez(file, key=key, rest=json.dumps(metadata), allow_pickle=False, **arrays)


def load(directory: Path, key: str) -> PreparedCohort | None:
    """Return None unless `directory` holds an intact cohort that was saved with `key`."""
    if not (path := directory / FILE).exists():
        return None
    try:
        arrays = read_arrays(path)
        return _build_cohort(arrays, json.loads(arrays["rest"].item())) if arrays["key"] == key else None
    except (DamagedFileError, KeyError):
        logging.getLogger(__name__).warning("%s is damaged, so the extract is read again.", path)
        return None


def _build_cohort(arrays: dict[str, Any], metadata: dict[str, Any]) -> PreparedCohort:
    schema = Schema.from_json(metadata["schema"])
    return PreparedCohort(
        **{name: arrays[name] for name in _PATIENT_ARRAYS},
        **{name: metadata[name] for name in _METADATA_FIELDS},
        real_index_date=arrays.get("real_index_date"),
        groups=_restore_columns(arrays, "groups", metadata["groups"]),
        histories=_restore_histories(arrays, "", schema),
        dated_corpus=_restore_corpus(arrays, schema, metadata["groups"]) if "corpus.anchor_date" in arrays else None,
        outcomes=Outcomes(
            label=arrays["outcomes.label"], follow_up_days=arrays["outcomes.follow_up_days"], schema=schema
        ),
        flow=tuple(map(tuple, metadata["flow"])),
        ingestion_report=IngestionReport(**metadata["ingestion_report"]),
        from_cache=True,
    )


def _flatten_columns(columns: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Columns are numbered, since users name them."""
    return {f"{prefix}.{index}": values for index, values in enumerate(columns.values())}


def _restore_columns(arrays: dict[str, Any], prefix: str, names: Sequence[str]) -> dict[str, np.ndarray]:
    return {name: arrays[f"{prefix}.{index}"] for index, name in enumerate(names)}


def _flatten_events(events: Events, prefix: str) -> dict[str, np.ndarray]:
    return {f"{prefix}.{column}": values for column, values in vars(events).items() if values is not None}


def _restore_events(arrays: dict[str, Any], prefix: str) -> Events:
    return Events(**{key.rpartition(".")[2]: values for key, values in arrays.items() if key.startswith(f"{prefix}.")})


def _flatten_histories(histories: Histories, prefix: str) -> dict[str, np.ndarray]:
    arrays = _flatten_columns(histories.static_features, f"{prefix}static_features")
    for table, events in histories.events_by_table.items():
        arrays |= _flatten_events(events, f"{prefix}histories.{table}")
    return arrays


def _restore_histories(arrays: dict[str, Any], prefix: str, schema: Schema) -> Histories:
    return Histories(
        _restore_columns(arrays, f"{prefix}static_features", schema.static_features),
        **{table: _restore_events(arrays, f"{prefix}histories.{table}") for table in schema.table_names},
    )


def _restore_corpus(arrays: dict[str, Any], schema: Schema, group_names: Sequence[str]) -> DatedCorpus:
    corpus = Corpus(
        **{name: arrays[f"corpus.{name}"] for name in _CORPUS_ARRAYS},
        outside=_restore_histories(arrays, "corpus.", schema),
        later_diagnoses=_restore_events(arrays, "corpus.later"),
    )
    groups = _restore_columns(arrays, "corpus.groups", group_names)
    return DatedCorpus(corpus=corpus, anchor_date=arrays["corpus.anchor_date"], groups=groups)
