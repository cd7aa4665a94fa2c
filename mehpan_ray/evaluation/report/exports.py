"""The results table for a spreadsheet or a manuscript, and the predictions for meds-evaluation."""

import re

import numpy as np
import pandas as pd

from mehpan_ray import run_layout
from mehpan_ray.evaluation.metrics import is_case
from mehpan_ray.evaluation.report.drawing import replace_control_characters
from mehpan_ray.evaluation.results import Results
from mehpan_ray.evaluation.table import (
    INTERVAL_SEPARATOR,
    METRIC_TITLES,
    build_main_table,
    describe_inputs,
    describe_interval_method,
)
from mehpan_ray.output import OutputDirectory

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX_ESCAPES |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    **{character: "\\" + character for character in "&%$#_{}"},
}


def _build_caption(results: Results) -> str:
    marks = f" ({', '.join(results.marks)})" if results.marks else ""
    return " ".join(f"{results.run['cohort']['name']}{marks}. {describe_interval_method(results)}.".split())


def format_csv(table: pd.DataFrame, digit_count: int = 6) -> str:
    """Keep `digit_count` significant digits, and prefix ' to a text that a spreadsheet would run as a formula."""
    escaped = table.replace(r"^(?=\s*[=+\-@])", "'", regex=True)
    return replace_control_characters(escaped.to_csv(index=False, float_format=f"%.{digit_count}g"))


def _format_summary_csv(results: Results) -> str:
    # Later columns are appended, so that the released ones keep their positions.
    metrics = [name for name in METRIC_TITLES if name != "scaled_brier"]
    summary = results.summary.assign(
        data=results.run["cohort"]["name"],
        marks=" ".join(results.marks),
        inputs=[describe_inputs(results, model) for model in results.models],
    )

    def list_columns(*names: str) -> list[str]:
        return [name + end for name in names for end in ("", "_low", "_high") if name in summary]

    columns = ["model", "splits", *list_columns(*metrics, "minutes"), "data", "marks"]
    return format_csv(summary[[*columns, *list_columns("scaled_brier"), "inputs"]])


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&~$!])", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))


def _format_markdown(results: Results) -> str:
    table = build_main_table(results)
    rows = [("Model", *table.columns, "Inputs"), (":--", *["--:"] * len(table.columns), ":--")]
    for model, *cells in table.itertuples():
        title, inputs = map(_escape_markdown, (results.get_title(model), describe_inputs(results, model)))
        rows.append((title, *map(str, cells), inputs))
    return f"Table: {_escape_markdown(_build_caption(results))}\n\n" + "".join(
        f"| {' | '.join(row)} |\n" for row in rows
    )


def _format_latex_interval(interval: str) -> str:
    if "-" in interval:
        return f"({interval.replace('-', '$-$')})"
    return f"({interval.replace(INTERVAL_SEPARATOR, '--')})" if interval else ""


def _format_latex(results: Results) -> str:
    table = build_main_table(results)
    lines = [r"\begin{table}", r"\centering"]
    lines += [rf"\caption{{{_escape_latex(_build_caption(results))}}}"]
    lines += [r"\resizebox{\linewidth}{!}{% from the graphicx package"]
    lines += [rf"\begin{{tabular}}{{l{'c' * len(table.columns)}}}", r"\hline"]
    lines += [" & ".join(["Model", *table.columns]) + r" \\", r"\hline"]
    for model, *cells in table.itertuples():
        means = _escape_latex(results.get_title(model)), *(cell.text.replace("-", "$-$") for cell in cells)
        inputs = rf"{{\footnotesize {_escape_latex(describe_inputs(results, model))}}}"
        intervals = inputs, *(_format_latex_interval(cell.detail) for cell in cells)
        lines += [" & ".join(row) + r" \\" for row in (means, intervals)]
    return "\n".join([*lines, r"\hline", r"\end{tabular}}", r"\end{table}", ""])


def write_tables(results: Results, output: OutputDirectory) -> None:
    for suffix, text in (("csv", _format_summary_csv), ("md", _format_markdown), ("tex", _format_latex)):
        output.write_bytes(f"table.{suffix}", replace_control_characters(text(results)).encode())


def write_meds(results: Results, output: OutputDirectory) -> None:
    """Write a file for each model and split. The schema has no weights, so censored patients are left out."""
    ids = results.cohort["patient_id"]
    are_numbers = ids.str.fullmatch(r"0|-?[1-9][0-9]{0,18}").all() and max(abs(int(text)) for text in ids) < 2**63
    subject_id = ids.astype(np.int64).to_numpy() if are_numbers else np.arange(len(ids))
    output.write_parquet(run_layout.MEDS_SUBJECTS_TABLE, pd.DataFrame({"subject_id": subject_id, "patient_id": ids}))
    # The schema requires a time for every patient, and labels may come without one.
    time = pd.to_datetime(results.cohort["index_date"]).fillna(pd.Timestamp(0)).to_numpy("datetime64[us]")
    uncensored = results.predictions[results.predictions["weight"] > 0]
    for (model, split), test in uncensored.assign(row=pd.Index(ids).get_indexer(uncensored["patient_id"])).groupby(
        ["model", "split"]
    ):
        export = {
            "subject_id": subject_id[test["row"]],
            "prediction_time": time[test["row"]],
            "boolean_value": is_case(test),
            "predicted_boolean_value": test["probability"] >= test["threshold"],
            "predicted_boolean_probability": test["probability"].astype(np.float32),
        }
        output.write_parquet(run_layout.get_meds_export_name(model, split), pd.DataFrame(export))
