"""Time and peak memory of each command but `sweep`, from process start to exit, on simulated tables with every input.

    python -m benchmarks.inference [--patients 62878] [--scales 1 10] [--model logistic] [--commands ...]

The model is fitted once, with default settings, on 10,000 other patients. The report has every model and ten splits.
A command grows no faster than its input if the last column is at most 1.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from mehpan_ray.data.simulator.generate import PAPER_PATIENTS

TRAINING_PATIENT_COUNT = 10_000
COMMANDS = {
    "prepare": "prepare --data {extract} --out {directory}/prepared",
    "predict": "predict {fitted} --data {extract} --model {model} --out {directory}/scores.parquet",
    "explain": "predict {fitted} --data {extract} --model {model} --out {directory}/explained.parquet --explain",
    "validate": "validate {fitted} --data {extract} --out {directory}/validated --unrelated-ids",
    "report": "report {directory}/run",
}


def write_fitted_run(directory, model):
    from benchmarks.runs import fit_final_model, save_model, write_run
    from mehpan_ray.data.simulator.generate import simulate

    simulation = simulate(TRAINING_PATIENT_COUNT, seed=1, full=True)
    write_run(directory, simulation, splits=2, noise={model: 1.0})
    save_model(directory, fit_final_model(simulation.cohort(), model), simulation.cohort())


def write_inputs(directory, patient_count, has_run):
    from benchmarks.runs import write_run
    from mehpan_ray.data.simulator.generate import simulate
    from mehpan_ray.data.simulator.tables import write_tables
    from mehpan_ray.models.registry import SHIPPED_SPECS

    simulation = simulate(patient_count, full=True)
    if has_run:
        write_run(directory / "run", simulation, noise=dict.fromkeys(SHIPPED_SPECS, 1.5))
    return write_tables(simulation, directory / "extract")


def run_in_subprocess(function, *arguments):
    """A command inherits its parent's peak memory, so this process must stay small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def measure_command(name, **values):
    """Return the seconds, CPU seconds and peak gigabytes of one of COMMANDS."""
    module, *arguments = (word.format(**values) for word in COMMANDS[name].split())
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", f"mehpan_ray.{module}", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--patients", type=int, default=PAPER_PATIENTS)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--model", default="logistic")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    arguments = parser.parse_args()
    cpu_seconds_per_patient = {}
    with tempfile.TemporaryDirectory() as fitted:
        run_in_subprocess(write_fitted_run, Path(fitted), arguments.model)
        print(f"{'command':10}{'patients':>10}{'seconds':>10}{'CPU s':>10}{'GB':>8}  CPU a patient, to the first scale")
        for patient_count in (scale * arguments.patients for scale in arguments.scales):
            with tempfile.TemporaryDirectory() as directory:
                extract = run_in_subprocess(
                    write_inputs, Path(directory), patient_count, "report" in arguments.commands
                )
                for name in arguments.commands:
                    seconds, cpu_seconds, gigabytes = measure_command(
                        name, fitted=fitted, extract=extract, directory=directory, model=arguments.model
                    )
                    cost = cpu_seconds / patient_count
                    ratio = cost / cpu_seconds_per_patient.setdefault(name, cost)
                    row = f"{name:10}{patient_count:10,}{seconds:10.1f}{cpu_seconds:10.1f}{gigabytes:8.2f}{ratio:6.2f}"
                    print(row, flush=True)


if __name__ == "__main__":
    main()
