from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from mehpan_ray import load_results
from mehpan_ray.data.cohort.splits import POOL, make_splits
from mehpan_ray.data.packed import Fold
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.evaluation.recommendation import describe_recommendation
from mehpan_ray.jobs import JobResult
from mehpan_ray.tuning.recommendation import Comparison, ModelScore, compare_models, select_by_majority
from tests.tuning.fakes import build_job_runner, build_schedule, evaluate_fake_objective, run_schedule

MODELS = ("logistic", "r_mehpan")


@cache
def simulate_cohort():
    cohort = simulate(1500, censoring=0.1).cohort()
    return replace(cohort, groups={"site": np.resize(["a", "b", "c", ""], len(cohort.patient_id))})


@pytest.mark.parametrize(
    "options",
    [
        {"splits": 3},
        {"splits": 2, "validation": "nested"},
        {"splits": 1, "validation": "temporal"},
        {"validation": "group", "split_by": "site"},
    ],
)
def test_comparison_folds_exclude_test_patients_and_do_not_stop_early_on_the_scored_ones(options):
    splits = make_splits(simulate_cohort(), **options)
    for name in splits.tested_names:
        test = splits.fits[name].test
        for fold in splits.comparisons[splits.search_of[name]].values():
            rows = np.concatenate([fold.train, fold.validation, fold.test, test])
            assert len(rows) == len(set(rows))
            assert not fold.weight[test].any()
            assert simulate_cohort().outcomes.is_case[fold.validation].any()


@pytest.mark.parametrize(("case_count", "expected_count"), [(40, 12), (1000, 8), (2000, 3), (7000, 1)])
def test_comparison_has_fewer_folds_with_more_cases(case_count, expected_count):
    cohort = simulate(300).cohort()
    label = (np.arange(20_000) < case_count).astype(np.int8)
    outcomes = replace(cohort.outcomes, label=label, follow_up_days=np.full(len(label), 100, np.int32))
    splits = make_splits(replace(cohort, outcomes=outcomes), splits=1)
    assert len(folds := splits.comparisons[POOL].values()) == expected_count
    if expected_count <= 3:  # none of these patients chose the winning trial
        assert not any(np.isin(fold.test, splits.searches[POOL][0].validation).any() for fold in folds)


def test_compare_models_gives_the_auroc_and_the_spread_of_a_paired_difference():
    rng = np.random.default_rng(0)
    is_case, weight = np.arange(800) < 200, rng.uniform(1, 2, 800)
    rows = [np.arange(index, 800, 2) for index in (0, 1, 0, 1)]  # a repeat adds no information about the patients
    folds = [Fold(train=rows[0][:0], validation=rows[0][:0], test=test, weight=weight) for test in rows]
    differences = []
    for _ in range(150):
        shared = is_case + rng.normal(size=800)
        scores = {"simple": np.round(shared + rng.normal(size=800)), "complex": shared}
        comparison = compare_models({m: [s[test] for test in rows] for m, s in scores.items()}, folds, is_case)
        differences.append(comparison.scores["simple"][1:])
    aurocs = [roc_auc_score(is_case[test], scores["simple"][test], sample_weight=weight[test]) for test in rows]
    assert comparison.scores["simple"].auroc == pytest.approx(np.mean(aurocs))
    assert np.mean(differences, 0)[1] == pytest.approx(np.std(differences, 0)[0], rel=0.15)


def build_comparison(difference, standard_error):
    simple = ModelScore(0.7 + difference, difference, standard_error)
    return Comparison({"simple": simple, "complex": ModelScore(0.7, 0, 0)})


@pytest.mark.parametrize(
    ("difference", "standard_error", "expected"),
    [(0, 0, "simple"), (-0.001, 0.01, "simple"), (-0.001, 0.0002, "complex"), (-0.01, 0.02, "complex")],
)
def test_simpler_model_wins_only_a_small_and_uncertain_difference(difference, standard_error, expected):
    assert build_comparison(difference, standard_error).selected_model == expected


