"""The verdict: what a run's figures support, as data and as a few sentences."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import pandas as pd

from mehpan_ray import run_layout
from mehpan_ray.data.schema import AGE
from mehpan_ray.evaluation.cautions import list_cautions
from mehpan_ray.evaluation.comparisons import (
    Interval,
    compare_aurocs,
    get_interval,
    list_models_above_chance,
    widen_interval,
)
from mehpan_ray.evaluation.metrics import is_case
from mehpan_ray.evaluation.operating_metrics import tabulate_operating_metrics
from mehpan_ray.evaluation.results import MIN_TEST_CLASS_COUNT, Results
from mehpan_ray.evaluation.sample_size import compute_riley_sizes, count_supported_parameters, estimate_cox_snell
from mehpan_ray.evaluation.saved_predictors import count_candidate_predictors, read_equation
from mehpan_ray.evaluation.table import format_estimate
from mehpan_ray.formatting import format_percent, join_words
from mehpan_ray.operating_point import OperatingPoint, describe_operating_point
from mehpan_ray.output import OutputDirectory

_REFERENCE_NAMES = {"demographics": "age and sex", "record_size": "record length"}
_CALIBRATION_TOLERANCE = math.log(1.25)  # of the intercept, and of the logarithm of the slope
_MAX_COMPARATOR_RANK = 9  # published equations and existing scores, which the verdict always names
CalibrationStatus = Literal["good", "poor", "uncertain"]


class SampleSize(NamedTuple):
    case_count: int  # rounded to tens, because the exact total could reveal a masked count
    supported_parameter_count: int
    candidate_predictor_count: int | None  # None if the model is not saved
    is_candidate_count_exact: bool  # otherwise it is a lower limit of the parameters
    required_case_count: int | None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The content of verdict.json."""

    model: str | None  # the one to use; None if none can be advised
    models_above_chance: list[str]
    auroc_differences: dict[str, dict[str, float]]  # the reference model less each other one, with joint limits
    calibration: CalibrationStatus | None
    sample_size: dict[str, Any] | None
    sample_size_sentence: str
    operating_point: dict[str, float] | None
    sentences: list[str]
    cautions: list[str]


def write_verdict(results: Results, output: OutputDirectory, point: OperatingPoint | None) -> None:
    """Write what `Results.verdict` and `Results.operating_metrics` read."""
    metrics = tabulate_operating_metrics(results, point)
    output.write_parquet(run_layout.OPERATING_METRICS_TABLE, metrics)
    verdict = json.loads(json.dumps(asdict(build_verdict(results, point, metrics))), parse_constant=lambda _: None)
    output.write_bytes(run_layout.VERDICT_JSON, json.dumps(verdict, indent=2).encode())


def build_verdict(results: Results, point: OperatingPoint | None, operating_metrics: pd.DataFrame) -> Verdict:
    model = results.reference
    above_chance = list_models_above_chance(results.summary, results.predictions)
    differences = compare_aurocs(results.summary, results.differences, model)
    has_learned = model in above_chance
    is_advised = has_learned and model == results.run["recommended_model"]
    sentences = [_describe_choice(results, above_chance, differences)]
    calibration = sample_size = None
    if has_learned:
        calibration, calibration_sentence = _assess_calibration(results)
        sample_size = None if results.is_external else _assess_sample_size(results)
        sentences += [
            " ".join(_describe_comparisons(results, differences)),
            calibration_sentence,
            *_describe_operating_metrics(model, point, operating_metrics),
        ]
    sentences.append(_describe_sample_size(results, sample_size))
    return Verdict(
        model=model if is_advised and not results.get_model_metadata(model)["is_control"] else None,
        models_above_chance=above_chance,
        auroc_differences={other: interval._asdict() for other, interval in differences.items()},
        calibration=calibration,
        sample_size=sample_size._asdict() if sample_size else None,
        sample_size_sentence=sentences[-1],
        operating_point=point.to_json() if point else None,
        sentences=sentences,
        cautions=list(list_cautions(results, point, operating_metrics)),
    )


