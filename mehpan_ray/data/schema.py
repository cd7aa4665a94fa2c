"""What a study has: its outcomes, event tables, static features and horizon."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

NONE = 0  # the label of a patient with no outcome; outcome i has label i + 1, and `Schema.censored_label` follows them
MAX_OUTCOME_COUNT = 8
MAX_OUTCOME_NAME_LENGTH = 40
MIN_CLASS_COUNT = 30  # of cases, and of controls, for a cohort to be split
DAYS_PER_YEAR = 365
KINDS = ("unknown", "outpatient", "inpatient", "emergency", "other")
TYPES = ("unknown", "pill", "injection", "infusion", "other")
ACUTE_KINDS = tuple(KINDS.index(name) for name in ("inpatient", "emergency"))
_RESERVED_LABELS = ("none", "censored", "case", "unknown")
_INTERVAL_SUFFIXES = ("low", "high", "sd")  # the summary's `auroc_NAME_low`, and `auroc_low` itself
_OTHER_AUROC_NAMES = ("which", r"year_\d+")  # patterns of the other `auroc_NAME` columns


def check_outcome_names(names: Sequence[str]) -> None:
    """Raise ValueError unless each of `names` can be a label and name the columns `p_NAME` and `auroc_NAME`."""
    if not 1 <= len(names) <= MAX_OUTCOME_COUNT:
        raise ValueError(f"a study has 1 to {MAX_OUTCOME_COUNT} outcomes; got {len(names)}.")
    for name in names:
        if not (isinstance(name, str) and re.fullmatch("[a-z][a-z0-9_]*", name)) or len(name) > MAX_OUTCOME_NAME_LENGTH:
            raise ValueError(
                f"an outcome's name is a lower-case letter followed by lower-case letters, digits or underscores, "
                f"and has at most {MAX_OUTCOME_NAME_LENGTH} characters; got {name!r:.80}."
            )
    labels = {label: label for label in _RESERVED_LABELS}  # a labels table is matched without underscores
    other_names = "|".join(_OTHER_AUROC_NAMES)
    suffixes = "|".join(_INTERVAL_SUFFIXES)
    for name in names:
        if label := labels.get(name.replace("_", "")):
            raise ValueError(f"the outcome name {name!r} collides with the label {label!r}. Rename the outcome.")
        labels[name.replace("_", "")] = name
        if re.fullmatch(f"{other_names}|(({other_names}|{'|'.join(names)})_)?({suffixes})", name):
            raise ValueError(
                f"the outcome name {name!r} collides with the result column auroc_{name}. Rename the outcome."
            )


@dataclass(frozen=True, kw_only=True)
class EventTable:
    name: str
    kinds: tuple[str, ...]  # the values of `Events.kind`


DIAGNOSES = EventTable(name="diagnoses", kinds=KINDS)
MEDICATIONS = EventTable(name="medications", kinds=TYPES)
PROCEDURES = EventTable(name="procedures", kinds=KINDS)
MEASUREMENTS = EventTable(name="measurements", kinds=("exact", "below", "above"))  # `<5` is below, with the value 5
PAPER_TABLES = (DIAGNOSES, MEDICATIONS)  # every study has both, and either can be empty
EVENT_TABLES = (*PAPER_TABLES, PROCEDURES, MEASUREMENTS)
UNIT_SEPARATOR = "|"  # a measurement's entry in `Events.vocabulary` is CODE, or CODE|UNIT
AGE = "age"  # in years on the index date
SEX = "sex"  # 1 for male and 0 for female
STATIC_FEATURES = (AGE, SEX)
SCORE_PREFIX = "score:"  # of a static feature from `baseline_scores`, which only a model that names it reads


@dataclass(frozen=True, kw_only=True)
class Schema:
    """Attached to the packed arrays, and saved with each model and each run."""

    outcomes: tuple[str, ...]
    horizon_days: int | None  # None where onset dates are unknown
    tables: tuple[EventTable, ...] = PAPER_TABLES
    static_features: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_outcome_names(self.outcomes)

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each value of `Outcomes.label`."""
        return ("none", *self.outcomes, "censored")

    @property
    def censored_label(self) -> int:
        return len(self.outcomes) + 1

    @property
    def table_names(self) -> tuple[str, ...]:
        return tuple(table.name for table in self.tables)

    @property
    def default_inputs(self) -> tuple[str, ...]:
        """The tables and static features that a model reads unless it names its own."""
        return (*self.table_names, *(name for name in self.static_features if not name.startswith(SCORE_PREFIX)))

    def to_json(self) -> dict[str, Any]:
        return {
            "outcomes": list(self.outcomes),
            "horizon_days": self.horizon_days,
            "tables": {table.name: list(table.kinds) for table in self.tables},
            "static_features": list(self.static_features),
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Schema":
        return cls(
            outcomes=tuple(content["outcomes"]),
            horizon_days=content["horizon_days"],
            tables=tuple(EventTable(name=name, kinds=tuple(kinds)) for name, kinds in content["tables"].items()),
            static_features=tuple(content["static_features"]),
        )
