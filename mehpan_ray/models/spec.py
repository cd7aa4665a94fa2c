"""`ModelSpec` and its parts. This module imports no numerical library, so that validating a search space is fast."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, TypeGuard, get_args

from mehpan_ray.data.schema import Schema
from mehpan_ray.errors import UserError

if TYPE_CHECKING:
    from mehpan_ray.data.packed import Histories
    from mehpan_ray.training.fit_inputs import FitInputs, SavedScorer, Scorer, TrainOutput

ParameterValue = int | float | str | bool | None
ParameterValues = Mapping[str, Any]  # each value is a ParameterValue
ReferenceRole = Literal["demographics", "record_size"]
_MODEL_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]{0,63}")  # the name is part of file names


def is_parameter_value(value: object) -> TypeGuard[ParameterValue]:
    """Return whether `value` is a scalar that JSON can store."""
    return math.isfinite(value) if isinstance(value, float) else value is None or isinstance(value, int | str)


@dataclass(frozen=True)
class Parameter:
    """A hyperparameter. The first of these rules that applies defines its values:

    - With `convert`, any JSON scalar that it accepts. It returns the value to use, or raises ValueError.
    - With `choices`, one of them.
    - With a boolean `default`, true or false.
    - Otherwise a number of the type of `default`, from `low` to `high`.
    """

    default: ParameterValue
    low: float = -math.inf
    high: float = math.inf
    choices: tuple[ParameterValue, ...] = ()
    convert: Callable[[ParameterValue], ParameterValue] | None = None

    def validate_value(self, name: str, value: object) -> Any:
        """Return `value` in the parameter's type, or raise UserError. A range is of integers if both limits are."""
        if self.convert is not None:
            if not is_parameter_value(value):
                raise UserError(f"{name} must be a finite number, a word, true, false or null; got {value!r}.")
            try:
                return self.convert(value)
            except ValueError as error:
                raise UserError(f"{name} cannot be {value!r}. {error}") from None
        if self.choices or isinstance(self.default, bool):
            return self._validate_choice(name, value)
        return self._validate_number(name, value)

    def _validate_choice(self, name: str, value: object) -> ParameterValue:
        choices = self.choices or (True, False)
        for choice in choices:
            if choice == value and isinstance(choice, bool) == isinstance(value, bool):
                return choice
        raise UserError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}.")

    def _validate_number(self, name: str, value: object) -> float:
        is_integer = isinstance(self.default, int)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not -math.inf < value < math.inf
            or not self.low <= value <= self.high
            or (is_integer and value % 1 != 0)
        ):
            type_name = "a whole number" if is_integer else "a number"
            raise UserError(f"{name} must be {type_name} from {self.low:g} to {self.high:g}; got {value!r}.")
        return int(value) if is_integer else float(value)


@dataclass(frozen=True)
class LazyFunction:
    """A function that is imported from `reference`, "package.module:name", when it is first called."""

    reference: str

    def __call__(self, *arguments: Any) -> Any:
        return resolve_name(self.reference)(*arguments)


@dataclass(frozen=True)
class LinearCost:
    """An estimate of a fit's seconds that depends on no parameter."""

    seconds_per_million_events: float

    def __call__(self, parameters: ParameterValues, event_count: float) -> float:
        return event_count / 1e6 * self.seconds_per_million_events


@dataclass(frozen=True, kw_only=True)
class LinearMemory:
    """An estimate of a fit's peak bytes, excluding the interpreter, its libraries and the shared cohort."""

    bytes_per_event: float
    bytes_per_patient: float = 0.0
    fixed_bytes: float = 0.0

    def __call__(self, parameters: ParameterValues, event_count: float, patient_count: float) -> float:
        return self.fixed_bytes + event_count * self.bytes_per_event + patient_count * self.bytes_per_patient


_DEFAULT_MEMORY = LinearMemory(bytes_per_event=30, fixed_bytes=100e6)


