"""python -m mehpan_ray.validate DIR --data D --out DIR2"""

from pathlib import Path
from typing import Annotated

import typer

from mehpan_ray._command import PluginOption, RunArgument, run_command
from mehpan_ray.operating_point import RiskOption, SensitivityOption, TopFractionOption


def main(
    run: RunArgument,
    data: Annotated[str, typer.Option(help="The other extract: a directory, database, study file or simulated:seed1.")],
    out: Annotated[Path, typer.Option(help="A new directory for the results and the report.")],
    recalibrate: Annotated[
        bool, typer.Option("--recalibrate", help="Also save the models, recalibrated on this extract, in --out.")
    ] = False,
    unrelated_ids: Annotated[
        bool, typer.Option("--unrelated-ids", help="An id that the study also has is a different person here.")
    ] = False,
    plugin: PluginOption = None,
    risk: RiskOption = None,
    sensitivity: SensitivityOption = None,
    top_fraction: TopFractionOption = None,
) -> None:
    """Score a sweep's saved models on another hospital's extract, under the same cohort rules."""
    from rich.console import Console

    from mehpan_ray.evaluation.external_tables import show_external_tables
    from mehpan_ray.evaluation.table import show_table
    from mehpan_ray.inference.external import validate_run

    results = validate_run(
        run,
        data,
        out,
        recalibrate=recalibrate,
        unrelated_ids=unrelated_ids,
        plugins=plugin or [],
        risk=risk,
        sensitivity=sensitivity,
        top_fraction=top_fraction,
    )
    show_external_tables(results, Console())
    show_table(out, Console())
    print(f"Report: {out / 'report.html'}")


if __name__ == "__main__":
    run_command(main)
