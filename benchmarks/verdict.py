"""How often does the verdict claim a difference between equal models, or a signal in noise, and what is its power?

    python -m benchmarks.verdict [--runs 200] [--scenarios NAME ...]

Each run draws a new simulated cohort, and takes it through the product's splits, intervals and tests. Every model is a
ridge logistic regression, refitted in each split, on features that all share and as many of its own. The features are
exchangeable, so the models are equal. The one with the best AUROC in the tuning pool is compared with the others.
In a scenario of power, the first model's own features are stronger.
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from threadpoolctl import threadpool_limits

from mehpan_ray.data.cohort.splits import POOL, make_splits
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.evaluation.collector import compute_test_ratio
from mehpan_ray.evaluation.comparisons import compare_aurocs, list_models_above_chance
from mehpan_ray.evaluation.intervals import compute_estimates, compute_metric_samples
from mehpan_ray.evaluation.metrics import compute_auroc

FEATURE_COUNT = 10  # shared, and as many for each model
RIDGE_PENALTY = 3
NEWTON_STEP_COUNT = 4


class Scenario(NamedTuple):
    model_count: int
    split_count: int = 10
    patient_count: int = 1500
    prevalence: float = 0.2
    shared_shift: float = 0.25  # between the means of cases and controls, in each shared feature
    own_shift: float = 0.15
    first_shift: float | None = None  # replaces `own_shift` in the first model


RARE = {"patient_count": 5000, "prevalence": 0.02}
SCENARIOS = {
    "two": Scenario(2),
    "two_rare": Scenario(2, **RARE),
    "two_unshared": Scenario(2, shared_shift=0, own_shift=0.3),
    "one_split": Scenario(2, split_count=1),
    "three_splits": Scenario(4, split_count=3),
    "thirty_splits": Scenario(2, split_count=30),
    "five_rare": Scenario(5, **RARE),
    "ten": Scenario(10),
    "noise": Scenario(4, shared_shift=0, own_shift=0),
    "noise_rare": Scenario(2, shared_shift=0, own_shift=0, **RARE),
    "power": Scenario(2, first_shift=0.3),
    "power_five": Scenario(5, first_shift=0.3),
    "power_large": Scenario(2, patient_count=10_000, first_shift=0.2),
}


def fit_logistic(design, target):
    coefficients = np.zeros(design.shape[1])
    coefficients[0] = np.log(target.mean() / (1 - target.mean()))
    penalty = np.diag([0, *[RIDGE_PENALTY] * (design.shape[1] - 1)])
    for _ in range(NEWTON_STEP_COUNT):
        risk = expit(design @ coefficients)
        information = (design.T * (risk * (1 - risk))) @ design + penalty
        coefficients += np.linalg.solve(information, design.T @ (target - risk) - penalty @ coefficients)
    return coefficients


def compute_aurocs(models, best, test, counts):
    """Return each model's AUROC, and that of `best` less each other's. One call for all models saves most time."""
    aurocs = {model: compute_auroc(test["is_case"].to_numpy(), test[model].to_numpy(), counts) for model in models}
    differences = {f"less_{model}": aurocs[best] - aurocs[model] for model in models if model != best}
    return {f"auroc_{model}": values for model, values in aurocs.items()} | differences


def draw_designs(scenario, case, rng):
    """Return each model's design matrix, by name."""

    def draw_features(shift):
        return rng.normal(size=(len(case), FEATURE_COUNT)) + shift * case[:, None]

    shifts = [scenario.first_shift or scenario.own_shift, *[scenario.own_shift] * (scenario.model_count - 1)]
    shared = np.column_stack([np.ones(len(case)), draw_features(scenario.shared_shift)])
    return {f"model_{index}": np.column_stack([shared, draw_features(shift)]) for index, shift in enumerate(shifts)}


def simulate_run(scenario, template, seed):
    rng = np.random.default_rng([seed, *repr(scenario).encode()])
    case = rng.random(scenario.patient_count) < scenario.prevalence
    cohort = replace(template, outcomes=replace(template.outcomes, label=case.astype(np.int8)))
    splits = make_splits(cohort, splits=scenario.split_count, seed=seed)
    folds = [splits.fits[name] for name in splits.tested_names]
    test_ratio = compute_test_ratio(folds, splits.in_pool, "pool")
    rows = np.concatenate([fold.test for fold in folds])
    probabilities, pool_aurocs = {}, {}
    for model, design in draw_designs(scenario, case, rng).items():

        def predict_risk(fold, scored_rows, design=design):
            return expit(design[scored_rows] @ fit_logistic(design[fold.train], case[fold.train]))

        pool_aurocs[model] = sum(
            compute_auroc(
                case[fold.validation], predict_risk(fold, fold.validation), fold.weight[None, fold.validation]
            )
            for fold in splits.searches[POOL]
        )
        probabilities[model] = np.concatenate([predict_risk(fold, fold.test) for fold in folds])
    models, best = list(probabilities), max(pool_aurocs, key=pool_aurocs.get)
    columns = {
        "label": pd.Categorical.from_codes(case[rows].astype(int), ["none", "case"]),
        "is_case": case[rows],
        "split": np.repeat(range(len(folds)), len(folds[0].test)),
        "weight": 1.0,
        "threshold": 0.5,
    }
    samples = compute_metric_samples(
        pd.DataFrame(columns | probabilities), partial(compute_aurocs, models, best), test_ratio
    )
    estimates = compute_estimates(samples, is_difference=True)[["mean", "low", "high"]]
    summary = estimates[: len(models)].set_axis(["auroc", "auroc_low", "auroc_high"], axis="columns")
    summary = summary.assign(model=models, splits=len(folds)).reset_index(drop=True)
    differences = estimates[len(models) :].rename(columns={"mean": "difference"})
    differences = differences.assign(model=best, reference=[model for model in models if model != best], metric="auroc")
    intervals = compare_aurocs(summary, differences, best)
    predictions = pd.concat([pd.DataFrame(columns)] * len(models), ignore_index=True)
    predictions["model"] = pd.Categorical.from_codes(np.repeat(range(len(models)), len(rows)), models)
    aurocs = summary["auroc"]
    return {
        "AUROC": aurocs.mean(),
        "first less others": aurocs[0] - aurocs[1:].mean(),
        "claims a difference": any(interval.excludes(0) for interval in intervals.values()),
        "uncorrected": (differences["low"] * differences["high"] > 0).any(),
        "claims a signal": bool(list_models_above_chance(summary, predictions)),
    }


def measure_claims(scenario, run_count):
    """Return the mean over the runs of each figure of `simulate_run`."""
    template = simulate(scenario.patient_count).cohort()
    with threadpool_limits(1):
        return pd.DataFrame(simulate_run(scenario, template, seed) for seed in range(run_count)).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    options = parser.parse_args()
    for name in options.scenarios:
        figures = ", ".join(
            f"{key} {value:.3f}" for key, value in measure_claims(SCENARIOS[name], options.runs).items()
        )
        print(f"{name} ({options.runs:,} simulated runs): {figures}", flush=True)


if __name__ == "__main__":
    main()
