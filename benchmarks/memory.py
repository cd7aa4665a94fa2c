"""Each model's peak memory in a fit, beyond its libraries, over the size of the packed cohort.

    python -m benchmarks.memory [--patients 62878] [--scales 1 10] [--models ...] [--max-epochs 1]

A new process maps the cohort read-only from a file, as a worker maps it from Ray's object store. It fits a few patients
to load the model's libraries and kernels, then fits one split and scores its test patients. The figure is the growth
of its anonymous resident memory, sampled from another process. Linux only.

Networks reach their peak in the first epoch.
"""

import argparse
import multiprocessing
import re
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import joblib
import numpy as np

from benchmarks.study import MODELS
from mehpan_ray.data.packed import Cohort, Fold, Histories, Outcomes
from mehpan_ray.data.simulator.generate import PAPER_PATIENTS, simulate

_WARM_UP_PATIENT_COUNT = 400
_SAMPLING_SECONDS = 0.002

FitData = tuple[Histories, Outcomes, Fold]


def select_patients(cohort: Cohort, rows: np.ndarray) -> FitData:
    """Return the patients `rows`, split at random in a sweep's proportions."""
    label, follow_up_days = cohort.outcomes.label[rows], cohort.outcomes.follow_up_days[rows]
    outcomes = Outcomes(label=label, follow_up_days=follow_up_days, schema=cohort.schema)
    order = np.random.default_rng(0).permutation(len(rows))
    train, validation, test = map(np.sort, np.split(order, [len(rows) * 7 // 10, len(rows) * 8 // 10]))
    fold = Fold(train=train, validation=validation, test=test, weight=(~outcomes.is_censored).astype(np.float32))
    return cohort.histories.select_patients(rows), outcomes, fold


def read_anonymous_bytes(process_id: int | str) -> int:
    """Return 0 for a process that has exited and is not yet joined."""
    match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process_id}/status").read_text())
    return 1024 * int(match[1]) if match else 0


def run_fits(model: str, max_epochs: int, paths: list[Path], connection: Connection) -> None:
    """Fit each of `paths`, and send this process's memory after each fit."""
    from mehpan_ray.models.fit import fit_model
    from mehpan_ray.models.registry import get_model_spec

    parameters = {"max_epochs": max_epochs} if "max_epochs" in get_model_spec(model).parameters else {}
    for path in paths:
        histories, outcomes, fold = joblib.load(path, mmap_mode="r")
        fit_model(model, parameters, histories, outcomes, fold, seed=0).predictor.predict(histories, fold.test)
        connection.send(read_anonymous_bytes("self"))


def measure_fit_bytes(model: str, max_epochs: int, warm_up_path: Path, path: Path) -> tuple[int, int]:
    """Return the bytes after the warm-up, and the peak's excess over them."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=run_fits, args=(model, max_epochs, [warm_up_path, path], sender))
    process.start()
    sender.close()  # so that `recv` raises EOFError if the fit fails
    library_bytes = peak_bytes = receiver.recv()
    while not receiver.poll(_SAMPLING_SECONDS):
        peak_bytes = max(peak_bytes, read_anonymous_bytes(str(process.pid)))
    peak_bytes = max(peak_bytes, receiver.recv())
    process.join()
    return library_bytes, peak_bytes - library_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patients", type=int, default=PAPER_PATIENTS)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--max-epochs", type=int, default=1)
    options = parser.parse_args()
    print("| patients | packed MB | model | libraries' MB | own MB | own / packed |\n|--:|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as name:
        warm_up_path, path = Path(name, "warm_up"), Path(name, "cohort")
        for scale in options.scales:
            cohort = simulate(scale * options.patients).cohort()
            rows = np.arange(len(cohort.histories))
            joblib.dump(select_patients(cohort, rows[:_WARM_UP_PATIENT_COUNT]), warm_up_path)
            joblib.dump(select_patients(cohort, rows), path)
            del cohort
            packed_bytes = path.stat().st_size
            for model in options.models:
                library_bytes, own_bytes = measure_fit_bytes(model, options.max_epochs, warm_up_path, path)
                print(
                    f"| {len(rows):,} | {packed_bytes / 1e6:,.0f} | {model} | {library_bytes / 1e6:,.0f} "
                    f"| {own_bytes / 1e6:,.0f} | {own_bytes / packed_bytes:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
