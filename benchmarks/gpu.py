"""The GPU path on simulated patients, against stock PyTorch on the same GPU and against all of the machine's cores.

    python -m benchmarks.gpu [fits] [training] [sweep]

fits       default fits at the paper's size: one alone, then the ten splits and the final fit at once
training   patients per second against each stock variant
sweep      `--space paper` through Ray, with the GPU and with `--gpus 0`; the only part that needs Ray and DuckDB
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import torch

from benchmarks.stock import list_variants
from benchmarks.training import PATIENT_COUNT, build_fit_inputs, measure_throughputs
from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.jobs import Job
from mehpan_ray.kernels.threads import use_serial_arithmetic
from mehpan_ray.models.fit import compile_kernels
from mehpan_ray.models.mehpan.fit import measure_epoch_seconds
from mehpan_ray.models.mehpan.spec import PAPER_NETWORKS
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.run_layout import RECORD_FILES
from mehpan_ray.training.cuda import configure_gpu_process
from mehpan_ray.training.fit_inputs import FitInputs
from mehpan_ray.tuning.job_results import derive_seed
from mehpan_ray.tuning.job_runner import JobRunner

STOCK_PATIENT_COUNT = 4096


@cache
def build_paper_runner() -> JobRunner:
    cohort = simulate("paper").cohort()
    return JobRunner(histories=cohort.histories, outcomes=cohort.outcomes, splits=make_splits(cohort))


def run_fit(model, part="split-0", **parameters):
    """Run a sweep's job: training, early stopping, calibration, and scoring the test patients."""
    job = Job(
        model=model,
        part=part,
        trial=None,
        seed=derive_seed(0, part),
        parameters=get_model_spec(model).complete_parameters(parameters),
    )
    return build_paper_runner().run(job, device="cuda")[0]


def measure_core_rate(model) -> float:
    """Return the patients per second of one training epoch on one core."""
    runner = build_paper_runner()
    inputs = FitInputs(
        model=model,
        parameters=get_model_spec(model).complete_parameters({}),
        histories=runner.histories,
        outcomes=runner.outcomes,
        fold=runner.splits.fits["split-0"],
    )
    return len(inputs.train_rows) / measure_epoch_seconds(inputs)


def print_header(*columns) -> None:
    print(f"\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")


def benchmark_fits() -> None:
    """The cores' rate counts training alone. The GPU's counts the whole jobs, so it is the less favorable."""
    core_count = len(os.sched_getaffinity(0))
    parts = list(build_paper_runner().splits.fits)
    for model in PAPER_NETWORKS:
        compile_kernels(get_model_spec(model))
    with multiprocessing.get_context("fork").Pool(core_count) as pool:  # before this process initializes CUDA
        core_rates = {model: sum(pool.map(measure_core_rate, [model] * core_count, 1)) for model in PAPER_NETWORKS}
    print_header(
        "model", "first epoch, s", "one fit, s", "epochs", f"{len(parts)} fits, s",
        "GPU, patients/s", f"{core_count} cores, patients/s", "ratio",
    )  # fmt: skip
    for model in PAPER_NETWORKS:
        times = [time.perf_counter()]
        run_fit(model, max_epochs=1)  # compiles or loads the kernels, and checks them
        times.append(time.perf_counter())
        single_result = run_fit(model)
        times.append(time.perf_counter())
        with ThreadPoolExecutor(len(parts)) as executor:
            results = list(executor.map(run_fit, [model] * len(parts), parts))
        first_seconds, single_seconds, concurrent_seconds = np.diff([*times, time.perf_counter()])
        if results[0].curves != single_result.curves:
            sys.exit(f"The learning curve of {model} differs between a single and a concurrent fit.")
        rate = sum(result.patients_seen for result in results) / concurrent_seconds
        print(
            f"| {model} | {first_seconds:.1f} | {single_seconds:.1f} | {single_result.epochs} "
            f"| {concurrent_seconds:.1f} | {rate:,.0f} | {core_rates[model]:,.0f} | {rate / core_rates[model]:.1f}x |"
        )


def benchmark_training() -> None:
    cohort = simulate(PATIENT_COUNT).cohort()
    print_header("model", "size", "fastest eager", "with CUDA graphs", "Triton", "over eager", "over graphs")
    for model in PAPER_NETWORKS:
        for size in (16, 64):
            inputs = build_fit_inputs(cohort, model, size=size, device="cuda")
            throughputs = measure_throughputs(inputs, list_variants(model), STOCK_PATIENT_COUNT, 3)
            rates = {name: throughput.training for name, throughput in throughputs.items()}
            kernel_rate = rates.pop("kernels")
            graphed_rate = rates.pop("graphed")
            variant = max(rates, key=rates.get)
            print(
                f"| {model} | {size} | {rates[variant]:,.0f} ({variant}) | {graphed_rate:,.0f} | {kernel_rate:,.0f} "
                f"| {kernel_rate / rates[variant]:.0f}x | {kernel_rate / graphed_rate:.1f}x |"
            )


def run_sweep(options):
    """Return the seconds, the mean AUROC by model, and the device of each job."""
    from mehpan_ray import load_results

    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "mehpan_ray.sweep", "--space", "paper", "--out", directory, *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start_time
        devices = [json.loads(path.read_bytes())["device"] for path in Path(directory).glob(RECORD_FILES)]
        return seconds, load_results(directory).summary.set_index("model")["auroc"], devices


def benchmark_sweep(options) -> None:
    gpu_seconds, gpu_aurocs, devices = run_sweep(options)
    cpu_seconds, cpu_aurocs, _ = run_sweep([*options, "--gpus", "0"])
    print_header(" ".join(["--space paper", *options]), "with the GPU", "--gpus 0")
    print(f"| seconds | {gpu_seconds:.0f} | {cpu_seconds:.0f} |")
    print(f"| jobs on the GPU | {sum(device != 'cpu' for device in devices)} of {len(devices)} | 0 |")
    for model in gpu_aurocs.index:
        print(f"| AUROC of {model} | {gpu_aurocs[model]:.4f} | {cpu_aurocs[model]:.4f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all three")
    parser.add_argument("--sweep-options", default="", help='for both sweeps, as in --sweep-options="--trials 0"')
    options = parser.parse_args()
    benchmarks = {
        "fits": benchmark_fits,
        "training": benchmark_training,
        "sweep": lambda: benchmark_sweep(options.sweep_options.split()),
    }
    if unknown := set(options.parts) - benchmarks.keys():
        parser.error(f"PART must be one of {', '.join(benchmarks)}; got {', '.join(unknown)}")
    if not torch.cuda.device_count():
        sys.exit("This PyTorch sees no GPU.")
    configure_gpu_process()
    start_time = time.perf_counter()
    with use_serial_arithmetic():
        for name, benchmark in benchmarks.items():
            if name in (options.parts or benchmarks):
                benchmark()
    minutes = (time.perf_counter() - start_time) / 60
    print(f"\nSimulated patients; {torch.cuda.get_device_name()}; torch {torch.__version__}; {minutes:.1f} minutes")


if __name__ == "__main__":
    main()
