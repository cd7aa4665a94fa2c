"""AdamW with the penalty, clipping and the moving average, over flat arrays on a CPU."""

from dataclasses import dataclass

import numpy as np

from mehpan_ray.kernels.adamw import add_penalty_gradient, update_weights
from mehpan_ray.training.config import LOG_PENALTY_SCALE, NORM_EPSILON, TrainingConfig


@dataclass(eq=False)
class FlatOptimizer:
    weights: np.ndarray
    gradients: np.ndarray
    average: np.ndarray
    code_embeddings: list[tuple[np.ndarray, np.ndarray]]  # pairs of views, of `weights` and of `gradients`
    config: TrainingConfig
    penalty_factor: float = 1

    def __post_init__(self) -> None:
        self.moments = np.zeros((2, len(self.weights)), np.float32)
        self.step_count = 0

    def step(self) -> None:
        """Update `weights` and `average`, and clear `gradients`."""
        config = self.config
        self.step_count += 1
        penalty_strength = self.penalty_factor * config.penalty_strength
        for embedding, gradient in self.code_embeddings:
            add_penalty_gradient(embedding, gradient, penalty_strength, LOG_PENALTY_SCALE, NORM_EPSILON)
        update_weights(
            self.weights,
            self.gradients,
            self.moments,
            self.average,
            step=self.step_count,
            learning_rate=config.learning_rate,
            weight_decay=config.weight_decay,
            clip_value=config.gradient_clip_value,
            ema_rate=config.get_ema_rate(self.step_count),
        )
