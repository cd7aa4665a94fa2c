"""python -m mehpan_ray.prepare"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mehpan_ray._command import run_command
from mehpan_ray.arguments import require_paths
from mehpan_ray.errors import UserError
from mehpan_ray.run_layout import COHORT_FILES, RECORD_FILES, RUN_JSON, SETTINGS_JSON
from mehpan_ray.scratch import ensure_cleanup

if TYPE_CHECKING:
    from mehpan_ray.data.data_argument import Data


def main(
    data: Annotated[
        str, typer.Option(help="A directory of tables, a database, a study file, or simulated, simulated:N.")
    ] = "simulated",
    out: Annotated[Path | None, typer.Option(help="The output directory. By default results/NAME-cohort.")] = None,
    init: Annotated[bool, typer.Option("--init", help="Only write a study.yaml, into --out or else --data.")] = False,
) -> None:
    """Build the cohort alone, and show the count of rows and patients that each step excludes."""
    if not init:
        prepare_extract(data, out)
        return
    from mehpan_ray.data.sources.databases.detection import resolve_source
    from mehpan_ray.data.template import write_template

    if not isinstance(source := resolve_source(data, Path()), Path):
        raise UserError(f"--init takes a directory. For a database, write a study file with `source: {source}`.")
    print(f"Wrote {write_template(Path(data), out or Path(data))}")


@ensure_cleanup()
def prepare_extract(data: "Data", out: str | Path | None = None) -> Path:
    """Build the cohort of `data`, print the rows and patients that each step excludes, and return `out`."""
    from rich.console import Console

    from mehpan_ray.data.data_argument import get_data_name, normalize_data
    from mehpan_ray.data.load import prepare_cohort
    from mehpan_ray.data.output_location import require_outside_extract
    from mehpan_ray.data.summary import show_ingestion_report
    from mehpan_ray.evaluation.cohort_export import write_cohort
    from mehpan_ray.output import open_output_directory

    data = normalize_data(data)
    out = f"results/{get_data_name(data)}-cohort" if out is None else out
    require_paths(out=out)
    output_directory = Path(out).expanduser()
    require_outside_extract(output_directory, data)
    console = Console(markup=False, highlight=False, emoji=False)
    with open_output_directory(output_directory, COHORT_FILES) as output:
        with console.status("Reading the extract"):
            cohort = prepare_cohort(data, cache=output.cache_directory)
        show_ingestion_report(cohort, console)
        if not len(cohort.patient_id):
            raise UserError(cohort.ingestion_report.sample_size_error)
        _require_same_cohort(output_directory, cohort.fingerprint)
        write_cohort(cohort, output)
        output.commit()
    cache_note = "The extract is unchanged, and was not read again. " if cohort.from_cache else ""
    console.print(f"{cache_note}Saved in {output_directory}", soft_wrap=True)
    return output_directory


def _require_same_cohort(output_directory: Path, fingerprint: str) -> None:
    """Refuse to replace the cohort files of a sweep whose cohort does not have `fingerprint`."""
    section_by_file = {RUN_JSON: "cohort"}
    if any(output_directory.glob(RECORD_FILES)):
        section_by_file[SETTINGS_JSON] = "data"
    for name, section in section_by_file.items():
        if not (path := output_directory / name).exists():
            continue
        try:
            stored_fingerprint = json.loads(path.read_bytes())[section]["fingerprint"]
        except (ValueError, LookupError, TypeError, RecursionError):
            stored_fingerprint = None
        if stored_fingerprint != fingerprint:
            raise UserError(
                f"{output_directory} holds a sweep of another cohort, according to {path}. Give another --out."
            )


if __name__ == "__main__":
    run_command(main)
