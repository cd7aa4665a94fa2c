"""Run directories for benchmarks and tests, made without a sweep.

Each model's test predictions are the simulator's true risk, blurred by its own noise. A saved model is a real fit.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import expit, logit, softmax

from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.evaluation.cohort_export import write_cohort
from mehpan_ray.evaluation.collector import SplitResult, write_results
from mehpan_ray.output import open_output_directory
from mehpan_ray.run_layout import PROFILE_JSON, RUN_FILES
from mehpan_ray.training.threshold_table import ThresholdTable

NOISE = {"r_mehpan": 1.0, "logistic": 1.6, "record_length": 5.0}


def shrink_to_risk(noisy_log_odds, noise):
    return expit(noisy_log_odds / (1 + noise**2 / 8) - 0.05 * noise**2)


def blur_true_risk(simulation, cohort, model, split, test, noise):
    label, schema = cohort.outcomes.label, cohort.schema
    rng = np.random.default_rng([split, *model.encode()])
    error = rng.normal(0, noise, len(test))
    probability = shrink_to_risk(simulation.log_odds[test] + error, noise)
    outcomes = schema.outcomes
    is_true_outcome = label[test, None] == np.arange(1, len(outcomes) + 1)
    fractions = softmax(is_true_outcome + rng.normal(0, noise, is_true_outcome.shape), 1)
    predictions = {"probability": probability.round(3).clip(0.001, 0.999)}  # rounded, so that there are ties
    predictions |= {f"p_{name}": probability * fractions[:, index] for index, name in enumerate(outcomes)}
    if model == "r_mehpan":
        for year in range(1, 6):
            predictions[f"risk_year_{year}"] = expit(logit(simulation.true_risk_by(365 * year)[test]) + error)
    other_risk = shrink_to_risk(simulation.log_odds + rng.normal(0, noise, len(label)), noise)
    table = ThresholdTable.fit(other_risk, cohort.outcomes.is_case, 1.0 - np.isin(np.arange(len(label)), test))
    threshold = 0.3 + 0.02 * (split % 3 - 1)
    return SplitResult(
        model, split, 100 + split, threshold, 4, 1000, 30.0 + split, "node", "cpu", predictions, table.to_bytes()
    )


def relabel_cases(cohort, outcomes):
    """Return `cohort` with its cases divided evenly among the names `outcomes`."""
    schema = replace(cohort.schema, outcomes=outcomes)
    case_labels = 1 + np.cumsum(cohort.outcomes.is_case) % len(outcomes)
    label = np.select([cohort.outcomes.is_case, cohort.outcomes.is_censored], [case_labels, schema.censored_label])
    study = {"cohort": {"outcomes": {name: [f"I2{index}"] for index, name in enumerate(outcomes)}}}
    return replace(cohort, outcomes=replace(cohort.outcomes, label=label.astype(np.int8), schema=schema), study=study)


def write_run(output_directory, simulation, *, cohort=None, splits=10, validation="pool", noise=NOISE, missing=()):
    cohort = cohort or simulation.cohort()
    design = make_splits(cohort, splits=splits, validation=validation)
    folds = [design.fits[name] for name in design.tested_names]
    results = [
        blur_true_risk(simulation, cohort, model, split, fold.test, noise[model])
        for model in noise
        for split, fold in enumerate(folds)
        if (model, split) not in missing
    ]
    rng = np.random.default_rng(0)
    trials = pd.DataFrame(
        {"model": model, "search": "pool", "trial": trial, "seed": trial, "seconds": 1.0}
        | {"state": "pruned" if trial % 3 == 2 else "complete", "score": 0.4 + rng.exponential(0.02)}
        for model in list(noise)[:2]
        for trial in range(12)
    )
    settings = {"models": list(noise), "trials": 12, "splits": splits, "seed": 0, "validation": validation}
    run = {
        "settings": settings,
        "parameters": {"r_mehpan": {"gru_width": 32, "learning_rate": 0.003}},
        "importance": {"r_mehpan": {"learning_rate": 0.7, "gru_width": 0.3}},
        "recommended_model": "r_mehpan",
    }
    with open_output_directory(output_directory, RUN_FILES) as output:
        write_cohort(cohort, output)
        is_complete = write_results(
            output, cohort=cohort, folds=folds, in_pool=design.in_pool, results=results, trials=trials, run=run
        )
        output.commit()
    return is_complete


def add_files(output_directory, contents):
    with open_output_directory(output_directory, ()) as output:
        for name, content in contents.items():
            output.write_bytes(name, content)
        output.commit()


def fit_final_model(cohort, model, **parameters):
    from mehpan_ray.models.fit import fit_model

    fold = make_splits(cohort, splits=1).fits["final"]
    return fit_model(model, parameters, cohort.histories, cohort.outcomes, fold, seed=0, thread_count=2).predictor


def save_model(output_directory, predictor, cohort):
    from mehpan_ray.inference.profile import build_profile

    validation_rows = make_splits(cohort, splits=1).fits["final"].validation
    profile = build_profile(predictor, cohort.histories, validation_rows, cohort.study)
    files = predictor.to_files() | {PROFILE_JSON: profile.to_bytes()}
    add_files(output_directory, {f"private/models/{predictor.model}/{name}": data for name, data in files.items()})
