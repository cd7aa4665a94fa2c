"""Training on a CPU through the Numba kernels."""

import numpy as np
import torch

from mehpan_ray.kernels.threads import get_parallel_map
from mehpan_ray.models.mehpan.dropout import compute_dropout_factors
from mehpan_ray.models.mehpan.network import STREAM_COUNT, Network
from mehpan_ray.models.mehpan.numba_kernels.network import NumbaNetwork, build_stream_sources
from mehpan_ray.training.batches import split_batches
from mehpan_ray.training.epochs import TrainingContext, draw_epoch
from mehpan_ray.training.fit_inputs import FitInputs
from mehpan_ray.training.loss import OutputTargets
from mehpan_ray.training.optimizer import FlatOptimizer

_ignore_overflow = np.errstate(over="ignore", invalid="ignore")  # the training loop raises DivergenceError


class NumbaTrainer:
    def __init__(self, inputs: FitInputs, context: TrainingContext, network: Network) -> None:
        self.context = context
        self.targets = OutputTargets.from_targets(context.targets, context.config, context.output_layout)
        self.dropout = network.config.dropout
        self.context_size = network.head.first.in_features
        self.get_thread_count = inputs.get_thread_count
        self.sources = build_stream_sources(inputs.histories, context.vocabulary.map_tokens(inputs.histories))
        self.network = NumbaNetwork(network)
        self.averaged_network = NumbaNetwork(network)
        self.optimizer = FlatOptimizer(
            weights=self.network.weights,
            gradients=self.network.gradients,
            average=self.averaged_network.weights,
            code_embeddings=self.network.get_code_embeddings(),
            config=context.config,
        )

    @_ignore_overflow
    def train_epoch(self, rows: np.ndarray, generator: np.random.Generator) -> None:
        config = self.context.config
        map_streams = get_parallel_map(min(self.get_thread_count(), STREAM_COUNT))
        self.network.map_streams = self.averaged_network.map_streams = map_streams
        shuffled_rows, dropout_seeds = draw_epoch(rows, config.batch_size, generator)
        for batch, seed in zip(split_batches(shuffled_rows, config.batch_size), dropout_seeds, strict=True):
            dropout_factors = compute_dropout_factors(seed, self.dropout, len(batch), self.context_size)
            outputs = self.network.forward(self.sources, batch, dropout_factors, is_training=True)
            d_outputs = self.targets.compute_gradient(outputs, batch, self.context.output_layout)
            self.network.backward(d_outputs / config.batch_size)
            self.optimizer.step()

    @_ignore_overflow
    def compute_outputs(self, rows: np.ndarray) -> torch.Tensor:
        return self.averaged_network.compute_outputs(self.sources, rows)

    def get_weights(self) -> torch.Tensor:
        return torch.from_numpy(self.averaged_network.layout.to_parameter_vector(self.averaged_network.weights))
