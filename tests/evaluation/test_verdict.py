import json
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from benchmarks import verdict as benchmark
from benchmarks.runs import add_files, write_run
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.evaluation.comparisons import FAMILY_ERROR_RATE, Interval, list_models_above_chance, widen_interval
from mehpan_ray.evaluation.results import load_results
from mehpan_ray.evaluation.sample_size import compute_riley_sizes, count_supported_parameters, estimate_cox_snell
from mehpan_ray.evaluation.table import format_estimate
from mehpan_ray.evaluation.verdict import build_verdict
from mehpan_ray.formatting import format_number, format_percent
from mehpan_ray.training.equation import Term

NOISE = {"r_mehpan": 0.5, "lightgbm": 0.5, "logistic": 3.0, "record_length": 1000.0}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    write_run(directory, simulate(2000), splits=6, noise=NOISE)
    add_files(directory, {"private/models/lightgbm/model.json": b'{"codes": [["A", "B"], ["C"]]}'})
    add_files(directory, {"private/models/logistic/model.json": b'{"codes": [[%s"A"]]}' % (b'"A",' * 999)})
    return load_results(directory)


def get_verdict(results, model, **summary_values):
    changed = replace(results, run=results.run | {"recommended_model": model})
    vars(changed)["summary"] = results.summary.assign(**summary_values)
    return build_verdict(changed, None, results.summary[["model"]])


def test_riley_sizes_match_the_published_example():
    """Riley et al. (2019), as the manual of their pmsampsize package prints it."""
    assert compute_riley_sizes(24, 0.288, 0.174) == (623, 662, 221)
    assert [count_supported_parameters(size, 0.288, 0.174) for size in (220, 661, 662)] == [0, 23, 24]
    assert max(compute_riley_sizes(24, estimate_cox_snell(0.89, 0.174), 0.174)) == pytest.approx(660, abs=3)


@pytest.mark.parametrize(("auroc", "prevalence"), [(0.7, 0.03), (0.85, 0.4)])
def test_cox_snell_matches_a_logistic_fit(auroc, prevalence):
    case = np.arange(100_000) < 100_000 * prevalence
    score = np.concatenate([stats.norm.ppf((np.arange(size) + 0.5) / size) for size in (case.sum(), (~case).sum())])
    fit = sm.Logit(case, sm.add_constant(score + case * np.sqrt(2) * stats.norm.ppf(auroc))).fit(disp=0)
    assert estimate_cox_snell(auroc, prevalence) == pytest.approx(1 - np.exp(-fit.llr / len(case)), rel=2e-3)


def test_widened_interval_is_bonferronis():
    sample = np.random.default_rng(0).normal(size=10)
    test = stats.ttest_1samp(sample, 0)
    widened = widen_interval(Interval(sample.mean(), *test.confidence_interval()), split_count=10, comparison_count=4)
    assert widened[1:] == pytest.approx(tuple(test.confidence_interval(1 - FAMILY_ERROR_RATE / 4)))


def test_verdict_names_clear_differences_ties_and_missing_references(results):
    verdict = get_verdict(results, "r_mehpan")
    assert verdict.model == "r_mehpan"
    assert verdict.sentences[0].startswith("Use R-MeHPAN (--model r_mehpan), which has AUROC")
    assert f"{results.summary.auroc[0]:.3f}" in verdict.sentences[0]
    for phrase in (
        "allowing for 3 comparisons, it clearly beats record length (+",
        "no clear difference from the simpler lightgbm (",
        "not compared with age and sex",
    ):
        assert phrase in verdict.sentences[1]
    assert "clearly beats record length" in (text := get_verdict(results, "lightgbm").sentences[1])
    assert "and the simpler logistic (+" in text
    assert "lightgbm (-" in get_verdict(results, "logistic").sentences[1].partition("clearly trails")[2]


def test_model_at_chance_is_not_advised(results):
    verdict = get_verdict(results, "record_length")
    assert verdict.model is None
    assert verdict.sentences[0].startswith("Do not use record_length")
    assert get_verdict(results, "r_mehpan", auroc=0.52, auroc_low=0.47).sentences[0].startswith("Nothing was learned")


