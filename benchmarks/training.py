"""Training and scoring speed against the fastest stock PyTorch, on one core.

    python -m benchmarks.training            sizes 64, batch 128, every stock variant
    python -m benchmarks.training --grid     every network, over sizes, batch sizes and length distributions
    python -m benchmarks.training --auroc    whole fits by both paths

A step is batch assembly, forward, backward, AdamW and the weight average. The stock batches are an evenly spaced
sample of those of an epoch over 30,000 patients, so they have as little padding as in a real fit. The kernels train on
the same patients. Rounds alternate between the paths, and each path's fastest round counts, so the first
round absorbs torch.compile's compilation, which takes minutes until Inductor has cached it. --grid omits that variant.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_info

from benchmarks.stock import StockTrainer, list_variants, train_stock
from mehpan_ray.data.packed import Fold, Histories
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.kernels.threads import use_serial_arithmetic
from mehpan_ray.models.mehpan.fit import open_trainer, train_network
from mehpan_ray.models.mehpan.initialization import build_network
from mehpan_ray.models.mehpan.spec import CONVOLUTIONAL_NETWORKS, PAPER_NETWORKS
from mehpan_ray.models.mehpan.torch_trainer import TorchTrainer
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.training.cuda import open_step_runner
from mehpan_ray.training.epochs import TrainingContext
from mehpan_ray.training.fit_inputs import FitInputs


class LengthDistribution(NamedTuple):
    """A log-normal distribution of history lengths."""

    median_factor: float  # times MEDIAN_LENGTHS
    sigma: float


class Throughput(NamedTuple):
    """In patients per second."""

    training: float
    scoring: float


class Workload(NamedTuple):
    patient_count: int
    train_patients: Callable[[], object]
    score_patients: Callable[[], object]


PATIENT_COUNT = 30_000
MEDIAN_LENGTHS = {"diagnoses": 25, "medications": 60}
LENGTH_DISTRIBUTIONS = {
    "paper": None,  # the simulator's lengths
    "short": LengthDistribution(0.2, 0.5),
    "long": LengthDistribution(3.5, 0.3),
    "uneven": LengthDistribution(0.4, 2.0),
}
GRID = [  # size, batch size, lengths
    *((size, 128, "paper") for size in (16, 32, 64, 128, 256)),
    *((64, batch_size, "paper") for batch_size in (32, 512)),
    *((64, 128, lengths) for lengths in ("short", "long", "uneven")),
    (16, 32, "short"),
    (16, 512, "long"),
    (256, 32, "short"),
    (50, 100, "uneven"),
]


def redistribute_events(histories: Histories, distribution: LengthDistribution | None) -> Histories:
    """Divide the same sequence of events into histories whose lengths follow `distribution`."""
    if distribution is None:
        return histories
    rng = np.random.default_rng(0)
    tables = {}
    for name, median in MEDIAN_LENGTHS.items():
        lengths = distribution.median_factor * median * rng.lognormal(0, distribution.sigma, len(histories))
        offsets = np.append(0, np.rint(lengths).clip(0, 256).astype(np.int64).cumsum())
        tables[name] = histories[name].select_events(offsets, np.arange(offsets[-1]) % len(histories[name].code))
    return Histories(**tables)


def build_fit_inputs(cohort, model, *, size=64, batch_size=128, lengths="paper", device="cpu") -> FitInputs:
    parameters = {"embedding_size": size, "batch_size": batch_size}
    if model not in CONVOLUTIONAL_NETWORKS:
        parameters["gru_width"] = size
    rows = np.arange(len(cohort.histories))
    train, validation, test = np.split(rows, [len(rows) * 7 // 10, len(rows) * 8 // 10])
    return FitInputs(
        model=model,
        parameters=get_model_spec(model).complete_parameters(parameters),
        histories=redistribute_events(cohort.histories, LENGTH_DISTRIBUTIONS[lengths]),
        outcomes=cohort.outcomes,
        fold=Fold(train=train, validation=validation, test=test, weight=np.ones(len(rows), np.float32)),
        device=device,
    )


def measure_seconds(function, device="cpu") -> float:
    """On a CPU this is the process's CPU time, which other programs on the machine hardly affect."""
    if device == "cpu":
        start_time = time.process_time()
        function()
        return time.process_time() - start_time
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start_time


