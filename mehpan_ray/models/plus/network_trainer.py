"""Training the network component of the blend."""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from mehpan_ray.models.plus.network import PlusNetwork, PlusNetworkConfig
from mehpan_ray.models.plus.terms import HistoryEncoder, subsample_rows
from mehpan_ray.training.batches import split_batches
from mehpan_ray.training.epochs import TrainingContext, TrainingHistory, run_epochs, seed_default_generator
from mehpan_ray.training.fit_inputs import FitInputs
from mehpan_ray.training.loss import BINARY_INDEX, compute_loss_sum
from mehpan_ray.training.optimizer import FlatOptimizer
from mehpan_ray.training.stopping import StoppingRule

# Multipliers of `code_penalty`. An embedding's gradient is about six times as large in a sum as under attention. The
# gates' penalty removes unused features and units.
_EMBEDDING_PENALTY_MULTIPLIER = 6.0
_GATE_PENALTY_MULTIPLIER = 4.0
_SHARED_LEARNING_RATE_MULTIPLIER = 2.5  # for all weights but the embedding, since their gradients are less noisy
_MAX_LOGIT = torch.tensor([40.0])
_INITIAL_LOG_GAP = -0.6
_MAX_SCALING_PATIENTS = 2048


def compute_band_loss(logit: Tensor, level: Tensor, log_gaps: Tensor) -> Tensor:
    """Return each case's ordinal logistic loss minus its binary loss: -log P(onset band `level` | case)."""
    cutpoints = torch.cat([torch.zeros(1), log_gaps.exp().cumsum(0), _MAX_LOGIT])
    lower, upper = cutpoints[level - 1], cutpoints[level]
    log_probability = (
        functional.logsigmoid(logit - lower) + functional.logsigmoid(upper - logit) + (-(lower - upper).expm1()).log()
    )
    return functional.logsigmoid(logit) - log_probability


def _flatten_parameters(parameters: list[nn.Parameter]) -> tuple[Tensor, Tensor]:
    """Make `parameters` and their gradients views of two vectors, and return those."""
    weights = parameters_to_vector(parameters).detach()
    gradients = torch.zeros_like(weights)
    vector_to_parameters(weights, parameters)
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients.split(sizes), strict=True):
        parameter.grad = gradient.view_as(parameter)
    return weights, gradients


class PlusTrainer:
    def __init__(
        self, network: PlusNetwork, encoder: HistoryEncoder, context: TrainingContext, levels: np.ndarray
    ) -> None:
        """`levels` holds the onset band of each training case, and 0 for every other patient."""
        self.validation_logits: list[np.ndarray] = []  # one for each call of `compute_outputs`, that is, each epoch
        self._network = copy.deepcopy(network)
        self._averaged_network = copy.deepcopy(network)
        self._encoder = encoder
        self._context = context
        self._levels = levels
        self._log_gaps = nn.Parameter(torch.full((levels.max(initial=1) - 1,), _INITIAL_LOG_GAP))
        self._weights, self._gradients = _flatten_parameters([*self._network.parameters(), self._log_gaps])
        self._average = self._weights.clone()
        vector_to_parameters(self._average, self._averaged_network.parameters())
        boundary = network.embedding.numel()  # the embedding is the first parameter
        gate_parameters = [parameter for gate in self._network.gates for parameter in gate.parameters()]
        self._optimizers = (
            self._build_optimizer(slice(boundary), [self._network.embedding], _EMBEDDING_PENALTY_MULTIPLIER, 1),
            self._build_optimizer(
                slice(boundary, None), gate_parameters, _GATE_PENALTY_MULTIPLIER, _SHARED_LEARNING_RATE_MULTIPLIER
            ),
        )

    def _build_optimizer(
        self, span: slice, penalized: list[nn.Parameter], penalty_multiplier: float, learning_rate_multiplier: float
    ) -> FlatOptimizer:
        """The penalty applies to all rows but the first of each matrix in `penalized`."""
        config = self._context.config
        return FlatOptimizer(
            self._weights[span].numpy(),
            self._gradients[span].numpy(),
            self._average[span].numpy(),
            [(matrix.detach().numpy()[1:], matrix.grad.numpy()[1:]) for matrix in penalized if matrix.grad is not None],
            replace(config, learning_rate=learning_rate_multiplier * config.learning_rate),
            penalty_multiplier,
        )

    def train_epoch(self, rows: np.ndarray, generator: np.random.Generator) -> None:
        config = self._context.config
        for batch in split_batches(generator.permutation(rows), config.batch_size):
            outputs = self._network(self._encoder.encode_batch(batch))
            targets = self._context.targets.select_rows(torch.from_numpy(batch))
            cases = np.flatnonzero(self._levels[batch])
            levels = torch.from_numpy(self._levels[batch[cases]])
            band_loss = compute_band_loss(outputs[cases, BINARY_INDEX], levels, self._log_gaps)
            loss = compute_loss_sum(outputs, targets, config, self._context.output_layout)
            loss = loss + (config.binary_weight + config.multiclass_weight) * band_loss.dot(targets.weight[cases])
            (loss / config.batch_size).backward()
            for optimizer in self._optimizers:
                optimizer.step()

    @torch.no_grad()
    def compute_outputs(self, rows: np.ndarray) -> Tensor:
        outputs = torch.cat(
            [self._averaged_network(self._encoder.encode_batch(batch)) for batch in split_batches(rows)]
        )
        self.validation_logits.append(outputs[:, BINARY_INDEX].double().numpy())
        return outputs

    def get_weights(self) -> Tensor:
        return self._average.clone()


class TrainedNetwork(NamedTuple):
    network: PlusNetwork  # at its best epoch
    history: TrainingHistory
    validation_logits: list[np.ndarray]  # after each epoch


def train_plus_network(
    inputs: FitInputs, context: TrainingContext, encoder: HistoryEncoder, train_levels: np.ndarray
) -> TrainedNetwork:
    """`train_levels` holds the onset level of each of `inputs.train_rows`."""
    with seed_default_generator(inputs.seed):
        network = PlusNetwork(PlusNetworkConfig(term_count=encoder.term_count, output_layout=context.output_layout))
    sample = encoder.encode_batch(subsample_rows(context.rows, _MAX_SCALING_PATIENTS))
    for gate, items, event_features in zip(network.gates, sample.items, sample.event_features, strict=True):
        gate.fit_standardization(items, event_features)
    network.initialize_bias(context.compute_base_logits())
    levels = np.zeros(len(inputs.histories), np.int64)
    levels[inputs.train_rows] = train_levels
    trainer = PlusTrainer(network, encoder, context, levels)
    stopping_rule = StoppingRule(
        patience=inputs.parameters["patience"], min_improvement=inputs.parameters["min_improvement"]
    )
    history = run_epochs(inputs, context, network, trainer, stopping_rule)
    return TrainedNetwork(network, history, trainer.validation_logits)
