"""Best score so far against training epochs: our search, Optuna's TPE with successive halving, and random search.

    python -m benchmarks.search [--seeds 7] [--trials 20 40] [--model c_mehpan_weighted]

Each searches the ranges of the `all` space in the tuning pool of 30,000 simulated patients, one trial at a time, with
the same training path. Each seed has a different cohort and mechanism. The stock search is Optuna's default sampler and
Ray Tune's rule for ASHA, without Ray's processes. The others get as many epochs as it takes for its --trials.
"""

import argparse
from functools import partial
from typing import NamedTuple

import numpy as np
import optuna
import pandas as pd
from ray.tune.schedulers.async_hyperband import _Bracket  # ASHAScheduler's rule, which is public only with a cluster

from benchmarks.accuracy import build_space, print_table
from mehpan_ray.data.cohort.splits import POOL, make_splits
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.models.fit import fit_model
from mehpan_ray.tuning.job_runner import JobRunner
from mehpan_ray.tuning.search import Search
from mehpan_ray.tuning.space import MAX_TRIAL_COUNT, Range

MECHANISMS = "mixed", "additive", "recency", "order", "interactions", "hierarchy", "progression"


class SearchTrace(NamedTuple):
    """Values after each trial."""

    total_epochs: np.ndarray
    best_score: np.ndarray


def run_our_search(job_runner: JobRunner, space, trial_count: int, seed: int):
    """Yield each trial's epochs and score."""
    results = {}
    search = Search(space, POOL, results, trials=trial_count, seed=seed, lag=1)
    while search.can_ask():
        job = search.ask()
        result = results[job.key] = job_runner.run(job)[0]
        yield result.epochs, result.score if result.state == "complete" else np.inf


def suggest_value(trial: optuna.Trial, name: str, values):
    if not isinstance(values, Range):
        return trial.suggest_categorical(name, values)
    suggest = trial.suggest_int if values.is_integer else trial.suggest_float
    return suggest(name, values.low, values.high, log=values.log)


def run_stock_search(job_runner: JobRunner, space, trial_count: int, seed: int, *, is_random: bool = False):
    """Yield each trial's epochs and score."""
    sampler_type = optuna.samplers.RandomSampler if is_random else optuna.samplers.TPESampler
    study = optuna.create_study(sampler=sampler_type(seed=seed))
    bracket = _Bracket(1, int(space.defaults["max_epochs"]), 4, 0)
    data = job_runner.histories, job_runner.outcomes, job_runner.splits.searches[POOL][0]
    for index in range(trial_count):
        trial = study.ask()

        def should_continue(curve, index=index):
            decision = bracket.on_result(argparse.Namespace(trial_id=index), len(curve), -min(curve))
            return is_random or decision == "CONTINUE"

        parameters = {name: suggest_value(trial, name, values) for name, values in space.searched.items()}
        fit = fit_model(
            space.model, space.constants | parameters, *data, seed=1000 * seed + index, should_continue=should_continue
        )
        study.tell(trial, fit.score)
        yield fit.epochs, fit.score


def trace_search(trials, max_epochs: float = np.inf) -> SearchTrace:
    """Consume the trials that finish within `max_epochs`."""
    epoch_counts = []
    scores = []
    for epoch_count, score in trials:
        if epoch_count + sum(epoch_counts) > max_epochs:
            break
        epoch_counts.append(epoch_count)
        scores.append(score)
    return SearchTrace(np.cumsum(epoch_counts, dtype=float), np.minimum.accumulate(np.array(scores, float)))


def compare_searches(space, seed: int, trial_counts: list[int]):
    """Yield a table row for each of `trial_counts`."""
    mechanism = MECHANISMS[seed % len(MECHANISMS)]
    cohort = simulate(30_000, mechanism=mechanism, seed=seed).cohort()
    job_runner = JobRunner(histories=cohort.histories, outcomes=cohort.outcomes, splits=make_splits(cohort, splits=1))
    stock = trace_search(run_stock_search(job_runner, space, max(trial_counts), seed))
    searches = {"our": run_our_search, "random": partial(run_stock_search, is_random=True)}
    traces = {
        name: trace_search(run_search(job_runner, space, MAX_TRIAL_COUNT, seed), stock.total_epochs[-1])
        for name, run_search in searches.items()
    }
    for trial_count in trial_counts:
        budget = stock.total_epochs[trial_count - 1]
        target = stock.best_score[trial_count - 1]
        row = {"trials": trial_count, "seed": f"{seed}, `{mechanism}`, {budget:.0f} epochs", "stock loss": target}
        for name, trace in traces.items():
            row[f"{name} loss"] = trace.best_score[trace.total_epochs <= budget].min(initial=np.inf)
            epochs_to_target = trace.total_epochs[trace.best_score <= target].min(initial=np.inf)
            row[f"{name} epochs, %"] = 100 * epochs_to_target / budget
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=len(MECHANISMS))
    parser.add_argument("--trials", type=int, nargs="+", default=[20, 40])
    parser.add_argument("--model", default="c_mehpan_weighted")
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = build_space(options.model)
    rows = pd.DataFrame(row for seed in range(options.seeds) for row in compare_searches(space, seed, options.trials))
    for trial_count, table in rows.set_index("seed").groupby("trials"):
        print_table(f"Best loss within the epochs of {trial_count} stock trials", table.filter(like="loss"), 4)
        percentages = table.filter(like="%").copy()
        percentages.loc["median"] = percentages.median()
        print_table("Percent of those epochs that it takes to reach the stock loss; inf is never", percentages, 0)


if __name__ == "__main__":
    main()
