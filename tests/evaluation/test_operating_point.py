import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from benchmarks.runs import write_run
from mehpan_ray import report
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.operating_metrics import tabulate_operating_metrics
from mehpan_ray.evaluation.report.build import build_report
from mehpan_ray.evaluation.results import load_results
from mehpan_ray.evaluation.thresholds import get_saved_threshold, get_split_thresholds
from mehpan_ray.operating_point import OperatingPoint
from mehpan_ray.training.threshold_table import ThresholdTable
from tests.stored_runs import extract_released_run, read_tree


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    write_run(directory, simulate(1000, censoring=0.25), splits=3, noise={"r_mehpan": 1.0})
    return load_results(directory)


@pytest.mark.parametrize("level", [0.001, 0.05, 0.5, 0.8, 0.999])
def test_thresholds_are_the_tightest_that_reach_the_level(level):
    rng = np.random.default_rng(0)
    risk, weight = rng.integers(1, 60, 500) / 100, rng.choice([0, 1, 1.7], 500)
    case = rng.random(500) < risk
    table = ThresholdTable.from_bytes(ThresholdTable.fit(risk, case, weight).to_bytes())
    false_positive_rate, sensitivity, scores = sk.roc_curve(case, risk, sample_weight=weight, drop_intermediate=False)
    flagged = (sensitivity * (weight @ case) + false_positive_rate * (weight @ ~case)) / weight.sum()
    expected = {"sensitivity": scores[sensitivity >= level][0], "top_fraction": scores[flagged <= level][-1]}
    for criterion, score in expected.items():
        threshold = table.get_threshold(OperatingPoint(criterion, level))
        np.testing.assert_array_equal((risk >= threshold)[weight > 0], (risk >= score)[weight > 0])
        assert threshold not in risk[weight > 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensitivity": 80}, "such as 0.2 for 20%; got 80"),
        ({"risk": float("nan")}, "--risk must be a fraction"),
        ({"risk": "0.1"}, "--risk must be a number"),
        ({"top_fraction": 0.0004}, "--top-fraction must be a multiple of 0.001"),
        ({"top_fraction": 0.9999999}, "--top-fraction must be a multiple of 0.001"),
        ({"risk": 0.1, "top_fraction": 0.1}, "Give one of"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        OperatingPoint.from_options(**options)


@pytest.mark.parametrize("point", [None, OperatingPoint("risk", 0.2), OperatingPoint("sensitivity", 0.8)])
def test_metrics_match_scikit_learn_with_censoring_weights(results, point):
    thresholds, scores = get_split_thresholds(results, point), []
    for key, test in results.predictions.groupby(["model", "split"]):
        case, flag = test.label.isin(results.schema.outcomes), test.probability >= thresholds[key]
        (npv, ppv), (specificity, sensitivity), *_ = sk.precision_recall_fscore_support(
            case, flag, average=None, sample_weight=test.weight
        )
        flagged = np.average(flag, weights=test.weight)
        scores.append(
            {"flagged": flagged, "sensitivity": sensitivity, "specificity": specificity, "ppv": ppv, "npv": npv}
        )
    actual = tabulate_operating_metrics(results, point).iloc[0]
    for name, expected in pd.DataFrame(scores).mean().items():
        assert actual[f"{name}_low"] < actual[name] == pytest.approx(expected)
        assert actual[f"{name}_high"] > expected


def test_point_that_few_patients_reach_is_masked(results):
    highest_risks = results.predictions.query("weight > 0").probability.nlargest(4)
    metrics = tabulate_operating_metrics(results, OperatingPoint("risk", highest_risks.min()))
    assert metrics.is_masked.all()
    assert metrics.filter(regex="^(flagged|sens|spec|ppv|npv)").isna().all(axis=None)


@pytest.mark.usefixtures("draft_reports")
def test_report_changes_the_point_and_no_results_file(results, tmp_path, capsys):
    directory = shutil.copytree(results.directory, tmp_path / "run")
    before = read_tree(directory)
    report.main(directory, top_fraction=0.2)
    metrics = load_results(directory).operating_metrics.iloc[0]
    assert metrics.flagged == pytest.approx(0.2, abs=0.06)
    output = capsys.readouterr().out
    assert f"top 20% of patients, it flags {metrics.flagged:.1%} of test patients" in output
    assert all(f"\n{sentence}\n" in output for sentence in load_results(directory).verdict["sentences"])  # unwrapped
    assert {name for name, data in before.items() if read_tree(directory)[name] != data} == {"private/manifest.json"}


@pytest.mark.usefixtures("draft_reports")
def test_released_run_gives_a_risk_but_no_sensitivity(tmp_path):
    run, point = extract_released_run(tmp_path), OperatingPoint("sensitivity", 0.8)
    with pytest.raises(UserError, match=r"earlier release.*Give --risk"):
        build_report(run, point)
    with pytest.raises(UserError, match=r"earlier release.*Give --risk"):
        get_saved_threshold(load_results(run), "logistic", point)
    build_report(run, OperatingPoint("risk", 0.2))
    assert load_results(run).operating_metrics.threshold.tolist() == [0.2, 0.2]
    assert json.loads((run / "verdict.json").read_text())["operating_point"] == {"risk": 0.2}