@dataclass(frozen=True, kw_only=True)
class GpuSupport:
    measure_epoch_seconds: Callable[["FitInputs"], float]  # on `FitInputs.device`, for job placement
    list_messages: Callable[[], list[str]] = list  # notices from this process's fits


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelSpec:
    """A model's declaration. `check_model_spec` tests its `fit` and `load` against the contract."""

    name: str
    title: str
    fit: Callable[["FitInputs"], "TrainOutput"]
    load: Callable[["SavedScorer"], "Scorer"]
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    revision: int = 1  # incremented when a change makes old and new fits incomparable
    inputs: tuple[str, ...] | None = None  # the tables and static features that it needs; None for the study's defaults
    optional_inputs: tuple[str, ...] = ()  # read after `inputs`, where the study has them
    # Given `inputs`, returns why the model cannot be fitted to them, or None if it can.
    find_missing_data: Callable[["Histories", Schema], str | None] | None = None
    is_cross_fitted: bool = False  # it trains on `FitInputs.cross_fit_rows`, and returns `TrainOutput.train_logit`
    reads_corpus: bool = False  # it pre-trains on `Fold.corpus`
    can_prune: bool = False  # it calls `FitInputs.should_continue` after each epoch, and has a `batch_size`
    gpu: GpuSupport | None = None
    has_compiled_kernels: bool = False  # one worker on each node compiles them first
    estimate_seconds: Callable[[ParameterValues, float], float] = LinearCost(10.0)  # on one core, by training events
    # Peak bytes, by the parameters and the numbers of training events and training patients.
    estimate_bytes: Callable[[ParameterValues, float, float], float] = _DEFAULT_MEMORY
    is_control: bool = False  # it has no medical content, and is never recommended
    reference_role: ReferenceRole | None = None  # a report's verdict compares the recommended model with it
    complexity_rank: int = 50  # of models that tie, the lowest is recommended: 0 to 9 for a formula, 10 if linear
    description: str = ""  # for the report's methods paragraph; the title if empty
    color: str = ""  # in figures; one is assigned if empty
    published_scores: Mapping[str, float] = field(default_factory=dict)  # its row in the paper's Table 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _MODEL_NAME_PATTERN.fullmatch(self.name):
            raise UserError(
                "A model's name must be a lowercase letter followed by up to 63 lowercase letters, digits or "
                f"underscores; got {self.name!r}."
            )
        try:
            self._validate_fields()
            self._validate_parameters()
        except UserError as error:
            raise UserError(f"The ModelSpec of {self.name} is invalid: {error}") from None

    def is_pretrained(self, parameters: ParameterValues) -> bool:
        return self.reads_corpus and parameters.get("pretraining") != "none"

    def _validate_fields(self) -> None:
        if not isinstance(self.title, str) or not self.title:
            raise UserError(f"title must be a non-empty string; got {self.title!r}.")
        for name in ("fit", "load", "estimate_seconds", "estimate_bytes"):
            if not callable(getattr(self, name)):
                raise UserError(f"{name} must be callable; got {getattr(self, name)!r}.")
        if type(self.revision) is not int or self.revision < 1:
            raise UserError(f"revision must be a positive integer; got {self.revision!r}.")
        if self.inputs is not None and not (
            isinstance(self.inputs, tuple)
            and all(isinstance(name, str) for name in self.inputs)
            and 0 < len(self.inputs) == len(set(self.inputs))
        ):
            raise UserError(f"inputs must be None or a non-empty tuple of distinct input names; got {self.inputs!r}.")
        if not isinstance(self.optional_inputs, tuple) or set(self.optional_inputs) & set(self.inputs or ()):
            raise UserError(f"optional_inputs must be a tuple of names not in inputs; got {self.optional_inputs!r}.")
        if self.reference_role not in (None, *get_args(ReferenceRole)):
            raise UserError(
                f"reference_role must be None or in {get_args(ReferenceRole)}; got {self.reference_role!r}."
            )
        if type(self.complexity_rank) is not int:
            raise UserError(f"complexity_rank must be an integer; got {self.complexity_rank!r}.")

    def _validate_parameters(self) -> None:
        for name, parameter in self.parameters.items():
            if not isinstance(name, str) or not isinstance(parameter, Parameter):
                raise UserError(f"parameters must map names to Parameter objects; got {name!r}: {parameter!r}.")
            if not all(map(is_parameter_value, (parameter.default, *parameter.choices))):
                raise UserError(f"the default and choices of {name} must be finite numbers, words, booleans or None.")
            if isinstance(parameter.default, str | None) and not parameter.choices and parameter.convert is None:
                raise UserError(f"{name} has the default {parameter.default!r}, so it needs choices.")
            parameter.validate_value(f"the default of {name}", parameter.default)
        if self.can_prune and "batch_size" not in self.parameters:
            raise UserError("can_prune=True requires a batch_size parameter.")

    def complete_parameters(self, values: ParameterValues) -> dict[str, Any]:
        """Return every parameter's value: those of `values`, validated, and the defaults of the rest."""
        if unknown := sorted(values.keys() - self.parameters.keys()):
            names = ", ".join(self.parameters) or "none"
            raise UserError(f"{self.name} has no parameter {unknown[0]!r}. It has: {names}.")
        return {
            name: parameter.validate_value(name, values[name]) if name in values else parameter.default
            for name, parameter in self.parameters.items()
        }

    def get_input_names(self, schema: Schema) -> tuple[str, ...]:
        """Return the tables and static features that the model reads in a study with `schema`."""
        available = (*schema.table_names, *schema.static_features)
        optional = (name for name in self.optional_inputs if name in available)
        return tuple(dict.fromkeys((*(self.inputs or schema.default_inputs), *optional)))

    def describe_unavailability(self, histories: "Histories", schema: Schema) -> str | None:
        """Return a sentence on why the model cannot be fitted to this cohort, or None if it can."""
        available = (*schema.table_names, *schema.static_features)
        names = self.get_input_names(schema)
        if missing := [name for name in names if name not in available]:
            return f"{self.name} reads {', '.join(map(repr, missing))}, but the study has only: {', '.join(available)}."
        return self.find_missing_data(histories.select_inputs(names), schema) if self.find_missing_data else None

    def to_metadata(self, schema: Schema | None = None) -> dict[str, Any]:
        """Return the fields that a report needs. run.json stores them, so that opening a run loads no user's code."""
        return {
            "title": self.title,
            "description": self.description or self.title,
            "color": self.color,
            "is_control": self.is_control,
            "reference_role": self.reference_role,
            "is_cross_fitted": self.is_cross_fitted,
            "complexity_rank": self.complexity_rank,
            "published_scores": dict(self.published_scores),
            **({} if schema is None else {"inputs": list(self.get_input_names(schema))}),
        }


def build_published_scores(*values: float) -> dict[str, float]:
    return dict(zip(("Precision", "Recall", "F1", "“AUC”", "Minutes"), values, strict=True))
