"""The check that the Triton kernels reproduce the plain network on this device, before they train a network."""

import threading
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.models.mehpan.config import NetworkConfig
from mehpan_ray.models.mehpan.initialization import build_network
from mehpan_ray.models.mehpan.network import Network
from mehpan_ray.models.mehpan.output_groups import count_grouped_outputs
from mehpan_ray.models.mehpan.torch_trainer import TorchTrainer
from mehpan_ray.training.cuda import StepRunner, open_step_runner
from mehpan_ray.training.epochs import TrainingContext
from mehpan_ray.training.failures import describe_exception
from mehpan_ray.training.fit_inputs import FitInputs
from mehpan_ray.training.synthetic import generate_cohort

MAX_FEATURE_COUNT = 64  # larger weight matrices do not fit the registers of one program
MAX_OUTPUT_COLUMN_COUNT = 128  # of the head, with padding: up to 31 years for two outcomes, and 7 years for eight
TOLERANCE = 0.05  # relative; products are in TF32
_LENGTHS = (0, 1, 70, 2, 5)  # empty, shorter than a convolution, and longer than a tile
_CHECK_PARAMETERS = {
    "binary_weight": 1.0,
    "multiclass_weight": 0.7,
    "learning_rate": 0.01,
    "weight_decay": 0.1,
    "code_penalty": 0.01,
    "dropout": 0.0,
    "min_code_patients": 1,
}
_REPLAY_EPOCH_COUNT = 3  # eager, captured, replayed

_lock = threading.Lock()
_failures: dict[NetworkConfig, str | None] = {}  # for each checked architecture, why its kernels cannot be used


def _build_check_inputs(inputs: FitInputs, config: NetworkConfig) -> tuple[FitInputs, TrainingContext, Network]:
    """Return the architecture of `config` with random weights, and one partly filled batch of synthetic patients."""
    outcome_count, year_count = config.output_layout
    histories, outcomes, fold = generate_cohort(_LENGTHS, max(year_count, 1) * DAYS_PER_YEAR, outcome_count)
    parameters = {**inputs.parameters, **_CHECK_PARAMETERS, "batch_size": len(_LENGTHS) + 1}
    parameters["onset_weight"] = 0.5 if year_count else 0.0
    inputs = replace(inputs, parameters=parameters, histories=histories, outcomes=outcomes, fold=fold, seed=0)
    context = TrainingContext.from_inputs(inputs)
    network = build_network(inputs, context)
    weights = parameters_to_vector(network.parameters()).detach()
    # Some weights start at zero, which would hide the gradients that pass through them.
    noise = 0.1 * torch.randn(len(weights), generator=torch.Generator().manual_seed(0))
    vector_to_parameters(weights + noise, network.parameters())
    return inputs, context, network


def measure_kernel_errors(inputs: FitInputs, config: NetworkConfig) -> dict[str, float]:
    """Run one training step on `inputs.device` and in plain PyTorch on the CPU, from the same weights.

    Return the relative errors of the outputs, of each parameter's gradient, and of the update of all weights.
    """
    # Imported here, because only Linux builds of PyTorch have Triton.
    from mehpan_ray.models.mehpan.triton_trainer import TritonTrainer

    inputs, context, network = _build_check_inputs(inputs, config)
    triton_trainer = TritonTrainer(inputs, context, network, StepRunner())
    torch_trainer = TorchTrainer(replace(inputs, device="cpu"), context, network, StepRunner())
    initial_weights = torch_trainer.get_weights()
    pairs = {"outputs": (triton_trainer.compute_outputs(context.rows), torch_trainer.compute_outputs(context.rows))}
    for trainer in (triton_trainer, torch_trainer):
        trainer.train_epoch(context.rows, np.random.default_rng(0))

    # After one step, Adam's first moment is proportional to the clipped gradient.
    expected = {
        name: torch_trainer.optimizer.state[weight]["exp_avg"].ravel()
        for name, weight in torch_trainer.network.named_parameters()
    }
    first_moments = triton_trainer.layout.to_parameter_vector(triton_trainer.moments[0].cpu().numpy())
    actual = torch.from_numpy(first_moments).split([*map(len, expected.values())])
    pairs |= {name: (moment, expected[name]) for name, moment in zip(expected, actual, strict=True)}
    # The first update is the gradient's sign, which rounding decides where the gradient is near zero.
    magnitudes = torch.cat([*expected.values()]).abs()
    actual_update, expected_update = (
        trainer.get_weights() - initial_weights for trainer in (triton_trainer, torch_trainer)
    )
    pairs["update"] = actual_update * magnitudes, expected_update * magnitudes
    noise_floor = 1e-5 * magnitudes.norm()  # below this, a gradient is rounding error
    return {
        name: float((value - reference).norm() / (reference.norm() + noise_floor))
        for name, (value, reference) in pairs.items()
    }


def _is_replay_exact(inputs: FitInputs, config: NetworkConfig) -> bool:
    """Return whether steps replayed from a CUDA graph equal eager ones bit for bit. A data race would show here too."""
    from mehpan_ray.models.mehpan.triton_trainer import TritonTrainer

    inputs, context, network = _build_check_inputs(inputs, config)
    with open_step_runner(torch.device(inputs.device)) as graph_runner:
        trainers = [TritonTrainer(inputs, context, network, runner) for runner in (graph_runner, StepRunner())]
        for seed, trainer in product(range(_REPLAY_EPOCH_COUNT), trainers):
            trainer.train_epoch(context.rows, np.random.default_rng(seed))
        return torch.equal(trainers[0].get_weights(), trainers[1].get_weights())


def _find_failure(inputs: FitInputs, config: NetworkConfig) -> str | None:
    try:
        errors = measure_kernel_errors(inputs, config)
        if inputs.device == "cuda" and not _is_replay_exact(inputs, config):
            return "two runs of the same steps gave different weights"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # noqa: BLE001 - Triton's import, compiler and launcher share no exception type
        return f"they raised {describe_exception(error)}"
    mismatches = [f"{name} by {error:.1%}" for name, error in errors.items() if not error <= TOLERANCE]
    return f"they differ from the plain network in {mismatches[0]}" if mismatches else None


def can_use_kernels(inputs: FitInputs, config: NetworkConfig) -> bool:
    """Return whether the kernels support `config` and pass the check, which each process runs once."""
    if (
        max(config.embedding_size, config.gru_width) > MAX_FEATURE_COUNT
        or count_grouped_outputs(config.output_layout) > MAX_OUTPUT_COLUMN_COUNT
    ):
        return False
    config = replace(config, diagnosis_token_count=0, medication_token_count=0, dropout=0.0)
    if config not in _failures:
        with _lock:
            if config not in _failures:
                _failures[config] = _find_failure(inputs, config)
    return _failures[config] is None


def list_fallback_messages() -> list[str]:
    return [
        f"{config.architecture.value} with embedding_size {config.embedding_size} trains in plain PyTorch, "
        f"which is slower than the Triton kernels, because {failure}."
        for config, failure in list(_failures.items())
        if failure
    ]
