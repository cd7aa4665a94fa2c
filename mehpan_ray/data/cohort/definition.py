"""The `cohort` section of a study file."""

import re
from datetime import date
from typing import Any, Literal

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from mehpan_ray.data.codes import sets as code_sets
from mehpan_ray.data.codes.shipped_sets import DEFAULT_OUTCOMES
from mehpan_ray.data.codes.treatment_sets import parse_treatment_item
from mehpan_ray.data.schema import KINDS, MEDICATIONS, PROCEDURES, check_outcome_names
from mehpan_ray.data.study_fields import (
    MAX_DAY_COUNT,
    MAX_YEAR,
    MIN_YEAR,
    Date,
    Section,
    TextList,
    parse_date,
    split_commas,
)

TREATMENT_TABLES = (MEDICATIONS.name, PROCEDURES.name)
SOURCE_KEYS = ("codes", *TREATMENT_TABLES, "death_causes")  # the keys of a definition that list codes
MAX_RECORD_COUNT = 10_000
MAX_AGE_LIMIT = 150
# They are saved only if set, so that the settings of a study without them equal those of an earlier release.
_OPTIONAL_RULES = ("exclude", "min_age", "max_age", "washout_days", "gap_days")


class Definition(Section):
    """The records that establish a condition. A plain code set stands for `{codes: SET}`."""

    codes: TextList = []  # of diagnoses and, for an outcome, of causes of death
    medications: TextList = []
    procedures: TextList = []
    death_causes: TextList = []
    kinds: TextList = []  # of the visit of a diagnosis or a procedure; empty for all
    min_count: int = Field(default=1, ge=1, le=MAX_RECORD_COUNT)  # of distinct days that have a record
    within_days: int | None = Field(default=None, ge=1, le=MAX_DAY_COUNT)  # from the first of those days to the last

    @property
    def source_keys(self) -> tuple[str, ...]:
        return tuple(key for key in SOURCE_KEYS if getattr(self, key))

    @property
    def code_items(self) -> list[str]:
        """The items of `codes` that `parse_code_set` takes."""
        return self.codes

    @model_validator(mode="before")
    @classmethod
    def _parse_code_set(cls, value: Any) -> Any:
        if isinstance(value, Definition):
            return value
        mapping = value if isinstance(value, dict) else {"codes": value}
        if unknown_keys := [key for key in mapping if key not in cls.model_fields]:
            raise ValueError(
                f"the keys of a definition are {', '.join(cls.model_fields)}; got {unknown_keys[0]!r:.80}."
            )
        if all(mapping.get(key) is None for key in SOURCE_KEYS):
            raise ValueError(
                f"give a code set, as in [I50.x, 428.x], or a mapping with one of {', '.join(SOURCE_KEYS)}. "
                "An outcome that only a labels table has is []."
            )
        return mapping

    @field_validator("kinds")
    @classmethod
    def _check_kinds(cls, kinds: list[str]) -> list[str]:
        if unknown_kinds := [kind for kind in kinds if kind.lower() not in KINDS]:
            raise ValueError(f"a kind is one of {', '.join(KINDS)}; got {unknown_kinds[0]!r:.80}.")
        return [kind.lower() for kind in kinds]

    @model_validator(mode="after")
    def _check_definition(self) -> "Definition":
        code_sets.parse_code_set(self.code_items)
        code_sets.parse_cause_set(self.death_causes)
        for item in (*self.medications, *self.procedures):
            parse_treatment_item(item)
        if self.kinds and not (self.codes or self.procedures):
            raise ValueError("`kinds` restricts `codes` and `procedures`, and the definition has neither.")
        if self.min_count > 1 and self.source_keys == ("death_causes",):
            raise ValueError(f"min_count must be 1 with only `death_causes`; got {self.min_count}.")
        if self.within_days and not 2 <= self.min_count <= self.within_days + 1:
            raise ValueError(
                "within_days is the longest time from the first to the last of min_count records on different days, "
                f"so min_count must be from 2 to {self.within_days + 1}; got {self.min_count}."
            )
        return self

    @model_serializer
    def _serialize_definition(self) -> list[str] | dict[str, Any]:
        values = {key: value for key, value in self if value != Definition.model_fields[key].default}
        return self.codes if values.keys() <= {"codes"} else values


class EntryDefinition(Definition):
    """Its `codes` may be `any`."""

    @property
    def code_items(self) -> list[str]:
        return [] if self.codes == ["any"] else self.codes

    @field_validator("codes")
    @classmethod
    def _parse_any(cls, items: list[str]) -> list[str]:
        return ["any"] if [item.lower() for item in items] == ["any"] else items

    @model_validator(mode="after")
    def _check_not_empty(self) -> "EntryDefinition":
        if not self.source_keys:
            raise ValueError("give at least one code, or `any`.")
        return self


