"""python -m mehpan_ray.sweep"""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from mehpan_ray._command import run_command
from mehpan_ray.models.registry import DEFAULT_SPACE
from mehpan_ray.operating_point import RiskOption, SensitivityOption, TopFractionOption
from mehpan_ray.search_spaces import SHIPPED_SPACES


def main(
    context: Context,
    space: Annotated[str, Option(help=f"{', '.join(SHIPPED_SPACES)}, or a YAML file.")] = DEFAULT_SPACE,
    data: Annotated[
        str, Option(help="A directory, a study file, a database, or simulated, simulated:N, simulated:paper.")
    ] = "simulated",
    out: Annotated[Path | None, Option(help="The output directory. By default results/DATA-SPACE.")] = None,
    trials: Annotated[int | None, Option(help="Search trials per model; 0 for none. By default the space's.")] = None,
    splits: Annotated[int | None, Option(help="Train and test splits. By default 10.")] = None,
    seed: int = 0,
    nested: Annotated[bool, Option("--nested", help="No tuning pool: one search inside each split.")] = False,
    temporal: Annotated[bool, Option("--temporal", help="One split, tested on the latest index dates.")] = False,
    split_by: Annotated[
        str | None, Option(metavar="COLUMN", help="Test on each value of this column of patients in turn.")
    ] = None,
    lag: Annotated[
        int | None, Option(help="Trial k depends on trials up to k - lag. By default set from the cluster's size.")
    ] = None,
    time_budget: Annotated[
        float | None, Option(help="Minutes. The searches end early enough for the splits to finish in time.")
    ] = None,
    address: Annotated[str | None, Option(help="Join the Ray cluster at HOST:PORT, or auto.")] = None,
    cores: Annotated[int | None, Option(help="Cores to use on this machine. By default all.")] = None,
    gpus: Annotated[int | None, Option(help="GPUs to use on this machine. By default all.")] = None,
    risk: RiskOption = None,
    sensitivity: SensitivityOption = None,
    top_fraction: TopFractionOption = None,
) -> None:
    """Search each model's parameters, test the best on ten splits, and write the table, report and models.

    Repeating the command resumes the sweep.
    """
    from mehpan_ray.tuning.run import run_sweep

    run_sweep(**context.params)


if __name__ == "__main__":
    run_command(main)
