"""python -m mehpan_ray.report DIR"""

from mehpan_ray._command import RunArgument, run_command
from mehpan_ray.operating_point import OperatingPoint, RiskOption, SensitivityOption, TopFractionOption


def main(
    run: RunArgument,
    risk: RiskOption = None,
    sensitivity: SensitivityOption = None,
    top_fraction: TopFractionOption = None,
) -> None:
    """Rebuild report.html, its figures and the exported tables from a run's results files. Nothing is refitted."""
    point = OperatingPoint.from_options(risk=risk, sensitivity=sensitivity, top_fraction=top_fraction)

    from rich.console import Console

    from mehpan_ray.evaluation.report.build import build_report
    from mehpan_ray.evaluation.table import show_table

    path = build_report(run, point)
    show_table(run, Console())
    print(f"Report: {path}")


if __name__ == "__main__":
    run_command(main)
