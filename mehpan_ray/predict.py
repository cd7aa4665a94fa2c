"""python -m mehpan_ray.predict DIR --data D --out FILE.parquet"""

from pathlib import Path
from typing import Annotated

import typer

from mehpan_ray._command import PluginOption, RunArgument, run_command
from mehpan_ray.operating_point import RiskOption, SensitivityOption, TopFractionOption


def main(
    run: RunArgument,
    data: Annotated[
        str, typer.Option(help="The patients to score: a directory, a database, a study file, or simulated.")
    ],
    out: Annotated[Path, typer.Option(help="The .parquet file to write.")],
    model: Annotated[str | None, typer.Option(help="A saved model. By default, the recommended one.")] = None,
    as_of: Annotated[str | None, typer.Option(help="YYYY-MM-DD. By default, each patient's last record.")] = None,
    risk: RiskOption = None,
    sensitivity: SensitivityOption = None,
    top_fraction: TopFractionOption = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Also write each event's contribution, and a timeline.")
    ] = False,
    patient: Annotated[str | None, typer.Option(help="Explain and draw this patient alone.")] = None,
    skip_input_checks: Annotated[
        bool, typer.Option("--skip-input-checks", help="Score an extract that does not match the model's inputs.")
    ] = False,
    plugin: PluginOption = None,
) -> None:
    """Score patients who have no labels with a sweep's saved model."""
    from mehpan_ray.inference.output_files import write_predictions

    lines = write_predictions(
        run,
        data,
        out,
        model=model,
        as_of=as_of,
        risk=risk,
        sensitivity=sensitivity,
        top_fraction=top_fraction,
        explain=explain,
        patient_id=patient,
        skip_input_checks=skip_input_checks,
        plugins=plugin or [],
    )
    print("\n".join(lines))


if __name__ == "__main__":
    run_command(main)
