"""The equations of a run's saved linear models."""

import pandas as pd

from mehpan_ray import run_layout
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE
from mehpan_ray.evaluation.report.code_titles import find_code_titles
from mehpan_ray.evaluation.report.exports import format_csv
from mehpan_ray.evaluation.results import Results
from mehpan_ray.evaluation.saved_predictors import read_equation
from mehpan_ray.evaluation.table import Cell
from mehpan_ray.formatting import format_number
from mehpan_ray.output import OutputDirectory

MAX_SHOWN_TERMS = 20
_CSV_COLUMNS = ["model", "input", "code", "title", "definition", "coefficient"]


def tabulate_equations(results: Results) -> dict[str, pd.DataFrame]:
    """Return each linear model's intercept, and then its nonzero terms from the most influential."""
    equations = {}
    for model in () if results.is_external else results.models:  # a validation saves only recalibrated copies
        if (equation := read_equation(results, model)) is None:
            continue
        intercept, terms = equation
        terms = terms[terms["coefficient"] != 0]
        influence = terms["coefficient"].abs() * terms["standard_deviation"]
        terms = terms.loc[influence.sort_values(ascending=False, kind="stable").index]
        terms = terms.assign(
            title=find_code_titles(terms["input"], terms["code"]), is_rare=terms["patient_count"] < MIN_CELL_SIZE
        )
        first = {"input": "intercept", "code": "", "title": "", "definition": "", "coefficient": intercept}
        table = pd.DataFrame([first | {"is_rare": False}, *terms.to_dict("records")])
        equations[model] = table.assign(model=model)
    return equations


def write_equations(equations: dict[str, pd.DataFrame], output: OutputDirectory) -> None:
    """The shareable copy omits each term that fewer than MIN_CELL_SIZE training patients had."""
    if equations:
        terms = pd.concat(equations.values())
        private_name = f"{run_layout.PRIVATE_DIRECTORY}/{run_layout.EQUATIONS_CSV}"
        for name, rows in {private_name: terms, run_layout.EQUATIONS_CSV: terms[~terms["is_rare"]]}.items():
            output.write_bytes(name, format_csv(rows[_CSV_COLUMNS], digit_count=9).encode())


def build_equation_table(terms: pd.DataFrame) -> pd.DataFrame:
    shown = terms[~terms["is_rare"]].head(1 + MAX_SHOWN_TERMS)
    names = [
        " ".join([f"{row.input.capitalize()}{':' if row.code else ''}", row.code, row.title]).strip()
        for row in shown.itertuples()
    ]
    columns = {
        "Value": [Cell(definition, is_text=True) for definition in shown["definition"]],
        "Coefficient": [Cell(format_number(value, 4, is_signed=True)) for value in shown["coefficient"]],
    }
    return pd.DataFrame(columns, names)
