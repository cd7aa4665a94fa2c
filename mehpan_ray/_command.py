"""The commands' entry point: argument parsing, cleanup, and an error message instead of a traceback."""

import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from mehpan_ray.errors import UserError
from mehpan_ray.scratch import ensure_cleanup

RunArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The --out directory of a finished sweep.")]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(help="A .py file or module that defines a model of the run. It is executed. Repeatable."),
]


def run_command(command: Callable[..., None]) -> None:
    # A core dump would hold patient data, and so would the local variables in Typer's tracebacks.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(ensure_cleanup()(command))
    try:
        app()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