@pytest.mark.parametrize(
    ("lead", "standard_error", "expected"),
    [(-0.02, 0.02, "complex"), (-0.08, 0.02, "simple"), (-0.005, 0.003, "simple"), (0.001, 0.01, "complex")],
)
def test_prior_lead_of_a_pretrained_model_yields_to_evidence(lead, standard_error, expected):
    """The posterior leads are 0.008, -0.004, -0.003 and 0.008."""
    scores = {
        "simple": ModelScore(0.7, min(-lead, 0), standard_error * (lead > 0)),
        "complex": ModelScore(0.7 + lead, min(lead, 0), standard_error * (lead < 0)),
    }
    assert Comparison(scores, ["complex"]).selected_model == expected


@pytest.mark.parametrize(("pretraining", "expected"), [("both", ["mehpan_plus"]), ("none", [])])
def test_prior_applies_only_to_a_model_that_pretrains(tmp_path, pretraining, expected):
    models = ["logistic", "mehpan_plus"]
    schedule = build_schedule(tmp_path, models, {"pretraining": pretraining}, trials=1)
    is_case = build_job_runner().outcomes.is_case
    corpus = SimpleNamespace(outside=range(len(is_case)))
    folds = {part: replace(fold, corpus=corpus) for part, fold in schedule.splits.comparisons[POOL].items()}
    splits = replace(schedule.splits, comparisons={POOL: folds})
    schedule = replace(schedule, splits=splits, compared_models=models, is_case=is_case)
    assert schedule.compare_models(models)[POOL].pretrained_models == expected


def test_select_by_majority_prefers_the_simpler_of_equally_frequent_models():
    tie, lead = build_comparison(0, 0), build_comparison(-0.1, 0)
    assert select_by_majority([lead, tie]) == "simple"
    assert select_by_majority([lead, tie, lead]) == "complex"


def test_schedule_recommends_by_the_comparison_folds_alone_and_resumes_them(tmp_path):
    job_runner = build_job_runner()
    is_case = job_runner.outcomes.is_case

    def run_job(job):
        """r_mehpan is perfect on the comparison folds, and logistic on the splits."""
        if job.trial is not None:
            return evaluate_fake_objective(job)
        is_perfect = (job.model == "logistic") == (job.part in job_runner.splits.fits)
        probability = is_case[job_runner.splits.get_fold(job.part).test] * float(is_perfect)
        return JobResult(job=job, state="complete", curves=[[0.3]]), {"probability": probability}

    jobs = []
    for max_job_count in (5, 9, 100):
        schedule = replace(build_schedule(tmp_path, MODELS, trials=0), compared_models=MODELS, is_case=is_case)
        jobs += run_schedule(schedule, run_job, max_job_count=max_job_count)
    assert len(jobs) == len({job.key for job in jobs}) == 2 * (12 + 4)
    assert schedule.recommend_model(MODELS) == "r_mehpan"
    assert [job.model for job in jobs if job.ranks_codes] == ["r_mehpan"]


@pytest.mark.usefixtures("plugin_path")
def test_sweep_compares_models_once_there_are_two_candidates(sweep):
    sweep.run(["record_length", "mine.py:COUNT"], trials=0)
    assert {job.part for job in sweep.started_jobs} == {"split-0", "final"}
    sweep.run(["logistic"], trials=0)  # the plugin cannot be fitted on the comparison folds
    assert "recommendation" not in load_results(sweep.run_directory).run

    sweep.run(["logistic", "mine.py:COUNT"], trials=0)
    assert {job.part for job in sweep.started_jobs} == {f"pool-fold-{index}" for index in range(12)}
    results = load_results(sweep.run_directory)
    assert list(results.run["recommendation"]["scores"]) == ["logistic", "diagnosis_count"]
    assert "chosen without any test patient" in describe_recommendation(results)
    sweep.run(["logistic"], trials=0)
    assert not sweep.started_jobs
    assert load_results(sweep.run_directory).run["recommendation"] == results.run["recommendation"]
