"""The study file: the extract's location and format, and the cohort's definition."""

import io
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    InstanceOf,
    PlainSerializer,
    PrivateAttr,
    field_validator,
)

from mehpan_ray.arguments import require_type
from mehpan_ray.data.codes.systems import SYSTEMS
from mehpan_ray.data.cohort.definition import CohortRules, migrate_saved_rules
from mehpan_ray.data.data_argument import Data, InlineStudy, normalize_data
from mehpan_ray.data.schema import EVENT_TABLES, PAPER_TABLES, STATIC_FEATURES, EventTable
from mehpan_ray.data.sources import maps
from mehpan_ray.data.sources.compression import COMPRESSION_SUFFIXES
from mehpan_ray.data.sources.databases.base import Database
from mehpan_ray.data.sources.databases.detection import find_database_file, resolve_source
from mehpan_ray.data.study_fields import (
    MAX_DAY_COUNT,
    Section,
    TextList,
    split_commas,
)
from mehpan_ray.errors import UserError
from mehpan_ray.settings import read_yaml, validate_settings

MAX_EVENTS = 1_000_000
MAX_PREFIX_LENGTH = 1_000
MAX_MISSING_VALUES = 1_000
MAX_PATIENT_COLUMNS = 50  # in `subgroups`, and in `baseline_scores`
# A run saves both. One without them is of revision 1, and revision_1.py has what is needed to read it.
LABEL_REVISION = 2  # of the cohort rules and the shipped code sets
INPUT_REVISION = 3  # of how rows become a model's inputs; 3 added procedures, measurements and static features
INPUT_NAMES = (*(table.name for table in EVENT_TABLES), *STATIC_FEATURES)
_LABEL_DESIGN = "labels"  # the saved `cohort.design` where a labels table overrode it; no study file can set it


def _restore_null_items(value: Any) -> Any:
    """YAML reads an unquoted NULL in a list as None."""
    return ["NULL" if item is None else item for item in value] if isinstance(value, list) else value


def _check_column_names(names: list[str]) -> list[str]:
    for name in names:
        if not maps.normalize_label(name) or len(name) > 100:
            raise ValueError(f"a name has a letter or digit, and at most 100 characters; got {name!r:.80}.")
    return list(dict.fromkeys(names))


ColumnNames = Annotated[
    list[str], Field(max_length=MAX_PATIENT_COLUMNS), BeforeValidator(split_commas), AfterValidator(_check_column_names)
]
PrefixLength = Annotated[int, Field(ge=1, le=MAX_PREFIX_LENGTH)]


class CodePrefixes(Section):
    diagnosis_prefix: PrefixLength | None = None
    medication_prefix: PrefixLength | None = None