def sample_stock_batches(trainer: StockTrainer, rows: np.ndarray, patient_count: int) -> list[np.ndarray]:
    """Return batches that are evenly spaced by padded length; a quarter as many for the slow, unbucketed variants."""
    batches = sorted(trainer.split_rows(rows), key=lambda batch: trainer.device_inputs.lengths[batch].max(0).sum())
    count = max(4, patient_count // trainer.config.batch_size // (1 if trainer.is_bucketed else 4))
    return [batches[int((index + 0.5) * len(batches) / count)] for index in range(count)]


def measure_throughputs(inputs: FitInputs, variants, patient_count: int, round_count: int) -> dict[str, Throughput]:
    """Measure each stock variant, the product's path as `kernels`, and on a GPU its plain path as `graphed`."""
    context = TrainingContext.from_inputs(inputs)
    trainer_arguments = inputs, context, build_network(inputs, context)
    rng = np.random.default_rng(0)
    all_rows = rng.permutation(len(inputs.histories))
    workloads = {}
    for variant in variants:
        stock = StockTrainer(*trainer_arguments, variant=variant)
        batches = sample_stock_batches(stock, all_rows, patient_count)
        sampled_rows = np.concatenate(batches)
        workloads[variant] = Workload(
            len(sampled_rows), partial(stock.train_batches, batches), partial(stock.score_batches, batches)
        )
    # A GPU's epochs are short enough to time whole, which gives `graphed` the least padding.
    rows = np.sort(sampled_rows if inputs.device == "cpu" else all_rows)
    with open_trainer(*trainer_arguments) as kernel_trainer, open_step_runner(torch.device(inputs.device)) as runner:
        trainers = {"kernels": kernel_trainer}
        if inputs.device != "cpu":
            trainers["graphed"] = TorchTrainer(*trainer_arguments, runner)
        for name, trainer in trainers.items():
            workloads[name] = Workload(
                len(rows), partial(trainer.train_epoch, rows, rng), partial(trainer.compute_outputs, rows)
            )
        rounds = {name: [] for name in workloads}
        for _ in range(round_count):
            for name, workload in workloads.items():
                functions = workload.train_patients, workload.score_patients
                rounds[name].append([workload.patient_count / measure_seconds(f, inputs.device) for f in functions])
    return {name: Throughput(*np.max(rates, 0)) for name, rates in rounds.items()}


def measure_peak_flops() -> float:
    """Return the highest float32 operations per second that NumPy's or PyTorch's BLAS reaches on this core."""
    size = 1536
    matrix = np.ones((size, size), np.float32)
    functions = partial(np.matmul, matrix, matrix), partial(torch.mm, *[torch.from_numpy(matrix)] * 2)
    return 2 * size**3 / min(measure_seconds(function) for function in functions * 5)


def count_plain_operations(inputs: FitInputs) -> float:
    """Return the operations per patient in a training step's matrix products, for the plain network without padding."""
    parameters = inputs.parameters
    size = parameters["embedding_size"]
    if inputs.model in CONVOLUTIONAL_NETWORKS:
        encoder_weight_count = parameters["conv_layers"] * parameters["kernel_size"] * 2 * size**2
    else:
        encoder_weight_count = 6 * parameters["gru_width"] * (size + parameters["gru_width"])
    return 6 * (encoder_weight_count + size**2) * sum(2 * events.lengths.mean() for events in inputs.histories.tables)


def benchmark_variants(cohort, models, size: int, is_bucketed: bool) -> None:
    print("| model | path | training, patients/s | scoring, patients/s |\n|---|---|--:|--:|")
    for model in models:
        variants = list_variants(model, is_bucketed=is_bucketed, can_compile=True)
        throughputs = measure_throughputs(build_fit_inputs(cohort, model, size=size), variants, 2048, 4)
        for name, (training, scoring) in throughputs.items():
            print(f"| {model} | {name} | {training:,.0f} | {scoring:,.0f} |")
        for name, baselines in (("eager", variants[:-1]), ("stock", variants)):
            training, scoring = np.array(throughputs["kernels"]) / np.max([throughputs[v] for v in baselines], 0)
            print(f"| {model} | **kernels / fastest {name}** | **{training:.1f}x** | **{scoring:.1f}x** |", flush=True)


def benchmark_grid(cohort, models) -> None:
    peak_flops = measure_peak_flops()
    print(f"Peak matrix-multiply rate: {peak_flops / 1e9:.0f} GFLOP/s\n")
    print("| model | size | batch | lengths | stock | kernels | training | scoring | stock of peak | kernels of peak |")
    print("|---|--:|--:|---|--:|--:|--:|--:|--:|--:|")
    for model in models:
        variants = list_variants(model, is_bucketed=True)
        for size, batch_size, lengths in GRID:
            inputs = build_fit_inputs(cohort, model, size=size, batch_size=batch_size, lengths=lengths)
            operation_count = count_plain_operations(inputs)
            throughputs = measure_throughputs(inputs, variants, int(np.clip(5e10 / operation_count, 256, 1024)), 2)
            kernels = throughputs.pop("kernels")
            stock = Throughput(*np.max(list(throughputs.values()), 0))
            cells = [
                f"{model} | {size} | {batch_size} | {lengths}",
                *(f"{path.training:,.0f}" for path in (stock, kernels)),
                *(f"{ratio:.1f}x" for ratio in np.divide(kernels, stock)),
                *(f"{path.training * operation_count / peak_flops:.0%}" for path in (stock, kernels)),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def compute_test_auroc(train_model, inputs: FitInputs) -> float:
    output = train_model(inputs)
    logit = output.scorer.compute_scores(inputs.histories, output.vocabulary, inputs.fold.test, 1).logit
    return roc_auc_score(inputs.outcomes.is_case[inputs.fold.test], logit)


def benchmark_auroc(cohort, models) -> None:
    print("| model | stock AUROC | kernels' AUROC | sd over seeds |\n|---|--:|--:|--:|")
    for model in models:
        inputs = build_fit_inputs(cohort, model, size=32)
        stock, kernels = (
            np.array([compute_test_auroc(train_model, replace(inputs, seed=seed)) for seed in range(3)])
            for train_model in (train_stock, train_network)
        )
        pooled_std = np.sqrt((stock.var(ddof=1) + kernels.var(ddof=1)) / 2)
        print(f"| {model} | {stock.mean():.3f} | {kernels.mean():.3f} | {pooled_std:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--grid", action="store_true")
    parser.add_argument("--auroc", action="store_true")
    parser.add_argument("--size", type=int, default=64, help="of the embeddings and the GRU, without --grid or --auroc")
    parser.add_argument("--bucketed-only", action="store_true", help="skip the slow stock variants")
    parser.add_argument("--models", nargs="+", choices=PAPER_NETWORKS, default=PAPER_NETWORKS)
    options = parser.parse_args()
    architectures = {pool["architecture"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}
    print(f"Simulated patients; torch {torch.__version__}; OpenBLAS kernels: {', '.join(architectures)}\n")
    with use_serial_arithmetic():
        if options.auroc:
            benchmark_auroc(simulate(6000).cohort(), options.models)
        elif options.grid:
            benchmark_grid(simulate(PATIENT_COUNT).cohort(), options.models)
        else:
            benchmark_variants(simulate(PATIENT_COUNT).cohort(), options.models, options.size, options.bucketed_only)


if __name__ == "__main__":
    main()