def _describe_choice(results: Results, above_chance: list[str], differences: dict[str, Interval]) -> str:
    model = results.reference
    auroc = format_estimate(*get_interval(results.summary, model, "auroc"))
    if not above_chance:
        subject = "Nothing carried over to these patients" if results.is_external else "Nothing was learned"
        return f"{subject}: no model is clearly better than chance, so use none. {model} has AUROC {auroc}."
    if model not in above_chance:
        others = f"{join_words(above_chance)} {'is' if len(above_chance) == 1 else 'are'}"
        return f"Do not use {model}: with AUROC {auroc} it is not clearly better than chance, though {others}."
    if results.get_model_metadata(model)["is_control"]:
        return f"No model is recommended: {model}, with AUROC {auroc}, is a control with no medical content."
    if model != results.run["recommended_model"]:
        return f"The recommended model has no test scores here. The rest is about {model}, with AUROC {auroc}."
    if results.is_external:
        return f"On these patients the recommended model, {model}, has AUROC {auroc}."
    name = f"{results.get_title(model)} (--model {model})"
    roles = {other: results.get_model_metadata(other)["reference_role"] for other in differences}
    if unbeaten := [_REFERENCE_NAMES[role] for other, role in roles.items() if role and not differences[other].low > 0]:
        return (
            f"If you use a model, use {name}. It has AUROC {auroc} in test patients, which is not clearly better "
            f"than {' or '.join(unbeaten)}."
        )
    return f"Use {name}, which has AUROC {auroc} in test patients."


def _describe_comparisons(results: Results, differences: dict[str, Interval]) -> Iterator[str]:
    metadata = {model: results.get_model_metadata(model) for model in results.models}
    roles = {model: _REFERENCE_NAMES.get(fields["reference_role"]) for model, fields in metadata.items()}
    ranks = {model: fields["complexity_rank"] for model, fields in metadata.items()}
    names = {model: role for model in differences if (role := roles[model])}
    names |= {model: model for model in differences if model not in names and ranks[model] <= _MAX_COMPARATOR_RANK}
    rivals = sorted((model for model in differences if model not in names), key=ranks.__getitem__)
    simpler = [model for model in rivals if ranks[model] < ranks[results.reference]]
    if adequate := [model for model in simpler if not differences[model].low > 0]:
        names[adequate[0]] = f"the simpler {adequate[0]}"
    elif simpler:
        closest = min(simpler, key=lambda model: differences[model].estimate)
        names[closest] = f"the simpler {closest}" if len(simpler) == 1 else f"{closest}, the best simpler alternative"
    elif rivals:
        closest = min(rivals, key=lambda model: differences[model].estimate)
        names[closest] = f"the more complex {closest}" if ranks[closest] > ranks[results.reference] else closest
    names |= {model: model for model in rivals if differences[model].high < 0 and model not in names}

    def list_differences(models: list[str]) -> list[str]:
        cells = {model: format_estimate(*differences[model], is_signed=True) for model in models}
        return [
            f"{names[model]} ({', '.join(filter(None, [cell.text, cell.detail]))})" for model, cell in cells.items()
        ]

    clauses = []
    if beaten := [model for model in names if differences[model].low > 0]:
        clauses.append(f"it clearly beats {join_words(list_differences(beaten))}")
    if tied := [model for model in names if not differences[model].excludes(0)]:
        clauses.append(f"there is no clear difference from {join_words(list_differences(tied), 'or')}")
    if better := [model for model in names if differences[model].high < 0]:
        clauses.append(f"it clearly trails {join_words(list_differences(better))}")
    if clauses:
        allowance = f", allowing for {len(differences)} comparisons," * (len(differences) > 1)
        yield f"In AUROC{allowance} {'; '.join(clauses)}."
    if better:
        yield "A change of model on that ground would need a test on new patients."
    elif len(differences) > len(names):
        yield "No other model is clearly better."
    missing = [name for name in _REFERENCE_NAMES.values() if name not in roles.values()]
    if AGE not in results.schema.static_features and (name := _REFERENCE_NAMES["demographics"]) in missing:
        missing.remove(name)
        yield f"It was not compared with {name}: the study's inputs have no age."
    if missing:
        yield f"It was not compared with {' or with '.join(missing)}: this run has no such model."


