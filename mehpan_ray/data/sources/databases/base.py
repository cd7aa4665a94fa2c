"""The interface of a source whose tables are not files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from mehpan_ray.data.sources.sql import quote_identifier

BATCH_ROWS = 100_000
LOCK_TIMEOUT_SECONDS = 10
# A column is an array, of one Arrow type in every batch, or else Python values of any types.
type Batch = Sequence[pa.Array | Sequence[Any]]


@dataclass(frozen=True, kw_only=True)
class DatabaseTable:
    """A table or a view."""

    name: str
    schema: str = ""
    is_in_search_path: bool = True  # whether it is found without its schema

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name

    @property
    def sql_name(self) -> str:
        return ".".join(quote_identifier(part) for part in (self.schema, self.name) if part)


class Snapshot(Protocol):
    """A read-only transaction: all of its reads see one state of the database."""

    def list_tables(self) -> list[DatabaseTable]: ...

    def list_columns(self, table: DatabaseTable) -> tuple[str, ...]: ...

    def read_batches(self, table: DatabaseTable, sql_types: Mapping[str, str]) -> Iterator[Batch]:
        """Yield the columns named in `sql_types`, whose values are the types that the layout declares."""
        ...


class Database(ABC):
    """`str` and `repr` give a description without credentials or rows, for messages."""

    def __init__(self, *, name: str, description: str) -> None:
        self.name = name  # usable in a directory's name
        self._description = description

    def __repr__(self) -> str:
        return self._description

    @abstractmethod
    def open_snapshot(self) -> AbstractContextManager[Snapshot]:
        """Driver errors inside the context are raised as UserError."""


class DatabaseFile(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(name=path.stem, description=str(path))
        self._path = path
