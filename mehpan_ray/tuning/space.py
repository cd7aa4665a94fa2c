"""Search spaces: the models, the number of trials for each, and the values that each parameter may take."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeGuard

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from mehpan_ray.data.schema import Schema
from mehpan_ray.errors import UserError
from mehpan_ray.models.plugins import PluginModel, is_plugin_reference, load_plugin_model
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.models.spec import ModelSpec, Parameter
from mehpan_ray.search_spaces import SHIPPED_SPACES
from mehpan_ray.settings import read_yaml, validate_settings

MAX_TRIAL_COUNT = 10_000
EDGE_FRACTION = 0.05  # of a range, on its own scale, within which a value is at its edge
_BOOLEANS = {"true": True, "false": False}


def _parse_scalar(value: object) -> object:
    """Convert text that spells an int, float or bool. Unlike in YAML 1.1, 064 is 64 and 1e-2 is a float."""
    if not isinstance(value, str):
        return value
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(value)
    return _BOOLEANS.get(value.lower(), value)


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _parse_bound(value: object) -> float:
    bound = _parse_scalar(value)
    if not is_number(bound) or abs(bound) == math.inf:
        raise ValueError(f"must be a finite number; got {value!r:.80}.")
    return bound


class Range(BaseModel):
    """After validation against a parameter, int bounds mean that only integers are drawn."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    low: Annotated[int | float, BeforeValidator(_parse_bound)]
    high: Annotated[int | float, BeforeValidator(_parse_bound)]
    log: bool = False

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


def _classify_values(values: object) -> str:
    if isinstance(values, dict):
        return "range"
    return "choice" if isinstance(values, list) else "constant"


_Values = Annotated[
    Annotated[Range, Tag("range")]
    | Annotated[list[str | None], Tag("choice")]
    | Annotated[str | None, Tag("constant")],
    Discriminator(_classify_values),
]


class _SpaceFile(BaseModel):
    model_config = ConfigDict(extra="forbid")
    models: Annotated[
        list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), Field(min_length=1)
    ]
    trials: int = Field(20, ge=0, le=MAX_TRIAL_COUNT)
    parameters: Annotated[dict[str, _Values], BeforeValidator(lambda value: value or {})] = {}


@dataclass(frozen=True, kw_only=True)
class ModelSpace:
    spec: ModelSpec
    default_values: dict[str, Any]  # of all the model's parameters
    constants: dict[str, Any]  # including the default of each parameter that the space omits
    searched: dict[str, Range | list[Any]]  # numeric choices are in ascending order
    plugin: PluginModel | None = None
    stored_metadata: dict[str, Any] | None = None  # if the run's version of the code is not loaded

    @property
    def model(self) -> str:
        return self.spec.name

    @property
    def is_runnable(self) -> bool:
        return self.stored_metadata is None

    def get_metadata(self, schema: Schema) -> dict[str, Any]:
        """Return the model's entry in run.json, which may be shared and so holds no directory name."""
        if self.stored_metadata is not None:
            return self.stored_metadata
        return self.spec.to_metadata(schema) | ({"plugin": Path(self.plugin.reference).name} if self.plugin else {})

    @property
    def defaults(self) -> dict[str, Any]:
        """The parameters of a fit without a search."""
        return self.default_values | self.constants

    @property
    def initial_parameters(self) -> dict[str, Any]:
        """The parameters of the first trial: the defaults, or the nearest values in the space."""
        nearest = {name: _find_nearest(self.default_values[name], values) for name, values in self.searched.items()}
        return self.constants | nearest

    @property
    def largest_parameters(self) -> dict[str, Any]:
        """`initial_parameters`, with every numeric parameter at its upper bound."""
        return self.initial_parameters | {
            name: values.high if isinstance(values, Range) else values[-1]
            for name, values in self.searched.items()
            if isinstance(values, Range) or is_ordinal(values)
        }

    def find_range_edges(self, parameters: Mapping[str, Any]) -> dict[str, Literal["low", "high"]]:
        """Return the end of its range at which each of `parameters` lies, unless the model allows nothing beyond it."""
        edges: dict[str, Literal["low", "high"]] = {}
        for name, values in self.searched.items():
            if isinstance(values, Range):
                low, high, scale = values.low, values.high, math.log if values.log else float
                position = (scale(parameters[name]) - scale(low)) / (scale(high) - scale(low))
            elif is_ordinal(values) and len(values) > 2:  # of two choices, either is an edge
                low, high = values[0], values[-1]
                position = {low: 0.0, high: 1.0}.get(parameters[name], 0.5)
            else:
                continue
            limits = self.spec.parameters.get(name, Parameter(0))
            if position <= EDGE_FRACTION and low > min(filter(is_number, limits.choices), default=limits.low):
                edges[name] = "low"
            elif position >= 1 - EDGE_FRACTION and high < max(filter(is_number, limits.choices), default=limits.high):
                edges[name] = "high"
        return edges

    def to_json(self) -> dict[str, Any]:
        return self.constants | {
            name: values.model_dump() if isinstance(values, Range) else values for name, values in self.searched.items()
        }


