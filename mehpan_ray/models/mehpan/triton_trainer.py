"""Training on a GPU through the Triton kernels, on the batches that the CPU path draws."""

from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from mehpan_ray.features.padding import DeviceInputs
from mehpan_ray.kernels.adamw import BETAS
from mehpan_ray.models.mehpan.flat_layout import FlatLayout
from mehpan_ray.models.mehpan.network import Network
from mehpan_ray.models.mehpan.output_groups import get_output_columns
from mehpan_ray.models.mehpan.triton_kernels.adamw import update_weights
from mehpan_ray.models.mehpan.triton_kernels.layout import arrange_weights, count_output_columns
from mehpan_ray.models.mehpan.triton_kernels.network import CohortArrays, LossArrays, TritonNetwork
from mehpan_ray.training.config import LOG_PENALTY_SCALE, NORM_EPSILON
from mehpan_ray.training.cuda import StepRunner
from mehpan_ray.training.epochs import TrainingContext, draw_epoch
from mehpan_ray.training.fit_inputs import FitInputs
from mehpan_ray.training.loss import OutputTargets

_STEPS_PER_GRAPH = 8
_OPTIMIZER_TILE_SIZE = 1024
_DROPOUT_SEED_COLUMN = 3  # of a step's schedule; the optimizer reads the columns before it


def _build_loss_arrays(context: TrainingContext, device: torch.device) -> LossArrays:
    """Pad `OutputTargets`, and divide their weights by the batch size and `loss_scale`."""
    config = context.config
    layout = context.output_layout
    values, weights = OutputTargets.from_targets(context.targets, config, layout)

    def pad_outputs(outputs: np.ndarray) -> Tensor:
        padded = np.zeros((len(outputs), count_output_columns(layout)), np.float32)
        padded[:, get_output_columns(layout)] = outputs
        return torch.from_numpy(padded).to(device)

    return LossArrays(pad_outputs(values), pad_outputs(weights / (config.batch_size * config.loss_scale)))


class TritonTrainer:
    def __init__(self, inputs: FitInputs, context: TrainingContext, network: Network, runner: StepRunner) -> None:
        device = torch.device(inputs.device)
        self.config = context.config
        self.runner = runner
        self.dropout = network.config.dropout
        self.output_columns = torch.from_numpy(get_output_columns(context.output_layout))  # on the CPU
        self.step_count = 0

        self.layout = FlatLayout(network, arrange_weights)
        initial_weights = self.layout.to_flat(parameters_to_vector(network.parameters()).detach().numpy())
        self.flat_weights = torch.tensor(initial_weights, device=device)
        self.flat_averages = self.flat_weights.clone()
        self.flat_gradients = torch.zeros_like(self.flat_weights, dtype=torch.int64)
        self.moments = [torch.zeros_like(self.flat_weights) for _ in BETAS]
        self._weights, self._averages, self._gradients = (
            self.layout.create_views(flat)[0] for flat in (self.flat_weights, self.flat_averages, self.flat_gradients)
        )

        diagnosis_tokens, medication_tokens = context.vocabulary.map_tokens(inputs.histories)
        embedding_rows = [diagnosis_tokens, medication_tokens + network.config.diagnosis_token_count]
        device_inputs = DeviceInputs(inputs.histories, embedding_rows, device)
        self.offsets, code, kind, duration = device_inputs.cohort
        cohort = CohortArrays(code, kind, duration, code_rows=device_inputs.tokens.int())
        self.network = TritonNetwork(
            network.config, self._weights, cohort, device_inputs.lengths, self.config.batch_size
        )
        self.loss = _build_loss_arrays(context, device)

        # The tensors that the graphs read and write, with one row for each step of a graph.
        self._batches = self.network.build_batches(self.offsets, np.full(_STEPS_PER_GRAPH * self.config.batch_size, -1))
        self._schedules = torch.zeros(_STEPS_PER_GRAPH, _DROPOUT_SEED_COLUMN + 1, dtype=torch.float64, device=device)
        self._outputs = torch.empty(
            _STEPS_PER_GRAPH, self.config.batch_size, self.network.output_column_count, device=device
        )

    def _run_batch(self, index: int, *, is_training: bool) -> None:
        self.network.run_batch(
            self._weights if is_training else self._averages,
            self._gradients,
            self._batches[index],
            self._outputs[index],
            self.loss,
            self._schedules[index, _DROPOUT_SEED_COLUMN:],
            dropout=self.dropout if is_training else 0.0,
            is_training=is_training,
        )

    def _update_weights(self, index: int) -> None:
        config = self.config
        size = self.network.size
        settings = (
            config.loss_scale,
            config.gradient_clip_value,
            1 - config.learning_rate * config.weight_decay,
            config.penalty_strength,
        )
        update_weights[(triton.cdiv(len(self.flat_weights), _OPTIMIZER_TILE_SIZE),)](
            self.flat_weights, self.flat_gradients, *self.moments, self.flat_averages, self._schedules[index],
            *map(float, settings), LOG_PENALTY_SCALE, NORM_EPSILON, self.network.code_row_count,
            len(self.flat_weights) // size, size, _OPTIMIZER_TILE_SIZE // size,
        )  # fmt: skip

    def _run_steps(self, step_count: int, *, is_training: bool) -> None:
        for index in range(step_count):
            self._run_batch(index, is_training=is_training)
            if is_training:
                self._update_weights(index)

    def _replay_steps(self, batches: Tensor, *, is_training: bool) -> None:
        self._batches[: len(batches)] = batches
        step = partial(self._run_steps, len(batches), is_training=is_training)
        self.runner.run_step((len(batches), is_training), step)

    def _build_schedules(self, dropout_seeds: np.ndarray) -> Tensor:
        steps = self.step_count + 1 + np.arange(len(dropout_seeds))
        step_sizes = self.config.learning_rate / (1 - BETAS[0] ** steps)
        ema_rates = [self.config.get_ema_rate(step) for step in steps.tolist()]
        schedules = np.stack([step_sizes, 1 / (1 - BETAS[1] ** steps), ema_rates, dropout_seeds], 1)
        return torch.from_numpy(schedules).to(self._schedules.device)

    def train_epoch(self, rows: np.ndarray, generator: np.random.Generator) -> None:
        shuffled_rows, dropout_seeds = draw_epoch(rows, self.config.batch_size, generator)
        batches = self.network.build_batches(self.offsets, shuffled_rows)
        schedules = self._build_schedules(dropout_seeds)
        for chunk, schedule in zip(batches.split(_STEPS_PER_GRAPH), schedules.split(_STEPS_PER_GRAPH), strict=True):
            self._schedules[: len(chunk)] = schedule
            self._replay_steps(chunk, is_training=True)
        self.step_count += len(batches)
        self.runner.wait_for_steps()

    def compute_outputs(self, rows: np.ndarray) -> Tensor:
        chunks = []
        for chunk in self.network.build_batches(self.offsets, rows).split(_STEPS_PER_GRAPH):
            self._replay_steps(chunk, is_training=False)
            chunks.append(self._outputs[: len(chunk)].clone())
        self.runner.wait_for_steps()
        return torch.cat(chunks).flatten(0, 1)[: len(rows)].cpu()[:, self.output_columns]

    def get_weights(self) -> Tensor:
        return torch.from_numpy(self.layout.to_parameter_vector(self.flat_averages.cpu().numpy()))
