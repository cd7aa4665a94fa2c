"""The AUROC of `mehpan_plus` without each of its parts, at its defaults.

    python -m benchmarks.ablation --questions ... [--data DIRECTORY] [--panels ...] [--splits N]
    python -m benchmarks.ablation --mechanisms ...

Questions are those of `benchmarks.real`, and measure the parts of the stack. Mechanisms are those of
`benchmarks.accuracy`, and measure the components of the blend. A part is removed from the fitted model, except where
a parameter is named, which needs another fit.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy import FOLD, print_table, simulate_cohorts
from benchmarks.real import MEPS_QUESTIONS, NHANES, load_question
from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.packed import Cohort, Fold
from mehpan_ray.evaluation.metrics import compute_calibration
from mehpan_ray.kernels.threads import use_serial_arithmetic
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.plus.scorer import STACK_ALONE
from mehpan_ray.models.plus.stack import fit_stack
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.training.fit_inputs import FitInputs

MODEL = "mehpan_plus"
COMPONENTS = "the sparse model", "the stack", "the network"


def ablate_stack(cohort: Cohort, fold: Fold, seed: int) -> dict[str, float]:
    logits = {}
    for pretraining in ("both", "transfer", "multi_task", "none"):
        parameters = get_model_spec(MODEL).complete_parameters({"pretraining": pretraining})
        inputs = FitInputs(
            model=MODEL,
            parameters=parameters,
            histories=cohort.histories,
            outcomes=cohort.outcomes,
            fold=fold,
            seed=seed,
        )
        vocabulary = inputs.fit_vocabulary(inputs.train_rows)
        with use_serial_arithmetic():
            stack, _ = fit_stack(inputs, vocabulary)
        variants = {f"`pretraining: {pretraining}`": stack}
        if pretraining == "both":
            no_regression = replace(stack.regression, coefficients=0 * stack.regression.coefficients)
            variants = {
                "the stack": stack,
                "without the trees": replace(stack, trees=None),
                "without the regression": replace(stack, regression=no_regression),
            }
        logits |= {
            name: model.compute_logit(cohort.histories, vocabulary, fold.test) for name, model in variants.items()
        }
    is_case, weight = cohort.outcomes.is_case[fold.test], fold.weight[fold.test]
    return {name: roc_auc_score(is_case, logit, sample_weight=weight) for name, logit in logits.items()}


def ablate_question(question: str, options: argparse.Namespace) -> pd.Series:
    cohort = load_question(options.data, question, options.panels)
    splits = make_splits(cohort, splits=options.splits)
    rows = [ablate_stack(cohort, splits.fits[name], seed) for seed, name in enumerate(splits.tested_names)]
    return pd.DataFrame(rows).mean()


def ablate_mechanism(mechanism: str) -> dict[str, float]:
    cohort, test_cohort = simulate_cohorts(mechanism)
    test_rows = np.arange(len(test_cohort.histories))
    predictor = fit_model(MODEL, {}, cohort.histories, cohort.outcomes, FOLD, seed=0).predictor

    def compute_logit(blend_weights: list[float], **fields) -> np.ndarray:
        scorer = replace(predictor.scorer, blend_weights=blend_weights, **fields)
        return scorer.compute_scores(test_cohort.histories, predictor.vocabulary, test_rows, 1).logit

    logits = np.array([compute_logit(weights) for weights in np.eye(len(COMPONENTS)).tolist()])
    rival = fit_model("lightgbm", {}, cohort.histories, cohort.outcomes, FOLD, seed=0).predictor
    weighted = np.array(predictor.scorer.blend_weights)[:, None] * logits
    scores = {
        "the whole model": weighted.sum(0),
        **{f"without {name}": np.delete(weighted, index, 0).sum(0) for index, name in enumerate(COMPONENTS)},
        "the stack alone": logits[1],
        "the stack alone, without its trees": compute_logit(
            STACK_ALONE, stack=replace(predictor.scorer.stack, trees=None)
        ),
        "`lightgbm`": rival.predict(test_cohort.histories)["probability"],
    }
    aurocs = {name: roc_auc_score(test_cohort.outcomes.is_case, score) for name, score in scores.items()}
    probability = expit(predictor.calibration(scores["the whole model"]))
    slope = compute_calibration(test_cohort.outcomes.is_case, probability, np.ones((1, len(test_rows))))[
        "calibration_slope"
    ]
    return aurocs | {"true risk": test_cohort.true_risk_auroc, "calibration slope of the whole model": slope[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--questions", nargs="+", choices=[*MEPS_QUESTIONS, NHANES], default=[])
    parser.add_argument("--data", type=Path, default=os.environ.get("MEHPAN_SAMPLE_DATA"))
    parser.add_argument("--panels", type=int, nargs="+")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--mechanisms", nargs="+", default=[])
    options = parser.parse_args()
    if not (options.questions and options.data) and not options.mechanisms:
        parser.error("give --questions with --data, or --mechanisms")
    if options.questions:
        table = pd.DataFrame({question: ablate_question(question, options) for question in options.questions})
        print_table("AUROC", table.assign(mean=table.drop(columns=NHANES, errors="ignore").mean(axis=1)), 4)
    if options.mechanisms:
        table = pd.DataFrame({mechanism: ablate_mechanism(mechanism) for mechanism in options.mechanisms})
        print_table("AUROC on new simulated patients", table, 3)


if __name__ == "__main__":
    main()
