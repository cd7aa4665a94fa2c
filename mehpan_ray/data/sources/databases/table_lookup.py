"""Finds the database tables that hold a layout's table, by their names."""

from fnmatch import fnmatchcase

from mehpan_ray.data.sources.databases.base import DatabaseTable
from mehpan_ray.data.sources.maps import normalize_label
from mehpan_ray.data.sources.table_files import is_part_name
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError


def find_database_tables(name: str, catalog: list[DatabaseTable], study: Study) -> tuple[DatabaseTable, ...]:
    """Return the tables of `catalog` that `study.files` gives for `name`, or else the one that has this name."""
    catalog = [table for table in catalog if not any(_matches(table, pattern) for pattern in study.ignore_files)]
    if name in study.files:
        matches = (table for pattern in study.files[name] for table in _expand_pattern(pattern, name, catalog, study))
        return tuple(dict.fromkeys(matches))
    tables = [table for table in catalog if table.is_in_search_path and is_part_name(normalize_label(table.name), name)]
    if len(tables) > 1:  # in a database, diagnoses_2024 is as likely a backup as a part
        raise UserError(
            f"{study.source}: both {tables[0]} and {tables[1]} could be the table {name}. List the ones to read in a "
            f"study file: files: {{{name}: [{tables[0]}]}}."
        )
    return tuple(tables)


def describe_catalog(catalog: list[DatabaseTable]) -> str:
    """Return a sentence that names the tables which were searched, and the schemas which were not."""
    names = ", ".join(str(table) for table in catalog if table.is_in_search_path)
    other_schemas = ", ".join(sorted({table.schema for table in catalog if not table.is_in_search_path}))
    hint = f" To search another schema ({other_schemas:.300}), add ?schema=NAME to the URL." if other_schemas else ""
    return f"Its tables are: {names or 'none':.600}.{hint}"


def _expand_pattern(pattern: str, name: str, catalog: list[DatabaseTable], study: Study) -> list[DatabaseTable]:
    tables = [table for table in catalog if _matches(table, pattern)]
    if not tables:
        raise UserError(
            f"files: nothing in {study.source} matches {pattern!r}, given for the table {name}. "
            + describe_catalog(catalog)
        )
    if len(schemas := sorted({table.schema for table in tables})) > 1:
        raise UserError(f"files: {pattern!r} matches in the schemas {' and '.join(schemas)}. Write it as SCHEMA.TABLE.")
    return tables


def _matches(table: DatabaseTable, pattern: str) -> bool:
    names = [str(table)] if "." in pattern else []
    names += [table.name] if table.is_in_search_path else []
    return any(name == pattern or fnmatchcase(name.lower(), pattern.lower()) for name in names)