def _assess_calibration(results: Results) -> tuple[CalibrationStatus, str]:
    """A fault is claimed only if it is both clear, over two tests, and larger than the tolerance."""
    model, tolerance = results.reference, _CALIBRATION_TOLERANCE
    slope, intercept = (get_interval(results.summary, model, f"calibration_{name}") for name in ("slope", "intercept"))
    split_count = results.summary.set_index("model").loc[model, "splits"]
    min_slope, max_slope = math.exp(-tolerance), math.exp(tolerance)
    faults = []
    if widen_interval(intercept, split_count=split_count, comparison_count=2).excludes(0):
        faults += ["too high"] * (intercept.estimate < -tolerance) + ["too low"] * (intercept.estimate > tolerance)
    if widen_interval(slope, split_count=split_count, comparison_count=2).excludes(1):
        faults += ["too extreme"] * (slope.estimate < min_slope) + ["too moderate"] * (slope.estimate > max_slope)
    slope_cell, intercept_cell = (format_estimate(*interval, min_decimals=2) for interval in (slope, intercept))
    figures = f"slope {slope_cell}, intercept {intercept_cell}"
    if faults:
        advice = " validate --recalibrate saves a corrected model." * (
            results.is_external and not results.run.get("recalibration")
        )
        return "poor", f"It is badly calibrated, with risks that are {join_words(faults)}: {figures}.{advice}"
    if (
        min_slope <= slope.low
        and slope.high <= max_slope
        and -tolerance <= intercept.low <= intercept.high <= tolerance
    ):
        return "good", f"It is well calibrated overall: {figures}."
    return "uncertain", f"It is not clearly miscalibrated, but good calibration is not established either: {figures}."


def _count_cases_and_controls(patients: pd.DataFrame) -> tuple[int, int]:
    return int(is_case(patients).sum()), int((patients["label"] == "none").sum())


def _assess_sample_size(results: Results) -> SampleSize:
    case_count, control_count = _count_cases_and_controls(results.cohort)
    prevalence = case_count / (case_count + control_count)
    cox_snell = estimate_cox_snell(get_interval(results.summary, results.reference, "auroc").estimate, prevalence)
    is_comparator = results.get_model_metadata(results.reference)["complexity_rank"] <= _MAX_COMPARATOR_RANK
    equation = read_equation(results, results.reference) if is_comparator else None
    if equation:
        candidate_count: int | None = len(equation[1])  # it selects no terms, and reads few of the codes that it knows
    else:
        candidate_count = count_candidate_predictors(results, results.reference)
    required_size = max(compute_riley_sizes(candidate_count, cox_snell, prevalence)) if candidate_count else None
    return SampleSize(
        case_count=round(case_count, -1),
        supported_parameter_count=count_supported_parameters(case_count + control_count, cox_snell, prevalence),
        candidate_predictor_count=candidate_count,
        is_candidate_count_exact=equation is not None,
        required_case_count=required_size and math.ceil(required_size * prevalence / 10) * 10,
    )


def _describe_sample_size(results: Results, size: SampleSize | None) -> str:
    if results.is_external:
        case_count = round(_count_cases_and_controls(results.predictions.drop_duplicates("patient_id"))[0], -1)
        judgement = "falls short of" if results.run["few_cases"] else "meets"
        return (
            f"With about {case_count:,} cases, the validation {judgement} the usual minimum of "
            f"{MIN_TEST_CLASS_COUNT} cases and as many controls."
        )
    if size is None:
        case_count = round(_count_cases_and_controls(results.cohort)[0], -1)
        return f"The cohort has about {case_count:,} cases; a signal within that interval cannot be ruled out."
    support = f"about {size.case_count:,} cases support up to {size.supported_parameter_count:,} predictor parameters"
    if not size.candidate_predictor_count:
        return f"By Riley's criteria, {support}."
    candidates = f"model had {size.candidate_predictor_count:,} candidates"
    if size.candidate_predictor_count > size.supported_parameter_count:
        return (
            f"There were too few cases by Riley's criteria: {support}, and the {candidates}, which would need about "
            f"{size.required_case_count:,} cases. The test scores remain valid, but single patients' risks may be "
            "unstable."
        )
    if size.is_candidate_count_exact:
        return f"There were enough cases by Riley's criteria: {support}, and the {candidates}."
    return (
        f"By Riley's criteria, {support}. The {candidates}, but may derive several parameters from each, so it is "
        "not established that there were enough cases."
    )


def _describe_operating_metrics(model: str, point: OperatingPoint | None, metrics: pd.DataFrame) -> Iterator[str]:
    if point is None or model not in set(metrics["model"]):
        return
    row, start = metrics.set_index("model").loc[model], f"At {describe_operating_point(point)}"
    if row["is_masked"]:
        yield f"{start}, too few test patients fall on one side for its accuracy to be shown."
    elif row["flagged"] == 0:
        yield f"{start}, it flags no test patient."
    else:
        percents = row.drop("is_masked").map(format_percent)
        yield (
            f"{start}, it flags {percents['flagged']} of test patients, with sensitivity {percents['sensitivity']}, "
            f"specificity {percents['specificity']}, PPV {percents['ppv']} and NPV {percents['npv']}."
        )