class CohortRules(Section):
    design: Literal["landmark", "case_control"] = "landmark"
    entry: EntryDefinition = EntryDefinition(codes=["hypertension"])
    exclude: Definition = Definition(codes=[])
    min_age: int | None = Field(default=None, ge=0, le=MAX_AGE_LIMIT)
    max_age: int | None = Field(default=None, ge=0, le=MAX_AGE_LIMIT)
    washout_days: int = Field(default=0, ge=0, le=MAX_DAY_COUNT)
    gap_days: int = Field(default=0, ge=0, le=MAX_DAY_COUNT)
    outcomes: dict[str, Definition] | None = None  # replaces the next two; read `outcome_definitions`
    cardiovascular: Definition = Definition(codes=["cardiovascular"])
    cerebrovascular: Definition = Definition(codes=["cerebrovascular"])
    index: int | date = 365
    horizon_days: int = Field(default=1825, ge=1, le=MAX_DAY_COUNT)
    observation_gap_days: int = Field(default=31, ge=0, le=MAX_DAY_COUNT)
    data_start: Date | None = None
    data_end: Date | None = None
    use_labels: bool = True
    histories_already_cut: bool = False
    outcome_in_history: Literal["stop", "exclude"] = "stop"

    @property
    def outcome_definitions(self) -> dict[str, Definition]:
        """Each outcome's definition by its name, in the order of `Schema.outcomes`."""
        return self.outcomes or {name: getattr(self, name) for name in DEFAULT_OUTCOMES}

    @property
    def outcome_code_sets(self) -> dict[str, list[str]]:
        return {name: definition.codes for name, definition in self.outcome_definitions.items()}

    @property
    def definitions(self) -> dict[str, Definition]:
        """The entry, the exclusions and then the outcomes, each by its key in the study file."""
        section = "cohort.outcomes" if self.outcomes else "cohort"
        outcomes = {f"{section}.{name}": definition for name, definition in self.outcome_definitions.items()}
        return {"cohort.entry": self.entry, "cohort.exclude": self.exclude} | outcomes

    @property
    def treatment_tables(self) -> tuple[str, ...]:
        """The tables of TREATMENT_TABLES that a definition reads."""
        used_keys = {key for definition in self.definitions.values() for key in definition.source_keys}
        return tuple(table for table in TREATMENT_TABLES if table in used_keys)

    @field_validator("index", mode="before")
    @classmethod
    def _parse_index(cls, value: Any) -> int | date:
        if re.fullmatch(r"\d{1,5}", str(value)) and int(value) <= MAX_DAY_COUNT:
            return int(value)
        try:
            return parse_date(value)
        except ValueError:
            raise ValueError(
                f"give 0 to {MAX_DAY_COUNT} days after entry, or a date as 2015-01-31 with a year from {MIN_YEAR} to "
                f"{MAX_YEAR}; got {value!r:.80}."
            ) from None

    @field_validator("outcomes", mode="before")
    @classmethod
    def _check_outcome_names(cls, outcomes: Any) -> Any:
        if not isinstance(outcomes, dict):
            raise ValueError(f"map each name to a code set, as in {{heart_failure: [I50.x]}}; got {outcomes!r:.80}.")
        check_outcome_names(list(outcomes))
        return outcomes

    @model_validator(mode="after")
    def _check_outcome_conflict(self) -> "CohortRules":
        if self.outcomes and (names := [name for name in DEFAULT_OUTCOMES if name in self.model_fields_set]):
            raise ValueError(
                f"`outcomes` replaces the default outcomes, so `{names[0]}` cannot be given with it. "
                f"Move `{names[0]}` under `outcomes`, or remove it."
            )
        return self

    @model_serializer(mode="wrap")
    def _serialize_rules(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Write either `outcomes` or the default outcomes' keys, so that the result is valid input."""
        unused_keys = [*DEFAULT_OUTCOMES] if self.outcomes else ["outcomes"]
        unused_keys += [key for key in _OPTIONAL_RULES if getattr(self, key) == CohortRules.model_fields[key].default]
        return {key: value for key, value in serialize(self).items() if key not in unused_keys}

    @model_validator(mode="after")
    def _check_ranges(self) -> "CohortRules":
        if self.data_start and self.data_end and self.data_start > self.data_end:
            raise ValueError(f"data_start ({self.data_start}) must not be after data_end ({self.data_end}).")
        if self.min_age is not None and self.max_age is not None and self.min_age > self.max_age:
            raise ValueError(f"min_age ({self.min_age}) must not exceed max_age ({self.max_age}).")
        if self.design == "landmark" and self.gap_days >= self.horizon_days:
            raise ValueError(
                f"gap_days ({self.gap_days}) must be less than horizon_days ({self.horizon_days}), "
                "since both count from the index date."
            )
        return self


def migrate_saved_rules(saved_rules: dict[str, Any]) -> dict[str, Any]:
    """Return the `cohort` section of a run's saved settings, with code sets that the current parser accepts."""
    return saved_rules | {
        key: [code_sets.migrate_item(item) for item in split_commas(saved_rules[key])]
        for key in saved_rules.keys() & {"entry", *DEFAULT_OUTCOMES}
        if not isinstance(saved_rules[key], dict) and saved_rules[key] != ["any"]
    }