@dataclass(frozen=True, kw_only=True)
class Space:
    name: str
    trials: int  # for each model
    models: dict[str, ModelSpace]

    @property
    def plugins(self) -> dict[str, PluginModel]:
        return {model: space.plugin for model, space in self.models.items() if space.plugin}

    def list_corpus_readers(self) -> list[str]:
        return [model for model, space in self.models.items() if space.spec.reads_corpus]

    def list_candidates(self) -> list[str]:
        """Return the models that may be recommended, from the simplest. Equal ranks are in the order of their names."""
        specs = [space.spec for space in self.models.values() if not space.spec.is_control]
        return [spec.name for spec in sorted(specs, key=lambda spec: (spec.complexity_rank, spec.name))]


def load_space(space: str | Path) -> Space:
    """Load a shipped space by name, or a YAML file. This imports the plugins that the file lists."""
    path = SHIPPED_SPACES.get(str(space), Path(space).expanduser())
    if not path.is_file():
        names = ", ".join(SHIPPED_SPACES)
        raise UserError(f"There is no search space {str(space)!r}. Give a YAML file, or one of {names}.")
    file = validate_settings(_SpaceFile, read_yaml(path, as_text=True), path)
    try:
        models = [
            load_plugin_model(entry, path.parent) if is_plugin_reference(entry) else entry for entry in file.models
        ]
        return make_space(models, file.parameters, trials=file.trials, name=path.stem)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error.__cause__


