"""The `data` argument of every command: a path, a simulation, a database's URL, or DataFrames with study settings."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mehpan_ray.arguments import require_paths, require_type
from mehpan_ray.data.sources.databases.base import Database
from mehpan_ray.data.sources.databases.detection import is_connection_string, resolve_source
from mehpan_ray.errors import UserError


@dataclass(frozen=True, repr=False)
class InlineStudy:
    """A study that has no file. `str` and `repr` show neither a password nor a row."""

    source: Path | Database
    settings: dict[str, Any]
    name: str | None = None  # by default, the source's

    def __repr__(self) -> str:
        return str(self.source)


type Data = str | Path | Mapping[str, Any] | InlineStudy


def normalize_data(data: Data) -> str | InlineStudy:
    """Validate `data`, and return it in a form that a message may show."""
    if isinstance(data, InlineStudy):
        return data
    require_type("data", data, str | os.PathLike | Mapping, "a path, a URL or a mapping of table names to DataFrames")
    if isinstance(data, Mapping):
        return _split_mapping(data)
    require_paths(data=data)
    return InlineStudy(resolve_source(data, Path()), {}) if is_connection_string(data) else os.fspath(data)


def is_simulated(data: Data) -> bool:
    data = normalize_data(data)
    return isinstance(data, str) and data.partition(":")[0] == "simulated"


def get_data_name(data: Data) -> str:
    data = normalize_data(data)
    if isinstance(data, InlineStudy):
        return data.name or data.source.name
    if is_simulated(data):
        return data.replace(":", "-")
    path = Path(data).expanduser().absolute()
    path = path.resolve() if path.name == ".." else path
    if path.is_dir():
        return path.name
    return path.parent.name if path.stem == "study" else path.stem


def _split_mapping(data: Mapping[str, Any]) -> InlineStudy:
    """Each value that has a shape is a table, and each other value `name` or a setting of a study file."""
    tables = {name: value for name, value in data.items() if hasattr(value, "shape") and value.shape != ()}
    settings = {name: value for name, value in data.items() if name not in tables}
    if bool(tables) == ("source" in settings):
        raise UserError(
            "As a mapping, data must have either DataFrames by table name or `source`, beside any study settings: "
            '{"diagnoses": frame, "cohort": {"horizon_days": 365}}.'
        )
    name = settings.pop("name", None)
    if name is not None and not (isinstance(name, str) and re.fullmatch(r"\w[\w .-]{0,79}", name)):
        raise UserError("data: name must be text of up to 80 letters, digits, spaces, dots, hyphens and underscores.")
    return InlineStudy(resolve_source(tables or settings.pop("source"), Path()), settings, name)