def test_strong_model_is_above_chance_despite_a_wide_interval(results):
    summary = results.summary.assign(auroc_low=0.1)
    assert {"r_mehpan", "lightgbm"} <= set(list_models_above_chance(summary, results.predictions))


@pytest.mark.parametrize(
    ("slope", "intercept", "half_width", "status", "phrase"),
    [
        (1.0, 0.0, 0.1, "good", "well calibrated"),
        (0.9, 0.1, 0.02, "good", "well calibrated"),
        (0.7, 0.3, 0.5, "uncertain", "not established"),
        (0.6, 0.0, 0.1, "poor", "too extreme"),
        (1.0, 0.5, 0.1, "poor", "too low"),
        (1.5, -0.5, 0.1, "poor", "too high and too moderate"),
    ],
)
def test_calibration_sentence_follows_the_intervals(results, slope, intercept, half_width, status, phrase):
    values = {
        f"calibration_{name}{suffix}": value + sign * half_width
        for name, value in (("slope", slope), ("intercept", intercept))
        for suffix, sign in (("", 0), ("_low", -1), ("_high", 1))
    }
    verdict = get_verdict(results, "r_mehpan", **values)
    assert verdict.calibration == status
    assert phrase in verdict.sentences[2]


def test_badly_calibrated_sex_reaches_the_cautions(results):
    is_female = results.predictions.patient_id.isin(results.cohort.query("sex == 'female'").patient_id)
    changed = replace(results)
    vars(changed)["predictions"] = results.predictions.assign(
        probability=results.predictions.probability / (1 + is_female)
    )
    assert "sex female (too low" in " ".join(build_verdict(changed, None, results.summary).cautions)
    assert "calibrated" not in " ".join(build_verdict(results, None, results.summary).cautions)


def test_sample_size_is_judged_against_the_saved_models_predictors(results):
    assert "had 3 candidates, but may derive several" in get_verdict(results, "lightgbm").sentences[-1]
    assert "too few cases by Riley's criteria" in (sentence := get_verdict(results, "logistic").sentences[-1])
    assert "had 1,000 candidates" in sentence


def test_only_a_fixed_equation_is_said_to_have_enough_cases(tmp_path):
    write_run(tmp_path, simulate(2000), splits=2, noise={"age_sex": 1.0})
    term = Term("age", "", "years", 0.04, patient_count=None, standard_deviation=12)
    equation = {"intercept": -3.0, "terms": [term._asdict()] * 4}
    add_files(tmp_path, {"private/models/age_sex/equation.json": json.dumps(equation).encode()})
    sentence = get_verdict(load_results(tmp_path), "age_sex").sentences[-1]
    assert sentence.startswith("There were enough cases by Riley's criteria")
    assert sentence.endswith("had 4 candidates.")


def test_benchmark_finds_a_large_difference_and_no_signal_in_noise():
    assert benchmark.measure_claims(benchmark.Scenario(2, first_shift=0.6), 2)["claims a difference"] == 1
    assert benchmark.measure_claims(benchmark.Scenario(2, shared_shift=0, own_shift=0), 2)["claims a signal"] == 0


def test_numbers_keep_the_digits_that_matter():
    assert [format_number(value) for value in (0.030149, 0.99996, 12345.6, np.nan)] == [
        "0.0301",
        "1.00",
        "12,346",
        "n/a",
    ]
    assert [format_percent(value) for value in (0.00042, 0.0314, 0.45, 0)] == ["0.042%", "3.1%", "45.0%", "0.0%"]
    assert str(format_estimate(4e-5, -3e-5, 1.1e-4, is_signed=True)) == "+0.00004 (-0.00003 to +0.00011)"
    assert str(format_estimate(0.001, 2e-5, 0.002, is_signed=True)) == "+0.00100 (+0.00002 to +0.00200)"
    assert str(format_estimate(0.7812, 0.7501, 0.8123)) == "0.781 (0.750 to 0.812)"
    assert str(format_estimate(1e-17, -1e-17, 3e-17)) == "0.000 (0.000 to 0.000)"
