"""Reading the two YAML formats, study files and search spaces, with errors that name the line or the key."""

import re
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import pydantic
import yaml

from mehpan_ray.errors import UserError

MAX_BYTES = 2_000_000
MAX_DEPTH = 20
MAX_NODES = 100_000
_ALLOWED_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map", "null")))


class _LimitError(yaml.MarkedYAMLError):
    """Well-formed YAML that exceeds a limit."""


def _raise_limit_error(event: Any, problem: str) -> NoReturn:
    raise _LimitError(problem=problem, problem_mark=event.start_mark)


class _Loader(yaml.SafeLoader):
    """Enforces the limits while parsing. An alias counts as a copy of its target."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = self._node_count = self._character_count = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            self._count_expansion(node, self._depth + 1, event)
            return node
        text = getattr(event, "value", "")
        if event.tag not in _ALLOWED_TAGS:
            _raise_limit_error(event, f"the tag {event.tag:.40} is not supported")
        if re.search(r"[\x00\ud800-\udfff]", text):
            _raise_limit_error(event, "a value holds a NUL or a surrogate character")
        self._depth += 1
        self._count_node(text, self._depth, event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _count_expansion(self, node: Any, depth: int, event: yaml.Event) -> None:
        if node.end_mark is None:
            _raise_limit_error(event, "an alias refers to a value that contains it")
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._count_node(node.value if is_scalar else "", depth, event)
        for item in () if is_scalar else node.value:
            for child in item if isinstance(item, tuple) else (item,):
                self._count_expansion(child, depth + 1, event)

    def _count_node(self, text: str, depth: int, event: yaml.Event) -> None:
        self._node_count += 1
        self._character_count += len(text)
        if depth > MAX_DEPTH:
            _raise_limit_error(event, f"values are nested more than {MAX_DEPTH} deep")
        if self._node_count > MAX_NODES or self._character_count > MAX_BYTES:
            _raise_limit_error(event, f"the file expands to more than {MAX_NODES:,} values or {MAX_BYTES:,} characters")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_yaml(path: Path, *, as_text: bool = False) -> dict[str, Any]:
    """Return the mapping in `path`. With `as_text` scalars stay strings, so the code 250.00 is not the number 250."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes, too large for a settings file.")
    try:
        content = yaml.load(data, _TextLoader if as_text else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = (
            "" if isinstance(error, _LimitError) else " Indent with spaces, and quote a value that starts with % or *."
        )
        raise UserError(f"{path}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is not readable YAML ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold lines of the form `key: value`.")
    return content or {}


def validate_settings[Model: pydantic.BaseModel](model: type[Model], content: dict[str, Any], source: object) -> Model:
    """Return `content` as a `model`. Raises UserError, naming `source` and the first invalid key."""
    try:
        return model.model_validate(content)
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
    key = ".".join(str(part) for part in detail["loc"])
    if detail["type"] == "extra_forbidden":
        section: Any = model
        for part in detail["loc"][:-1]:
            field = getattr(section, "model_fields", {}).get(part)
            section = field.annotation if field else None
        valid_keys = ", ".join(getattr(section, "model_fields", {}))
        hint = f" The settings there are {valid_keys}." if valid_keys else ""
        raise UserError(f"{source}: {key} is not a setting.{hint}")
    if detail["type"] == "value_error":
        raise UserError(f"{source}: {key + ': ' if key else ''}{detail['ctx']['error']}")
    received = "" if detail["type"] == "missing" else f", got {detail['input']!r:.80}"
    raise UserError(f"{source}: {key}: {detail['msg']}{received}.")
