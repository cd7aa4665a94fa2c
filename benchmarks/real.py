"""Accuracy on real patients: six questions on MEPS and one on NHANES, against stock scikit-learn and LightGBM models.

    python -m benchmarks.real [--data DIRECTORY] [--panels ...] [--questions ...] [--models ...] [--splits N]

DIRECTORY holds `meps_odd_panels` and `nhanes`. Every model is fitted in this process, at its defaults, on the splits
of a sweep. A model's name may carry constants, as in `logistic:timed_counts=0`. The stock models are in
real_stock.py. With --out, each fit's result is stored there, and is not computed again.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy import print_table
from benchmarks.real_stock import STOCK_MODELS, predict_with_stock_model
from mehpan_ray.data.cohort.splits import TEST_FRACTION, make_splits
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.packed import Cohort, Fold
from mehpan_ray.evaluation.metrics import compute_calibration
from mehpan_ray.models.fit import compile_kernels, fit_model
from mehpan_ray.models.registry import get_model_spec

NHANES = "nhanes"
_DIABETES = ["E10-E14", "250-250"]
_VASCULAR = ["cardiovascular", "cerebrovascular"]
MEPS_QUESTIONS = {  # the entry and the outcome
    "vascular": (["hypertension"], _VASCULAR),
    "diabetes": (["hypertension"], _DIABETES),
    "heart": (["hypertension"], ["I48-I50", "427-428"]),
    "copd": (["hypertension"], ["J41-J44", "491-492", "496-496"]),
    "vascular_in_diabetes": (_DIABETES, _VASCULAR),
    "kidney": (_DIABETES, ["N17-N19", "N28-N28", "584-586", "593-593"]),
}
_NHANES_COHORT = {
    "index": 0,
    "horizon_days": 3650,
    "data_end": "2019-12-31",
    "exclude": _VASCULAR,
    "outcomes": {"heart_death": {"death_causes": ["heart"]}, "stroke_death": {"death_causes": ["stroke"]}},
}
MODELS = (*STOCK_MODELS, "logistic", "random_forest", "lightgbm", "record_length")


def copy_panels(source: Path, panels: Sequence[int] | None, directory: Path) -> None:
    """Write the patients of `panels`, or all for None, as an extract in `directory`."""
    patients = pd.read_parquet(source / "patients.parquet")
    if panels is not None:
        patients = patients[patients["panel"].astype(int).isin(panels)]
    diagnoses = pd.read_parquet(source / "diagnoses.parquet")
    patients.to_parquet(directory / "patients.parquet", index=False)
    diagnoses[diagnoses["patient_id"].isin(patients["patient_id"])].to_parquet(directory / "diagnoses.parquet")
    (directory / "medications.csv").write_bytes((source / "medications.csv").read_bytes())


def load_question(data_directory: Path, question: str, panels: Sequence[int] | None = None) -> Cohort:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if question == NHANES:
            study = {"source": str((data_directory / NHANES).resolve()), "cohort": _NHANES_COHORT}
        else:
            (directory / "extract").mkdir()
            copy_panels(data_directory / "meps_odd_panels", panels, directory / "extract")
            entry, outcome = MEPS_QUESTIONS[question]
            definition = {"index": "2010-12-31", "horizon_days": 365, "entry": entry, "outcomes": {"onset": outcome}}
            study = {"source": "extract", "cohort": definition}
        (directory / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
        return load_cohort(directory / "study.yaml")


def evaluate_model(name: str, cohort: Cohort, fold: Fold, seed: int) -> dict[str, float]:
    """Return the test AUROC and calibration slope, and the CPU seconds of the fit and its test predictions."""
    model, *settings = name.split(":")
    parameters = {key: yaml.safe_load(value) for key, value in (setting.split("=") for setting in settings)}
    start_time = time.process_time()
    if model in STOCK_MODELS:
        probability = predict_with_stock_model(model, cohort, fold, seed)
    else:
        predictor = fit_model(model, parameters, cohort.histories, cohort.outcomes, fold, seed=seed).predictor
        probability = predictor.predict(cohort.histories, fold.test)["probability"]
    seconds = time.process_time() - start_time
    is_case, weight = cohort.outcomes.is_case[fold.test], fold.weight[fold.test].astype(np.float64)
    return {
        "auroc": float(roc_auc_score(is_case, probability, sample_weight=weight)),
        "slope": float(compute_calibration(is_case, probability, weight[None])["calibration_slope"][0]),
        "seconds": seconds,
    }


def evaluate_question(question: str, options: argparse.Namespace) -> list[dict]:
    cohort = load_question(options.data, question, options.panels)
    print(f"{question}: {len(cohort.histories):,} patients, {cohort.outcomes.is_case.sum():,} cases", flush=True)
    splits = make_splits(cohort, splits=options.splits)
    rows = []
    for name in options.models:
        path = options.out and options.out / f"{question}.{cohort.fingerprint[:8]}.{name}.json"
        results = json.loads(path.read_text()) if path and path.exists() else []
        for index in range(len(results), options.splits):
            results.append(evaluate_model(name, cohort, splits.fits[splits.tested_names[index]], index))
            if path:
                path.write_text(json.dumps(results))
        rows += [{"question": question, "model": name, "split": j} | results[j] for j in range(options.splits)]
    return rows


def print_results(results: pd.DataFrame, reference: str) -> None:
    """`mean` is over the MEPS questions. A standard error has Nadeau and Bengio's correction for overlapping splits."""
    meps = results[results["question"] != NHANES].assign(question="mean")
    metrics = ["auroc", "slope", "seconds"]
    by_split = pd.concat([results, meps]).groupby(["model", "question", "split"], sort=False)[metrics].mean()

    def build_table(values: pd.Series, statistic: str = "mean") -> pd.DataFrame:
        table = values.rename("value").reset_index().pivot_table("value", "model", "question", statistic)
        return table.loc[by_split.index.unique("model"), by_split.index.unique("question")]

    difference = by_split["auroc"] - by_split["auroc"][reference]
    variance_factor = 1 / results["split"].nunique() + TEST_FRACTION / (1 - TEST_FRACTION)
    print_table("AUROC", build_table(by_split["auroc"]), 4)
    print_table(f"AUROC less that of {reference}, paired by split", build_table(difference), 4)
    if results["split"].nunique() > 1:
        print_table("Standard error of that difference", build_table(difference, "std") * variance_factor**0.5, 4)
    print_table("Calibration slope", build_table(by_split["slope"]), 2)
    print_table("CPU seconds of a fit", build_table(by_split["seconds"]), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_directory = os.environ.get("MEHPAN_SAMPLE_DATA")
    parser.add_argument("--data", type=Path, default=default_directory, required=default_directory is None)
    parser.add_argument("--panels", type=int, nargs="+", help="MEPS panels; by default, all")
    parser.add_argument("--questions", nargs="+", choices=[*MEPS_QUESTIONS, NHANES], default=list(MEPS_QUESTIONS))
    parser.add_argument("--models", nargs="+", default=MODELS, help="differences are from the first")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    for model in {name.partition(":")[0] for name in options.models} - STOCK_MODELS.keys():
        compile_kernels(get_model_spec(model))
    rows = [row for question in options.questions for row in evaluate_question(question, options)]
    print_results(pd.DataFrame(rows), options.models[0])


if __name__ == "__main__":
    main()
