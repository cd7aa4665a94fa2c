"""The TRIPOD+AI checklist, with the answers that a run can give."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd
import yaml

from mehpan_ray import run_layout
from mehpan_ray.data.schema import MEDICATIONS
from mehpan_ray.evaluation.metrics import is_case
from mehpan_ray.evaluation.report.methods import Methods, describe_outcomes
from mehpan_ray.evaluation.results import Results
from mehpan_ray.formatting import join_words
from mehpan_ray.models.registry import get_shipped_specs

_PART_NAMES = {"train": "training", "validation": "validation", "test": "testing"}


def build_checklist(results: Results, methods: Methods, table_names: Collection[str]) -> pd.DataFrame:
    """Return a row for each item. `table_names` are the report's tables, to which answers refer."""
    items = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text("utf-8"))
    answers = _answer_design_items(results, methods) | _answer_result_items(results, table_names)
    other_scope = "development" if results.is_external else "evaluation"
    rows = []
    for number, item in items.items():
        if item.get("scope") == other_scope:
            status, answer, remainder = "not applicable", "", ""
        elif answer := answers.get(number, ""):
            remainder = item.get("remainder", "")
            status = "partly answered" if remainder else "answered"
        else:
            status, remainder = "left to the authors", ""
        rows.append((number, item["topic"], status, answer, remainder))
    return pd.DataFrame(rows, columns=["item", "topic", "status", "answer", "remainder"])


def _answer_design_items(results: Results, methods: Methods) -> dict[str, str]:
    cohort, settings = results.run["cohort"], results.run["settings"]
    study_type = "External validation" if results.is_external else "Development and internal validation"
    title = f"{study_type} of multivariable models that predict {describe_outcomes(results)}."
    has_drugs = MEDICATIONS.name in set(results.schema.table_names) - set(results.empty_tables)
    differences = {
        "temporal": "The test patients had later index dates; the source, rules and predictors were the same.",
        "group": f"Test and training patients differed in {settings.get('split_by')}; the rules were the same.",
        "external": "The cohort rules and the predictors were the same. Item 20c compares the patients.",
    }
    return {
        "1": title,
        "4": title,
        "5a": f"{'Simulated patients' if cohort['simulated'] else 'The extract'}: {cohort['name']}.",
        "5b": _describe_dates(results),
        "6b": methods.cohort,
        "6c": ("Prescriptions up to the index date were predictors. " if has_drugs else "")
        + "Risks are those under the care that patients received: later treatment was not modelled.",
        "7": "The same rules cleaned every patient's records. accounting.parquet counts the rows kept and dropped, "
        "by reason.",
        "8a": f"{describe_outcomes(results).capitalize()}"
        + (f" within {cohort['horizon_days']:,} days" if cohort["horizon_days"] else "")
        + ", as item 6b defines it.",
        "9a": "All inputs that item 9b lists were candidates. Any selection among them was part of each fit.",
        "9b": methods.predictors,
        "10": f"Every eligible patient was used. {results.verdict['sample_size_sentence']}",
        "11": methods.missing_data,
        "12a": methods.splits,
        "12b": "Vocabularies, scaling and imputation were learned in each fit, without its test patients.",
        "12c": f"{methods.models} {methods.tuning}",
        "12d": f"Each {settings['split_by']} was tested in turn, and the results pooled by random effects."
        if settings.get("split_by")
        else "Clusters were not modelled.",
        "12e": methods.evaluation,
        "12g": "The saved models were applied by mehpan-ray's validate command.",
        "13": ""
        if set(results.models) - set(get_shipped_specs(results.schema))
        else "No patients were resampled, and classes were not reweighted. Each fit was calibrated by Platt scaling.",
        "15": f"A probability, and a flag. {methods.threshold}",
        "16": differences.get(settings["validation"], "None by design: both were random samples of one cohort."),
        "18f": "The analysis was run with mehpan-ray. run.json has the settings and the libraries' versions.",
        "27a": "The predict command refuses an extract that does not match the model's inputs, and reports "
        "unknown codes.",
    }


def _answer_result_items(results: Results, table_names: Collection[str]) -> dict[str, str]:
    has_subgroups = bool({"subgroups", "study_subgroups"} & set(table_names))
    has_model = results.files.has_file(f"{run_layout.get_model_directory(results.reference)}/{run_layout.MODEL_JSON}")
    has_equation = f"equation-{results.reference}" in table_names
    update = "No model was updated."
    if "recalibration" in table_names:
        update = "Copies of the models were recalibrated on these patients: see Development and validation."
    return {
        "12f": update,
        "14": "Discrimination and calibration were estimated by subgroup. No fairness constraint was applied."
        * has_subgroups,
        "20a": "See the flow diagram and the table under Participants.",
        "20b": "See the table under Participants.",
        "20c": "See the case mix under Development and validation." * ("case_mix" in table_names),
        "21": _describe_sizes(results),
        "22": f"The fitted model is in {run_layout.get_model_directory(results.reference)}, for the predict command."
        * has_model
        + f" Its equation is in {run_layout.EQUATIONS_CSV}." * has_equation,
        "23a": "See Performance" + (", and the tables by subgroup." if has_subgroups else ". There were no subgroups."),
        "23b": "See the forest plot and the random-effects summary."
        if "test_groups" in table_names
        else "This was not examined.",
        "24": update + " Their performance needs other patients." * ("recalibration" in table_names),
        "25": "See the verdict.",
        "26": "See the verdict's cautions." if results.verdict["cautions"] else "",
    }


def _describe_dates(results: Results) -> str:
    """The first and last percentile stand for the range, whose ends are single patients' dates."""
    years = pd.to_datetime(results.cohort["index_date"]).dt.year.dropna()
    if years.empty:
        return ""
    first, last = years.quantile([0.01, 0.99], interpolation="nearest").astype(int)
    period = f"in {first}" if first == last else f"from {first} to {last} (1st to 99th percentile)"
    return f"As the extract dates them, index dates were {period}."


def _describe_sizes(results: Results) -> str:
    assignments = results.assignments
    assignments = assignments.assign(is_case=assignments["patient_id"].isin(_list_case_ids(results)))
    split_count = assignments["split"].nunique()

    def describe_size(rows: pd.DataFrame, divisor: int) -> str:
        patient_count, case_count = (round(int(count) // divisor, -1) for count in (len(rows), rows["is_case"].sum()))
        return f"{patient_count:,} patients ({case_count:,} cases)"

    parts = [
        f"{describe_size(rows, split_count)} for {name}"
        for part, name in _PART_NAMES.items()
        if len(rows := assignments[assignments["part"] == part])
    ]
    text = f"To the nearest ten, {'the run' if split_count == 1 else 'the mean split'} had {join_words(parts)}."
    is_cross_fitted = any(results.get_model_metadata(model).get("is_cross_fitted") for model in results.models)
    if is_cross_fitted and not results.is_external:
        text += " Cross-fitted models trained on the validation patients too."
    if len(pool := assignments[assignments["in_pool"]].drop_duplicates("patient_id")):
        text += f" The search and the choice of model used {describe_size(pool, 1)}."
    return text


def _list_case_ids(results: Results) -> pd.Series:
    return results.cohort.loc[is_case(results.cohort), "patient_id"]
