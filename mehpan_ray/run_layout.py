"""The layout of a run's directory, as POSIX paths relative to it. All patient-level data is under PRIVATE_DIRECTORY."""

import re

from mehpan_ray.errors import UserError

RUN_JSON = "run.json"
REPORT_HTML = "report.html"
VERDICT_JSON = "verdict.json"
OPERATING_METRICS_TABLE = "operating_metrics.parquet"
EQUATIONS_CSV = "equations.csv"
CHECKLIST_CSV = "tripod.csv"
FIGURES_DIRECTORY = "figures"

PRIVATE_DIRECTORY = "private"
CACHE_DIRECTORY = "private/cache"
RECORDS_DIRECTORY = "private/records"
QUARANTINE_DIRECTORY = "private/damaged"
MODELS_DIRECTORY = "private/models"
MEDS_DIRECTORY = "private/meds"

LOCK_FILE = "private/lock"
# Private, because the checksum of a table of small counts would reveal them to a brute-force search.
MANIFEST_JSON = "private/manifest.json"
SETTINGS_JSON = "private/settings.json"
SETTINGS_BACKUP_JSON = "private/settings.backup.json"
COHORT_TABLE = "private/cohort.parquet"
PREDICTIONS_TABLE = "private/predictions.parquet"
ASSIGNMENTS_TABLE = "private/assignments.parquet"
THRESHOLDS_TABLE = "private/thresholds.parquet"
INGESTION_REPORT_TEXT = "private/accounting.txt"
MEDS_SUBJECTS_TABLE = "private/meds/subjects.parquet"
HISTORY_SUMMARY_TABLE = "private/history_summary.parquet"
# Of `validate` only.
CASE_MIX_TABLE = "case_mix.parquet"
DEVELOPMENT_SUMMARY_TABLE = "private/development/summary.parquet"
DEVELOPMENT_CASE_MIX_TABLE = "private/development/case_mix.parquet"
DEVELOPMENT_PATIENTS_TABLE = "private/development/patients.parquet"

# Relative to `get_model_directory(model)`, beside the files of `Scorer.save`.
MODEL_JSON = "model.json"
PROFILE_JSON = "profile.json"
EQUATION_JSON = "equation.json"
THRESHOLDS_JSON = "thresholds.json"
VALIDATION_TABLE = "validation.parquet"


def get_table_name(table: str, *, is_private: bool = False) -> str:
    """Return the path of `table`, such as "summary": of its exact copy if `is_private`, else of the shareable one."""
    return f"{PRIVATE_DIRECTORY}/{table}.parquet" if is_private else f"{table}.parquet"


def get_model_directory(model: str) -> str:
    return f"{MODELS_DIRECTORY}/{_validate_model_name(model)}"


def get_meds_export_name(model: str, split: int) -> str:
    return f"{MEDS_DIRECTORY}/{_validate_model_name(model)}-split-{int(split)}.parquet"


def _validate_model_name(model: str) -> str:
    """`model` may come from an untrusted run, and must not lead out of its directory."""
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w-]*", model):
        raise UserError(f"A model's name must consist of letters, digits, _ and -; got {model!r:.80}.")
    return model


# Glob patterns of the files that each step writes.
RECORD_FILES = f"{RECORDS_DIRECTORY}/*.*.*.json"
COHORT_FILES = (
    *(get_table_name(table) for table in ("flow", "accounting")),
    *(get_table_name(table, is_private=True) for table in ("flow", "accounting")),
    COHORT_TABLE,
    INGESTION_REPORT_TEXT,
    HISTORY_SUMMARY_TABLE,
)
RESULT_FILES = (
    RUN_JSON,
    *(get_table_name(table) for table in ("summary", "splits", "differences", "trials", "curves", "codes")),
    *(get_table_name(table, is_private=True) for table in ("summary", "splits")),
    PREDICTIONS_TABLE,
    ASSIGNMENTS_TABLE,
    THRESHOLDS_TABLE,
    f"{MODELS_DIRECTORY}/*/*",
)
_FIGURES = ("discrimination", "calibration", "splits", "onset", "flow", "codes", "search", "forest")
REPORT_FILES = (
    REPORT_HTML,
    VERDICT_JSON,
    OPERATING_METRICS_TABLE,
    EQUATIONS_CSV,
    f"{PRIVATE_DIRECTORY}/{EQUATIONS_CSV}",
    CHECKLIST_CSV,
    *(f"table.{suffix}" for suffix in ("csv", "md", "tex")),
    *(f"{FIGURES_DIRECTORY}/{figure}.svg" for figure in _FIGURES),
    MEDS_SUBJECTS_TABLE,
    f"{MEDS_DIRECTORY}/*-split-*.parquet",
)
RUN_FILES = COHORT_FILES + RESULT_FILES + REPORT_FILES
VALIDATION_FILES = (
    *RUN_FILES,
    CASE_MIX_TABLE,
    DEVELOPMENT_SUMMARY_TABLE,
    DEVELOPMENT_CASE_MIX_TABLE,
    DEVELOPMENT_PATIENTS_TABLE,
)
