"""A whole study against an earlier release: both as real sweep commands, one after the other.

    git worktree add ../release 4024fdf
    python -m benchmarks.study ../release [--data simulated:30000 | STUDY_FILE] [--splits 2]

Each side fits the release's ten models at their defaults, on each split and once more for the saved model. Both have
the same patients and splits. A sweep of a few patients runs first, which compiles each side's kernels, and
is timed apart. Use an idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import yaml

from benchmarks.accuracy import print_table
from mehpan_ray.models.mehpan.spec import PAPER_NETWORKS

MODELS = ("record_length", "logistic", "svm", "random_forest", "lightgbm", *PAPER_NETWORKS, "mehpan_plus")
_WARM_UP_DATA = "simulated:600"


def time_sweep(checkout: Path, space_path: Path, data: str, split_count: int, output_directory: Path) -> float:
    """Return the wall seconds of the sweep command of `checkout`."""
    options = {"space": space_path, "data": data, "trials": 0, "splits": split_count, "out": output_directory}
    command = [sys.executable, "-m", "mehpan_ray.sweep", *(f"--{name}={value}" for name, value in options.items())]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"The sweep of {checkout} failed:\n{process.stdout}{process.stderr}")
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of the release")
    parser.add_argument("--data", default="simulated:30000", help="simulated:N, or a study file")
    parser.add_argument("--splits", type=int, default=2)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--no-warm-up", action="store_true", help="both sides' kernels are already compiled")
    options = parser.parse_args()
    data = options.data if options.data.startswith("simulated") else str(Path(options.data).resolve())
    checkouts = {"release": options.release.resolve(), "current": Path(__file__).resolve().parents[1]}
    seconds, aurocs = {}, {}
    with tempfile.TemporaryDirectory() as name:
        space_path = Path(name, "space.yaml")
        space_path.write_text(yaml.safe_dump({"models": options.models}))
        for side, checkout in checkouts.items():
            if not options.no_warm_up:
                warm_up_seconds = time_sweep(checkout, space_path, _WARM_UP_DATA, 1, Path(name, f"{side}-warm-up"))
                print(f"{side}: the warm-up took {warm_up_seconds:.0f} s", flush=True)
            total_seconds = time_sweep(checkout, space_path, data, options.splits, Path(name, side))
            print(f"{side}: the sweep took {total_seconds:.0f} s", flush=True)
            splits = pd.read_parquet(Path(name, side, "splits.parquet"))
            means = splits.groupby("model")[["train_seconds", "auroc"]].mean().loc[options.models]
            fit_seconds = means["train_seconds"]
            totals = pd.Series({"one fit of each": fit_seconds.sum(), "the whole command": total_seconds})
            seconds[side] = pd.concat([fit_seconds, totals])
            aurocs[side] = means["auroc"]
    print(f"\n{options.data}, {options.splits} splits, {os.cpu_count()} cores")
    print_table("Seconds", pd.DataFrame(seconds).eval("ratio = release / current"), 2)
    print_table("Test AUROC", pd.DataFrame(aurocs).eval("difference = current - release"), 4)


if __name__ == "__main__":
    main()