class Study(Section):
    source: Annotated[Path | InstanceOf[Database], PlainSerializer(str)] = Path()
    format: str | None = None
    files: dict[str, TextList] = {}
    ignore_files: TextList = []
    columns: dict[str, dict[str, str]] = {}
    encoding: str = "utf-8"
    date_format: str | dict[str, str] = {}
    decimal: Literal[".", ","] | None = None
    missing: Annotated[TextList, BeforeValidator(_restore_null_items)] = Field(
        default=[], max_length=MAX_MISSING_VALUES
    )
    unreadable: Literal["stop", "drop"] = "stop"
    maps: dict[Literal["kind", "type", "system", "sex", "label", "status"], dict[str, str]] = {}
    code_system: str | None = None
    history_years: int | None = Field(default=None, ge=0, le=150)
    date_shift_days: int | Literal["unknown"] | None = None
    zero_period: Literal["ongoing", "same_day"] | None = None  # the meaning of a drug period of 0 or less
    single_dose_codes: TextList = []  # the drugs that `zero_period: ongoing` does not apply to
    skip_checks: Annotated[list[Literal["row_limit", "leading_zeros"]], BeforeValidator(split_commas)] = []
    inputs: Annotated[list[str], BeforeValidator(split_commas)] | None = None  # None for all that the extract has
    subgroups: ColumnNames = []  # of `patients`
    baseline_scores: ColumnNames = []  # columns of `patients`, or codes of measurements
    score_entries: dict[str, str] = {}  # the series, CODE or CODE|UNIT, of a score that is a measurement
    # Procedures and measurements of this many days up to the index date are no inputs. None for the design's default.
    input_gap_days: int | None = Field(default=None, ge=0, le=MAX_DAY_COUNT)
    codes: CodePrefixes = CodePrefixes()
    max_events: int = Field(default=256, ge=1, le=MAX_EVENTS)
    cohort: CohortRules = CohortRules()
    input_revision: int = Field(default=INPUT_REVISION, ge=1, le=INPUT_REVISION)
    _truncates_inputs: bool = PrivateAttr(default=True)  # private, so that no study file can set it

    @property
    def source_path(self) -> Path:
        """The directory or Parquet file of a source that is not a database."""
        assert isinstance(self.source, Path)
        return self.source

    @property
    def event_tables(self) -> tuple[EventTable, ...]:
        """The tables that are read. One that `inputs` leaves out still shows when a patient was observed."""
        return EVENT_TABLES if self.input_revision > 2 else PAPER_TABLES

    @property
    def patient_column_names(self) -> list[str]:
        """The names that are looked for among the columns of `patients`."""
        return list(dict.fromkeys([*self.subgroups, *self.baseline_scores]))

    @property
    def truncates_inputs(self) -> bool:
        """Whether a `period` ends at the index date, and a diagnosis is dated at its `discharge_date`.

        False for the simulator, whose periods do not depend on outcomes, and to score with models fitted without it.
        """
        return self._truncates_inputs

    def copy_with_truncation(self, *, enabled: bool) -> "Study":
        study = self.model_copy()
        study._truncates_inputs = enabled
        return study

    @field_validator("date_shift_days", mode="before")
    @classmethod
    def _parse_date_shift(cls, value: Any) -> int | str:
        if value == "unknown":
            return value
        if re.fullmatch(r"\d{1,5}", str(value)) and int(value) <= MAX_DAY_COUNT:
            return int(value)
        raise ValueError(f"give the largest shift, from 0 to {MAX_DAY_COUNT} days, or `unknown`; got {value!r:.80}.")

    @field_validator("inputs")
    @classmethod
    def _check_inputs(cls, names: list[str] | None) -> list[str] | None:
        if names is None:
            return None
        given_names = {name.strip().lower() for name in names}
        if not given_names or not given_names <= set(INPUT_NAMES):
            raise ValueError(f"list one or more of {', '.join(INPUT_NAMES)}; got {names!r:.200}.")
        return [name for name in INPUT_NAMES if name in given_names]

    @field_validator("code_system")
    @classmethod
    def _check_code_system(cls, name: str) -> str:
        [index] = maps.map_values("system", [name], {}, SYSTEMS)
        if index < 1:
            raise ValueError(f"give one of {', '.join(SYSTEMS[1:])}; got {name!r:.80}.")
        return SYSTEMS[index]

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding. Examples are utf-8, utf-16, cp1252 and cp949.") from None
        return name

    @field_validator("maps")
    @classmethod
    def _check_map_targets(cls, values: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
        """The targets of `label` are checked with the labels table, since a saved run may supply the outcomes."""
        for column, targets in maps.TARGETS.items():
            for target in set(values.get(column, {}).values()) - set(targets):
                raise ValueError(f"a {column} is one of {', '.join(targets)}; got {target!r}.")
        return values

    def to_saved_settings(self, *, has_labels: bool) -> dict[str, Any]:
        """Return the settings that define a run's inputs and labels on any extract."""
        saved = self.model_dump(mode="json", include={"cohort", "codes", "max_events", "input_revision"})
        if self.input_revision > 2:
            saved |= self.model_dump(
                mode="json", include={"inputs", "baseline_scores", "score_entries", "input_gap_days"}
            )
        saved["label_revision"] = LABEL_REVISION
        if not self.truncates_inputs:
            saved["truncates_inputs"] = False
        if self.zero_period == "ongoing":
            saved |= self.model_dump(include={"zero_period", "single_dose_codes"})
        if has_labels:
            saved["cohort"]["design"] = _LABEL_DESIGN
        return saved

    def apply_resumed_revision(self, stored: dict[str, Any] | None) -> "Study":
        """Return this study at the input revision of the run with the settings `stored`, if its inputs allow that."""
        names_newer_inputs = self.baseline_scores or set(self.inputs or ()) - {table.name for table in PAPER_TABLES}
        if stored is None or stored.get("input_revision", 1) > 2 or names_newer_inputs:
            return self
        return self.model_copy(update={"input_revision": min(self.input_revision, 2)})

    def apply_saved_settings(self, saved: dict[str, Any]) -> "Study":
        """Return this study with the settings of `saved`, except the extract's `data_start` and `data_end`."""
        cohort = migrate_saved_rules(saved.get("cohort", {}))
        has_labels = has_label_design(saved)
        cohort |= {"use_labels": has_labels, "data_start": self.cohort.data_start, "data_end": self.cohort.data_end}
        if has_labels:
            cohort |= self.cohort.model_dump(include={"design", "histories_already_cut", "outcome_in_history"})
        settings = {
            "cohort": cohort,
            "codes": {
                name: length and min(length, MAX_PREFIX_LENGTH) for name, length in saved.get("codes", {}).items()
            },
            "max_events": min(saved.get("max_events", Study().max_events), MAX_EVENTS),
            "input_revision": saved.get("input_revision", 1),
            "inputs": saved.get("inputs", [table.name for table in PAPER_TABLES]),
            "baseline_scores": saved.get("baseline_scores", []),
            "input_gap_days": saved.get("input_gap_days", 0),
            "score_entries": saved.get("score_entries", {}),
            "zero_period": self.zero_period or saved.get("zero_period"),
            "single_dose_codes": self.single_dose_codes or saved.get("single_dose_codes", []),
        }
        validated = validate_settings(Study, settings, "The saved study")
        study = self.model_copy(update={name: getattr(validated, name) for name in settings})
        return study.copy_with_truncation(enabled=saved.get("truncates_inputs", validated.input_revision > 1))


def has_label_design(saved: dict[str, Any]) -> bool:
    """Whether the run with the settings `saved` took its labels from a labels table."""
    return saved.get("cohort", {}).get("design") == _LABEL_DESIGN


def open_study(data: Data) -> Study:
    """Return the study of `data`, with absolute paths. A directory may hold study.yaml."""
    data = normalize_data(data)
    if isinstance(data, InlineStudy):
        return _build_study(data.source, data.settings, Path(), "data")
    path = Path(data).expanduser()
    if not path.exists():
        raise UserError(
            f"{path} does not exist. --data takes a directory of tables, a database, a study file, or `simulated`."
        )
    if (path / "study.yaml").is_file():
        path /= "study.yaml"
    if path.is_dir() or path.suffix.lower() == ".parquet":
        return Study(source=path.resolve())
    if database := find_database_file(path):
        return Study(source=database)
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".dta", ".sas7bdat", ".xpt", *COMPRESSION_SUFFIXES):
        raise UserError(f"{path} is one file. Give --data the directory that holds the tables, or a study file.")
    settings = read_yaml(path, as_text=True)
    source = settings.pop("source", None) or "."  # never given to pydantic, whose errors quote their input
    require_type(f"{path}: source", source, str, "a path or a URL")
    return _build_study(resolve_source(source, path.parent), settings, path.parent, path)


def _build_study(source: Path | Database, settings: dict[str, Any], base_directory: Path, origin: object) -> Study:
    study = validate_settings(Study, settings, origin)
    if isinstance(source, Path) and not source.exists():
        raise UserError(f"{origin}: source {source} does not exist. Give it relative to {base_directory.resolve()}.")
    resolved: dict[str, Any] = {"source": source}
    if study.format and study.format.lower().endswith(".sql"):
        resolved["format"] = str((base_directory / study.format).resolve())
    return study.model_copy(update=resolved)
