"""Do the 95% intervals of every metric and paired difference cover, and do the censoring weights keep risks right?

    python -m benchmarks.coverage [--cohorts 400] [--scenarios NAME ...]

Each cohort is a random sample of one simulated population, and goes through the product's splits, weights and intervals
with two cheap models: logistic regression on the presence of 40 common codes, and of 15. The target is the mean, over
all cohorts, of a metric on the uncensored population. Calibration is a property of one fit, and its mean is right by
construction, so the target of the slope and intercept is that of each cohort's own fits.
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.packed import Cohort
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.evaluation.collector import COMPARED_METRICS
from mehpan_ray.evaluation.intervals import compute_estimates, compute_metric_samples
from mehpan_ray.evaluation.metrics import compute_all_scores, compute_calibration, is_case
from mehpan_ray.training.calibration import find_best_threshold

CODE_COUNTS = 40, 15
POPULATION_MULTIPLE = 20  # of a cohort's size
CALIBRATION_METRICS = ["calibration_slope", "calibration_intercept"]


class Scenario(NamedTuple):
    patient_count: int = 1000
    loss_hazard: float = 0  # over the horizon
    leaver_hazard_ratio: float = 1  # of the patients who have the common code that best predicts the outcome
    retained_case_fraction: float = 1


SCENARIOS = {
    "uncensored": Scenario(),
    "censored": Scenario(loss_hazard=0.4),
    "informative": Scenario(loss_hazard=0.25, leaver_hazard_ratio=5),
    "rare": Scenario(patient_count=4000, retained_case_fraction=0.13),
}


class Sample(NamedTuple):
    features: np.ndarray  # [patient, code]: whether the patient has it
    cohort: Cohort

    @property
    def outcomes(self):
        return self.cohort.outcomes

    def select_rows(self, rows):
        cohort, outcomes = self.cohort, self.outcomes
        outcomes = replace(outcomes, label=outcomes.label[rows], follow_up_days=outcomes.follow_up_days[rows])
        columns = {name: getattr(cohort, name)[rows] for name in ("patient_id", "index_date", "sex", "age")}
        histories = cohort.histories.select_patients(rows)
        return Sample(self.features[rows], replace(cohort, histories=histories, outcomes=outcomes, **columns))


def simulate_population(scenario, rng):
    cohort = simulate(POPULATION_MULTIPLE * scenario.patient_count).cohort()
    events, patient_count = cohort.histories["diagnoses"], len(cohort.histories)
    ranks = np.argsort(np.argsort(-np.bincount(events.code), kind="stable"))
    is_present = np.zeros((patient_count, CODE_COUNTS[0] + 1))
    is_present[np.repeat(np.arange(patient_count), events.lengths), np.minimum(ranks[events.code], CODE_COUNTS[0])] = 1
    is_retained = ~cohort.outcomes.is_case | (rng.random(patient_count) < scenario.retained_case_fraction)
    return Sample(is_present[:, :-1], cohort).select_rows(np.flatnonzero(is_retained))


def censor_sample(sample, loss_hazards, rng):
    outcomes = sample.outcomes
    loss_days = np.ceil(rng.exponential(outcomes.horizon_days, len(loss_hazards)) / np.maximum(loss_hazards, 1e-9))
    label = np.where(loss_days < outcomes.follow_up_days, outcomes.schema.censored_label, outcomes.label)
    days = np.minimum(loss_days, outcomes.follow_up_days).astype(np.int32)
    return Sample(sample.features, replace(sample.cohort, outcomes=replace(outcomes, label=label, follow_up_days=days)))


def fit_model(sample, fold, code_count):
    """Return a function from a sample, its rows and their weights to a table of predictions."""
    features, outcomes = sample.features[:, :code_count], sample.outcomes

    def fit_logistic(rows, target):
        model = LogisticRegression(alpha=3, solver="newton-cholesky")
        return model.fit(features[rows], target[rows], fold.weight[rows])

    risk_model = fit_logistic(fold.train, outcomes.is_case)
    outcome_model = fit_logistic(fold.train[outcomes.is_case[fold.train]], outcomes.label)
    risk = risk_model.predict_proba(features[fold.validation])[:, 1]
    threshold = find_best_threshold(risk, outcomes.is_case[fold.validation], fold.weight[fold.validation])

    def predict_sample(other, rows=slice(None), weight=1.0):
        inputs = other.features[rows, :code_count]
        risk, fractions = risk_model.predict_proba(inputs)[:, 1], outcome_model.predict_proba(inputs)
        columns = {f"p_{name}": risk * fractions[:, index] for index, name in enumerate(outcomes.schema.outcomes)}
        label = pd.Categorical.from_codes(other.outcomes.label[rows], outcomes.schema.labels)
        return pd.DataFrame({"label": label, "weight": weight, "threshold": threshold, "probability": risk, **columns})

    return predict_sample


def evaluate_cohort(sample, population, seed):
    """Return a row for each metric and difference: its interval, and its value on the population."""
    splits = make_splits(sample.cohort, seed=seed)
    folds = [splits.fits[name] for name in splits.tested_names]
    test_ratio = len(folds[0].test) / ((~splits.in_pool).sum() - len(folds[0].test))
    statistic, ones = (
        partial(compute_all_scores, sample.outcomes.schema.outcomes),
        np.ones((1, len(population.features))),
    )
    models_by_size = [[fit_model(sample, fold, code_count) for fold in folds] for code_count in CODE_COUNTS]
    samples, targets = [], []
    for models in models_by_size:
        predictions = pd.concat(
            model(sample, fold.test, fold.weight[fold.test]).assign(split=index)
            for index, (model, fold) in enumerate(zip(models, folds, strict=True))
        )
        samples.append(compute_metric_samples(predictions, statistic, test_ratio))
        targets.append(pd.DataFrame(statistic(models[0](population), ones)).iloc[0])
    paired = compute_estimates(samples[0] - samples[1], is_difference=True).assign(target=targets[0] - targets[1])
    tables = (model(population) for model in models_by_size[0])
    calibrations = [pd.DataFrame(compute_calibration(is_case(t), t["probability"].to_numpy(), ones)) for t in tables]
    targets[0][CALIBRATION_METRICS] = pd.concat(calibrations).mean()
    single = compute_estimates(samples[0]).assign(target=targets[0])
    return pd.concat([single, paired.loc[COMPARED_METRICS].rename(index="difference in {}".format)])


def measure_coverage(scenario, cohort_count):
    """Return the fraction of intervals that cover, by metric, and the mean calibration intercept on the population."""
    rng = np.random.default_rng(0)
    population = simulate_population(scenario, rng)
    leaver_code = np.nanargmax([np.cov(column, population.outcomes.is_case)[0, 1] for column in population.features.T])
    tables = []
    with threadpool_limits(1):
        for seed in range(cohort_count):
            sample = population.select_rows(rng.integers(len(population.features), size=scenario.patient_count))
            loss_hazards = scenario.loss_hazard * scenario.leaver_hazard_ratio ** sample.features[:, leaver_code]
            tables.append(evaluate_cohort(censor_sample(sample, loss_hazards, rng), population, seed))
    results = pd.concat(tables)
    mean_target = results.groupby(level=0)["target"].transform("mean")
    target = mean_target.where(~results.index.isin(CALIBRATION_METRICS), results["target"].to_numpy())
    is_covered = (results["low"] <= target) & (target <= results["high"])
    return is_covered.groupby(level=0, sort=False).mean(), results.loc["calibration_intercept", "target"].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cohorts", type=int, default=400)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    options = parser.parse_args()
    for name in options.scenarios:
        coverage, intercept = measure_coverage(SCENARIOS[name], options.cohorts)
        print(f"\n{name}: {options.cohorts:,} simulated cohorts of {SCENARIOS[name].patient_count:,} patients")
        print(coverage.map("{:.1%}".format).to_string())
        print(f"mean calibration intercept on the population: {intercept:+.3f}", flush=True)


if __name__ == "__main__":
    main()
