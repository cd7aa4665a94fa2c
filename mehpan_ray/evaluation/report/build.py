"""Builds report.html, its figures and the exports from a run's results files."""

import base64
import re
from functools import partial
from pathlib import Path

import jinja2
import pandas as pd

from mehpan_ray import run_layout
from mehpan_ray.data.cohort.splits import FINAL, POOL
from mehpan_ray.errors import DamagedFileError, UserError
from mehpan_ray.evaluation.comparisons import FAMILY_ERROR_RATE
from mehpan_ray.evaluation.curves import group_by_risk
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE
from mehpan_ray.evaluation.recommendation import describe_range_edges, describe_recommendation
from mehpan_ray.evaluation.report import exports, figures
from mehpan_ray.evaluation.report.drawing import replace_control_characters
from mehpan_ray.evaluation.report.equations import build_equation_table, tabulate_equations, write_equations
from mehpan_ray.evaluation.report.groups import draw_forest
from mehpan_ray.evaluation.report.methods import build_methods, describe_outcomes
from mehpan_ray.evaluation.report.participants import count_labels, list_flow_steps
from mehpan_ray.evaluation.report.tables import build_tables
from mehpan_ray.evaluation.report.tripod import build_checklist
from mehpan_ray.evaluation.result_warnings import describe_censoring
from mehpan_ray.evaluation.results import Results, load_results, read_results
from mehpan_ray.evaluation.sharing import get_reportable_years, migrate_shared_tables
from mehpan_ray.evaluation.table import describe_inputs, describe_interval_method
from mehpan_ray.evaluation.thresholds import describe_missing_thresholds, get_split_thresholds
from mehpan_ray.evaluation.verdict import write_verdict
from mehpan_ray.operating_point import OperatingPoint, describe_operating_point
from mehpan_ray.output import OutputDirectory, open_output_directory


def build_report(output_directory: Path, point: OperatingPoint | None = None) -> Path:
    """Rebuild the report of the finished run in `output_directory`, and return its path.

    `point` applies to this report alone. By default it is the run's operating point.
    """
    results = load_results(output_directory)
    if not results.files.has_file(run_layout.PREDICTIONS_TABLE):
        raise DamagedFileError(
            output_directory / run_layout.PREDICTIONS_TABLE, "The report needs the run's private directory."
        )
    if point and not get_split_thresholds(results, point):
        raise UserError(describe_missing_thresholds(results.models, point))
    with open_output_directory(output_directory, run_layout.REPORT_FILES) as output:
        migrate_shared_tables(output, results.schema.outcomes)
        write_report(output, point)
        output.commit()
    return output_directory / run_layout.REPORT_HTML


def write_report(output: OutputDirectory, point: OperatingPoint | None = None) -> None:
    results = read_results(output)
    point = point or results.operating_point
    write_verdict(results, output, point)
    groups = {model: group_by_risk(rows) for model, rows in results.predictions.groupby("model", sort=False)}
    groups = {model: grouped for model, grouped in groups.items() if len(grouped) > 1}
    svgs = _draw_figures(results, groups)
    equations = tabulate_equations(results)
    tables = build_tables(results) | {f"equation-{m}": build_equation_table(terms) for m, terms in equations.items()}
    methods = build_methods(results, point)
    checklist = build_checklist(results, methods, tables)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["use_minus_signs"] = partial(re.sub, r"(?<![^ (])-(?=\d)", "\N{MINUS SIGN}")
    page = templates.get_template("report.html.j2").render(
        results=results,
        reference=results.get_title(results.reference),
        outcomes=describe_outcomes(results),
        inputs={model: describe_inputs(results, model) for model in results.models},
        interval_method=describe_interval_method(results),
        censoring=describe_censoring(results),
        operating_point=describe_operating_point(point),
        recommendation=describe_recommendation(results),
        range_edges=describe_range_edges(results),
        methods=methods,
        checklist=checklist.to_dict("records"),
        equations=equations,
        tables=tables,
        figures={name: base64.b64encode(svg).decode() for name, svg in svgs.items()},
        models_with_curves=list(groups),
        family_error_rate=FAMILY_ERROR_RATE,
        min_cell_size=MIN_CELL_SIZE,
    )
    for name, svg in svgs.items():
        output.write_bytes(f"{run_layout.FIGURES_DIRECTORY}/{name}.svg", svg)
    exports.write_tables(results, output)
    exports.write_meds(results, output)
    write_equations(equations, output)
    output.write_bytes(run_layout.CHECKLIST_CSV, exports.format_csv(checklist).encode())
    output.write_bytes(run_layout.REPORT_HTML, replace_control_characters(page).encode())


def _draw_figures(results: Results, groups: dict[str, pd.DataFrame]) -> dict[str, bytes]:
    steps, outcomes = list_flow_steps(results.flow), count_labels(results.cohort, results.schema)
    svgs = {"splits": figures.draw_splits(results), "flow": figures.draw_flow(results, steps, outcomes)}
    if groups:
        svgs["discrimination"] = figures.draw_discrimination(results, groups)
        svgs["calibration"] = figures.draw_calibration(results, groups)
    if len(years := get_reportable_years(results.predictions)) > 1:
        svgs["onset"] = figures.draw_onset(results, years)
    if results.run["settings"].get("split_by"):
        svgs["forest"] = draw_forest(results)
    if results.files.has_file("codes.parquet") and results.codes["contribution"].any():
        svgs["codes"] = figures.draw_codes(results)
    if len(results.trials):
        # A nested run has a search for each split too. The one shown chose the saved models' settings.
        trials = results.trials[results.trials["search"].isin([POOL, FINAL])].dropna(subset="score")
        trials = trials[trials["model"].duplicated(keep=False)]  # a single trial is no search
        if len(trials):
            svgs["search"] = figures.draw_search(results, trials)
    return svgs