def make_space(
    models: Sequence[str | PluginModel], parameters: Mapping[str, Any], *, trials: int, name: str = "space"
) -> Space:
    """Each of `models` is a shipped model's name or a loaded plugin, and gets those of `parameters` that it has."""
    spaces: dict[str, ModelSpace] = {}
    for model in models:
        space = _make_model_space(model, parameters)
        earlier = spaces.setdefault(space.model, space)
        if earlier.plugin and space.plugin and earlier.spec is not space.spec:
            raise UserError(
                f"{earlier.plugin.reference} and {space.plugin.reference} both have the name {space.model!r}. "
                "Give one of them another name."
            )
    known_names = list(dict.fromkeys(key for space in spaces.values() for key in space.default_values))
    for unknown_name in parameters.keys() - known_names:
        matches = get_close_matches(unknown_name, known_names, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else f"They have: {', '.join(known_names) or 'none'}."
        raise UserError(f"none of the models listed has a parameter {unknown_name!r}. {hint}")
    return Space(name=name, trials=trials, models=spaces)


def parse_stored_parameters(content: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `ModelSpace.to_json`."""
    return {name: Range(**values) if isinstance(values, dict) else values for name, values in content.items()}


def select_searched(parameters: Mapping[str, Any]) -> dict[str, Range | list[Any]]:
    return {name: values for name, values in parameters.items() if isinstance(values, Range | list)}


def count_grid_points(searched: Mapping[str, Range | list[Any]]) -> float:
    """Return the number of distinct parameter settings, which is infinite if any range is of floats."""
    return math.prod(
        len(values) if isinstance(values, list) else values.high - values.low + 1 if values.is_integer else math.inf
        for values in searched.values()
    )


def includes_values(values: Any, other: Any) -> bool:
    """Return whether `values` allows all of `other`. Each is a `Range`, a list of choices, or a constant."""
    if not isinstance(values, Range):
        choices = values if isinstance(values, list) else [values]
        if isinstance(other, Range):
            size = count_grid_points({"": other})
            return size <= len(choices) and all(other.low + step in choices for step in range(int(size)))
        return all(value in choices for value in (other if isinstance(other, list) else [other]))
    members = [other.low, other.high] if isinstance(other, Range) else other if isinstance(other, list) else [other]
    return all(
        is_number(value) and values.low <= value <= values.high and (isinstance(value, int) or not values.is_integer)
        for value in members
    )


def is_ordinal(choices: list[Any]) -> bool:
    return all(map(is_number, choices))


def find_choice_index(choices: list[Any], value: Any) -> int:
    """Prefer a choice of the same type: True, 1 and 1.0 are equal in Python, and differ to scikit-learn."""
    indices = [index for index, choice in enumerate(choices) if choice == value]
    return min(indices, key=lambda index: type(choices[index]) is not type(value))


def _make_model_space(model: str | PluginModel, parameters: Mapping[str, Any]) -> ModelSpace:
    spec = get_model_spec(model) if isinstance(model, str) else model.load_spec()
    default_values = spec.complete_parameters({})
    validated = {
        name: _validate_values(name, parameter, parameters[name])
        for name, parameter in spec.parameters.items()
        if name in parameters
    }
    searched = select_searched(validated)
    return ModelSpace(
        spec=spec,
        default_values=default_values,
        constants={name: value for name, value in (default_values | validated).items() if name not in searched},
        searched=searched,
        plugin=None if isinstance(model, str) else model,
    )


def _validate_values(name: str, parameter: Parameter, values: Any) -> Any:
    """Return a `Range`, a list of two or more choices, or a constant."""
    if isinstance(values, Range):
        return _validate_range(name, parameter, values)
    choices = [
        parameter.validate_value(name, value if value in parameter.choices else _parse_scalar(value))
        for value in (values if isinstance(values, list) else [values])
    ]
    if not choices:
        raise UserError(f"{name} is an empty list. Give it values, or omit it.")
    choices = [choice for _, choice in sorted({json.dumps(choice): choice for choice in choices}.items())]
    if len(choices) == 1:
        return choices[0]
    return sorted(choices) if is_ordinal(choices) else choices


def _validate_range(name: str, parameter: Parameter, values: Range) -> Range | float:
    low = parameter.validate_value(name, values.low)
    high = parameter.validate_value(name, values.high)
    if parameter.choices or not (is_number(low) and is_number(high)):
        raise UserError(f"{name} takes a list of choices, not a range.")
    if low > high:
        raise UserError(f"{name} has low {low:g} above high {high:g}.")
    if values.log and low <= 0:
        raise UserError(f"{name} has log: true, so low must be above 0; got {low:g}.")
    return Range(low=low, high=high, log=values.log) if low < high else low


def _find_nearest(default: Any, values: Range | list[Any]) -> Any:
    """Where `default` has no distance from the values, as None has none from numbers, return the middle one."""
    if isinstance(values, Range):
        midpoint = math.sqrt(values.low * values.high) if values.log else (values.low + values.high) / 2
        nearest = min(max(default, values.low), values.high) if is_number(default) else midpoint
        return round(nearest) if values.is_integer else float(nearest)
    if default in values:
        return values[find_choice_index(values, default)]
    if is_number(default) and is_ordinal(values):
        return min(values, key=lambda value: abs(value - default))
    return values[len(values) // 2]
