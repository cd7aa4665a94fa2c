"""The whole sweep command against the script that a capable user would write, each timed as a process.

    python -m benchmarks.sweep                                 both sides
    python -m benchmarks.sweep --patients 30000 --ours-only    a longer sweep, for the fraction of core time in jobs

The script has Ray Tune with reused actors, OptunaSearch, ASHA, with_parameters and the stock bucketed network. It has
the same cohort, ranges, number of trials, splits and final fit, and uses our reader and Ray start-up. It writes no
results, models or report. Sizes are constant, or each side's time would depend on the size that its search selected.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import yaml

from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.search_spaces import SHIPPED_SPACES
from mehpan_ray.tuning.job_results import JobResultStore
from mehpan_ray.tuning.space import Range, load_space

MODEL = "r_mehpan"


def run_stock_trial(config, histories, outcomes, folds):
    from ray import tune
    from sklearn.metrics import roc_auc_score

    from benchmarks.stock import StockTrainer
    from mehpan_ray.kernels.threads import use_serial_arithmetic
    from mehpan_ray.models.mehpan.fit import train_network
    from mehpan_ray.training.fit_inputs import FitInputs

    parameters = dict(config)
    fold = folds[parameters.pop("fold", 0)]
    trainer = None

    def report_loss(curve):
        tune.report({"loss": min(curve)})
        return True

    def open_trainer(*arguments):
        nonlocal trainer
        trainer = StockTrainer(*arguments)
        return nullcontext(trainer)

    inputs = FitInputs(
        model=MODEL,
        parameters=parameters,
        histories=histories,
        outcomes=outcomes,
        fold=fold,
        should_continue=report_loss,
    )
    with use_serial_arithmetic():
        output = train_network(inputs, open_trainer)
        metrics = {"loss": min(output.curve)}
        if len(fold.test):
            trainer.averaged.load_state_dict(output.scorer.network.state_dict())
            metrics["auroc"] = roc_auc_score(outcomes.is_case[fold.test], trainer.compute_outputs(fold.test)[:, 0])
    tune.report(metrics)


def run_stock_script(directory, data, trial_count, split_count):
    import ray
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    from mehpan_ray.data.cohort.splits import POOL, make_splits
    from mehpan_ray.data.load import load_cohort
    from mehpan_ray.tuning.backend import cluster

    def build_domain(values):
        if not isinstance(values, Range):
            return tune.choice(values)
        return (tune.loguniform if values.log else tune.uniform)(values.low, values.high)

    def run_tuner(folds, parameters, **options):
        return tune.Tuner(
            tune.with_parameters(run_stock_trial, histories=cohort.histories, outcomes=cohort.outcomes, folds=folds),
            param_space=parameters,
            tune_config=tune.TuneConfig(metric="loss", mode="min", reuse_actors=True, **options),
            run_config=tune.RunConfig(storage_path=str(directory / "tune"), verbose=0),
        ).fit()

    cohort = load_cohort(data)
    space = load_space(directory / "space.yaml").models[MODEL]
    splits = make_splits(cohort, splits=split_count)
    first_point = {name: space.initial_parameters[name] for name in space.searched}
    with cluster.connect_cluster():
        trials = run_tuner(
            splits.searches[POOL][:1],
            space.constants | {name: build_domain(values) for name, values in space.searched.items()},
            num_samples=trial_count,
            search_alg=OptunaSearch(seed=0, points_to_evaluate=[first_point]),
            scheduler=ASHAScheduler(max_t=int(space.defaults["max_epochs"]), grace_period=2),
            max_concurrent_trials=int(ray.cluster_resources()["CPU"]),
        )
        folds = list(splits.fits.values())
        fits = run_tuner(folds, trials.get_best_result().config | {"fold": tune.grid_search(range(len(folds)))})
    assert not trials.errors + fits.errors, trials.errors + fits.errors
    measurements = {
        "job_seconds": sum(result.metrics["time_total_s"] for result in (*trials, *fits)),
        "search_epochs": sum(result.metrics["training_iteration"] for result in trials),
        "fit_epochs": sum(result.metrics["training_iteration"] for result in fits),
        "auroc": np.mean([result.metrics["auroc"] for result in fits if "auroc" in result.metrics]),
    }
    (directory / "stock.json").write_text(json.dumps(measurements))


def time_module(*arguments):
    """Return the seconds that `python -m ARGUMENTS` takes."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"patients": 6000, "trials": 30, "splits": 10, "size": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--ours-only", action="store_true")
    parser.add_argument("--stock-directory", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    data = f"simulated:{options.patients}"
    if options.stock_directory:
        return run_stock_script(options.stock_directory, data, options.trials, options.splits)

    from mehpan_ray.models.fit import compile_kernels

    compile_kernels(get_model_spec(MODEL))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        space = yaml.safe_load(SHIPPED_SPACES[MODEL].read_text())
        space["parameters"] |= {"embedding_size": options.size, "gru_width": options.size}
        (directory / "space.yaml").write_text(yaml.safe_dump(space))
        counts = [f"--trials={options.trials}", f"--splits={options.splits}"]
        seconds = time_module(
            "mehpan_ray.sweep", f"--space={name}/space.yaml", f"--data={data}", f"--out={name}", *counts
        )
        results = JobResultStore(directory).values()
        rows = {
            "mehpan-ray": {
                "seconds": seconds,
                "job_seconds": sum(result.seconds for result in results),
                "search_epochs": sum(result.epochs for result in results if result.job.trial is not None),
                "fit_epochs": sum(result.epochs for result in results if result.job.trial is None),
                "auroc": pd.read_parquet(directory / "summary.parquet")["auroc"][0],
            }
        }
        if not options.ours_only:
            seconds = time_module(
                "benchmarks.sweep", f"--stock-directory={name}", f"--patients={options.patients}", *counts
            )
            rows["stock script"] = {"seconds": seconds} | json.loads((directory / "stock.json").read_text())
    table = pd.DataFrame(rows).T
    table["fraction_in_jobs"] = table.pop("job_seconds") / (joblib.cpu_count() * table["seconds"])
    print(f"{data}, {MODEL} at size {options.size}, {options.trials} trials, {joblib.cpu_count()} cores")
    print(table.round(3).to_string())
    if not options.ours_only:
        print(f"{table['seconds']['stock script'] / table['seconds']['mehpan-ray']:.2f}x the stock script")


if __name__ == "__main__":
    main()
