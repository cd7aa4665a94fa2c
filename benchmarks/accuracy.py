"""Each model's accuracy on each of the simulator's mechanisms, after a search over the ranges of the `all` space.

    python -m benchmarks.accuracy [--mechanisms ...] [--models ...] [--trials N]

A model trains on 21,000 of 30,000 simulated patients and is tuned on 3,000, as in one split of a sweep. It is scored
on 20,000 new patients, which resolves smaller differences than a split's 6,000. A model's name may carry constants,
as in `logistic:timed_counts=0`. Trials are stored under --out, and are not run again.
"""

import argparse
import json
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from mehpan_ray.data.packed import Cohort, Fold
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.evaluation.metrics import compute_calibration
from mehpan_ray.jobs import Job, JobResult
from mehpan_ray.models.fit import fit_model
from mehpan_ray.tuning.search import Search
from mehpan_ray.tuning.space import ModelSpace, load_space

HELD_OUT = ("decline", "oversupply", "new_use", "readmission", "irregularity", "syndromes")
MODELS = ("logistic:timed_counts=0", "logistic", "lightgbm", "r_mehpan", "c_mehpan_weighted", "mehpan_plus")
FOLD = Fold(
    train=np.arange(21_000), validation=np.arange(21_000, 24_000), test=np.arange(0), weight=np.ones(30_000, "f")
)


@cache
def simulate_cohorts(mechanism: str) -> tuple[Cohort, Cohort]:
    """Return the cohort for training and tuning, and the test cohort."""
    training = simulate(30_000, mechanism=mechanism, seed=2)
    test = simulate(20_000, mechanism=mechanism, seed=3)
    return training.cohort(), test.cohort()


def build_space(name: str) -> ModelSpace:
    model, *settings = name.split(":")
    constants = {key: json.loads(value) for key, value in (setting.split("=") for setting in settings)}
    space = load_space("all").models[model]
    searched = {key: values for key, values in space.searched.items() if key not in constants}
    return replace(space, constants=space.constants | constants, searched=searched)


def run_trial(mechanism: str, job: Job) -> dict:
    cohort, test_cohort = simulate_cohorts(mechanism)
    start_time = time.process_time()
    fit_result = fit_model(job.model, job.parameters, cohort.histories, cohort.outcomes, FOLD, seed=job.seed)
    seconds = time.process_time() - start_time
    probability = fit_result.predictor.predict(test_cohort.histories)["probability"]
    return {
        "job": job.to_json(),
        "curve": fit_result.curve,
        "score": fit_result.score,
        "seconds": seconds,
        "auroc": roc_auc_score(test_cohort.outcomes.is_case, probability),
        "slope": float(
            compute_calibration(test_cohort.outcomes.is_case, probability, np.ones((1, 20_000)))["calibration_slope"][0]
        ),
        "ceiling": test_cohort.true_risk_auroc,
    }


def tune_model(mechanism: str, name: str, trials: int, output_directory: Path) -> dict:
    """Run the missing trials, and return the stored one with the best validation loss."""
    path = output_directory / f"{mechanism}.{name}.json"
    job_results = {}
    stored_trials = json.loads(path.read_text()) if path.exists() else []
    for stored in stored_trials:
        stored.setdefault("score", min(stored["curve"], default=None))  # absent from the files of release 0.1.0
    search = Search(build_space(name), "pool", job_results, trials=trials, seed=0, lag=1)
    while True:
        for stored in stored_trials:
            job = Job.from_json(stored["job"])
            job_results[job.key] = JobResult(
                job=job, state="complete", curves=[stored["curve"]], fold_scores=[stored["score"]]
            )
        if not search.can_ask():
            best = min(stored_trials, key=lambda stored: stored["score"], default={})
            return {"mechanism": mechanism, "model": name, "trials": len(stored_trials), **best}
        stored_trials.append(run_trial(mechanism, search.ask()))
        path.write_text(json.dumps(stored_trials))


def print_table(title: str, table: pd.DataFrame, digits: int) -> None:
    print(f"\n{title}\n\n| | {' | '.join(table.columns)} |\n|---|{'--:|' * len(table.columns)}")
    for name, row in table.iterrows():
        print(f"| {name} | {' | '.join(f'{value:.{digits}f}' for value in row)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mechanisms", nargs="+", default=HELD_OUT)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--trials", type=int, default=8, help="0 only prints the stored trials")
    parser.add_argument("--out", type=Path, default=Path("results/accuracy"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    rows = pd.DataFrame(
        tune_model(mechanism, name, options.trials, options.out)
        for mechanism in options.mechanisms
        for name in options.models
    )
    tables = rows.pivot_table(["auroc", "slope", "trials", "seconds", "ceiling"], "model", "mechanism", sort=False)
    auroc = tables["auroc"]
    true_risk_auroc = tables["ceiling"].max()
    print_table("AUROC on new simulated patients", pd.concat([auroc, true_risk_auroc.to_frame("true risk").T]), 3)
    if "lightgbm" in auroc.index:
        lightgbm_auroc = auroc.loc["lightgbm"]
        print_table(
            "Percent of the distance from lightgbm to the true risk",
            100 * (auroc - lightgbm_auroc) / (true_risk_auroc - lightgbm_auroc),
            0,
        )
    print_table("Calibration slope", tables["slope"], 2)
    print_table("Seconds of the best fit", tables["seconds"], 0)
    print_table("Trials", tables["trials"], 0)


if __name__ == "__main__":
    main()
