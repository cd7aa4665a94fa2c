"""How far the recommended model trails the best one in test AUROC, on the MEPS questions.

    python -m benchmarks.recommendation [--data DIRECTORY] [--panels ...] [--questions ...] [--models ...] [--out DIR]

Each model is fitted at its defaults, in this process, as a sweep with --trials 0 fits it: on the comparison folds of
the pool, which choose the model, and on the splits, which test it. With the --out of benchmarks.real, the splits are
not fitted again. The best model is picked by its test AUROC, so its own figure is optimistic.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.accuracy import print_table
from benchmarks.real import MEPS_QUESTIONS, evaluate_question, load_question
from mehpan_ray.data.cohort.splits import POOL, make_splits
from mehpan_ray.data.packed import Cohort, Fold
from mehpan_ray.models.fit import compile_kernels, fit_model
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.tuning.job_results import derive_seed
from mehpan_ray.tuning.recommendation import compare_models
from mehpan_ray.tuning.space import load_space, make_space


def predict_folds(model: str, cohort: Cohort, folds: dict[str, Fold], cache: Path | None) -> list[np.ndarray]:
    if cache and cache.exists():
        with np.load(cache) as stored:
            return [stored[part] for part in folds]
    probabilities = {}
    for part, fold in folds.items():
        predictor = fit_model(model, {}, cohort.histories, cohort.outcomes, fold, seed=derive_seed(0, part)).predictor
        probabilities[part] = predictor.predict(cohort.histories, fold.test)["probability"]
    if cache:
        np.savez(cache, allow_pickle=False, **probabilities)
    return list(probabilities.values())


def evaluate_recommendation(question: str, options: argparse.Namespace) -> pd.DataFrame:
    """Return each model's `pool` and `test` AUROC, and whether it `is_recommended`."""
    cohort = load_question(options.data, question, options.panels)
    models = [
        model
        for model in make_space(options.models, {}, trials=0).list_candidates()
        if not get_model_spec(model).describe_unavailability(cohort.histories, cohort.schema)
    ]
    folds = make_splits(cohort, splits=1).comparisons[POOL]
    probabilities = {}
    for model in models:
        compile_kernels(get_model_spec(model))
        cache = options.out and options.out / f"{question}.{cohort.fingerprint[:8]}.{model}.pool.npz"
        probabilities[model] = predict_folds(model, cohort, folds, cache)
    corpus_readers = [model for model in models if get_model_spec(model).reads_corpus]
    comparison = compare_models(probabilities, list(folds.values()), cohort.outcomes.is_case, corpus_readers)
    splits = pd.DataFrame(evaluate_question(question, argparse.Namespace(**vars(options) | {"models": models})))
    return pd.DataFrame(
        {
            "pool": {model: score.auroc for model, score in comparison.scores.items()},
            "test": splits.groupby("model")["auroc"].mean(),
            "is_recommended": {model: model == comparison.selected_model for model in models},
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_directory = os.environ.get("MEHPAN_SAMPLE_DATA")
    parser.add_argument("--data", type=Path, default=default_directory, required=default_directory is None)
    parser.add_argument("--panels", type=int, nargs="+", help="MEPS panels; by default, all")
    parser.add_argument("--questions", nargs="+", choices=MEPS_QUESTIONS, default=list(MEPS_QUESTIONS))
    parser.add_argument("--models", nargs="+", default=list(load_space("all").models))
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    results = pd.concat({question: evaluate_recommendation(question, options) for question in options.questions})
    test = results["test"].unstack(0)
    print_table("AUROC on the pool's comparison folds", results["pool"].unstack(0), 4)
    print_table("Test AUROC", test.assign(mean=test.mean(axis="columns")), 4)
    recommended = results.loc[results["is_recommended"], "test"]
    print("\nRecommended:", ", ".join(f"{model} for {question}" for question, model in recommended.index))
    print(f"Mean test AUROC of the recommended models: {recommended.mean():.4f}")
    for name, best in (
        ("the best model overall", test.mean(axis="columns").max()),
        ("each question's best", test.max().mean()),
    ):
        print(f"Below {name}: {best - recommended.mean():.4f}")


if __name__ == "__main__":
    main()
