"""Checks on the arguments that are common to several commands."""

import os
from types import UnionType

from mehpan_ray.errors import UserError


def require_type(name: str, value: object, expected_type: type | UnionType, description: str) -> None:
    """Report only the type of a rejected `value`: it may be a table of patients."""
    if not isinstance(value, expected_type):
        raise UserError(f"{name} must be {description}; got a value of type {type(value).__name__}.")


def require_paths(**arguments: object) -> None:
    for name, value in arguments.items():
        require_type(name, value, str | os.PathLike, "a path")
        if any(character in str(value) for character in "\n\0"):  # such as the text of a CSV file
            raise UserError(f"{name} must be a path; got text with a line break or a NUL character.")
