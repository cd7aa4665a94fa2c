"""Do the models learn to predict who leaves, when the outcome is pure noise?

    python -m benchmarks.leavers [--patients 12000] [--models logistic lightgbm]

The histories are simulated. Everyone has the same risk, and the patients with any of three codes leave much sooner.
Each form of leaving gives a row for each model at its defaults: the test sets' mean AUROC, which should be 0.5, and
the mean predicted risk of the leavers and the stayers, which should be the true risk.
"""

import argparse
from dataclasses import replace

import numpy as np

from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.schema import NONE
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.evaluation.metrics import compute_auroc
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.registry import SHIPPED_SPECS

CODE_MODELS = [name for name, spec in SHIPPED_SPECS.items() if "age" not in (spec.inputs or ())]
TRUE_RISK = 0.18
FORMS = "constant rate", "on one day"


def find_leavers(cohort):
    """Return whether each patient has any of the three diagnoses that are nearest to one in ten patients."""
    events = cohort.histories["diagnoses"]
    patient_count = len(events.lengths)
    patients = np.repeat(np.arange(patient_count), events.lengths)
    prevalence = np.bincount(np.unique(events.code.astype(np.int64) * patient_count + patients) // patient_count)
    codes = np.argsort(np.abs(prevalence / patient_count - 0.1), kind="stable")[:3]
    return np.bincount(patients, np.isin(events.code, codes), patient_count) > 0


def draw_loss_days(is_leaver, horizon_days, form, rng):
    if form == "on one day":
        is_lost = rng.random(len(is_leaver)) < np.where(is_leaver, 0.7, 0.1)
        return np.where(is_lost, horizon_days // 2, horizon_days)
    return rng.exponential(horizon_days / np.where(is_leaver, 1.5, 0.15))


def replace_outcomes(cohort, loss_days, rng):
    """Return `cohort` with an outcome of TRUE_RISK that nothing predicts, censored at `loss_days`."""
    schema, horizon_days = cohort.schema, cohort.schema.horizon_days
    onset_days = np.ceil(rng.exponential(-horizon_days / np.log1p(-TRUE_RISK), len(loss_days)))
    days = np.minimum(np.minimum(onset_days, np.ceil(loss_days)), horizon_days)
    outcome_labels = rng.integers(1, schema.censored_label, len(days))
    label = np.select([days == onset_days, days == horizon_days], [outcome_labels, NONE], schema.censored_label)
    outcomes = replace(cohort.outcomes, label=label.astype(np.int8), follow_up_days=days.astype(np.int32))
    return replace(cohort, outcomes=outcomes)


def score_model(model, cohort, splits, is_leaver):
    """Return the means over the splits of the AUROC, and of the leavers' and the stayers' predicted risks."""
    rows = []
    for seed, fold in enumerate(splits.fits[name] for name in splits.tested_names):
        predictor = fit_model(model, {}, cohort.histories, cohort.outcomes, fold, seed=seed).predictor
        risk = predictor.predict(cohort.histories, fold.test)["probability"]
        auroc = compute_auroc(cohort.outcomes.is_case[fold.test], risk, fold.weight[None, fold.test].astype(float))[0]
        rows.append((auroc, risk[is_leaver[fold.test]].mean(), risk[~is_leaver[fold.test]].mean()))
    return np.mean(rows, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patients", type=int, default=12_000)
    parser.add_argument("--splits", type=int, default=2)
    parser.add_argument("--models", nargs="+", default=CODE_MODELS)
    options = parser.parse_args()
    simulated, rng = simulate(options.patients).cohort(), np.random.default_rng(0)
    is_leaver = find_leavers(simulated)
    print(f"{options.patients:,} simulated patients, {is_leaver.mean():.0%} leavers, true risk {TRUE_RISK}\n")
    print("| leaving | model | AUROC | leavers' risk | stayers' risk |\n|---|---|--:|--:|--:|")
    for form in FORMS:
        cohort = replace_outcomes(simulated, draw_loss_days(is_leaver, simulated.schema.horizon_days, form, rng), rng)
        splits = make_splits(cohort, splits=options.splits)
        for model in options.models:
            cells = " | ".join(f"{value:.3f}" for value in score_model(model, cohort, splits, is_leaver))
            print(f"| {form} | {model} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
