"""The optimizer's passes over flat weights: the penalty on code embeddings, and AdamW."""

import numpy as np
from numpy import float32

from mehpan_ray.kernels.simd import LANES, add, compile_kernel, load, sum_lanes, zeros

BETAS = 0.9, 0.999
EPSILON = 1e-8


@compile_kernel
def add_penalty_gradient(
    embedding: np.ndarray, gradient: np.ndarray, strength: float, scale: float, norm_epsilon: float
) -> None:
    """Add to `gradient` that of `strength * scale * log(1 + norm / scale)`, summed over the rows of `embedding`."""
    for row in range(len(embedding)):
        squares = zeros()
        for j in range(0, embedding.shape[1], LANES):
            squares += load(embedding, row, j) * load(embedding, row, j)
        norm = np.sqrt(sum_lanes(squares) + float32(norm_epsilon))
        coefficient = float32(strength * scale) / (norm * (norm + float32(scale)))
        for j in range(0, embedding.shape[1], LANES):
            add(gradient, row, j, coefficient * load(embedding, row, j))


@compile_kernel
def update_weights(
    weights: np.ndarray,
    gradients: np.ndarray,
    moments: np.ndarray,
    average: np.ndarray,
    step: int,
    learning_rate: float,
    weight_decay: float,
    clip_value: float,
    ema_rate: float,
) -> None:
    """Clip `gradients`, apply AdamW's `step` (counted from 1), update `average` and clear `gradients`, in one pass."""
    first_moments = moments[0]
    second_moments = moments[1]
    decay_factor = float32(1 - learning_rate * weight_decay)
    step_size = float32(learning_rate / (1 - BETAS[0] ** step))
    correction = float32(1 / (1 - BETAS[1] ** step))
    max_gradient = float32(clip_value)
    for i in range(len(weights)):
        gradient = float32(0) if np.isnan(gradients[i]) else min(max(gradients[i], -max_gradient), max_gradient)
        first = first_moments[i] + float32(1 - BETAS[0]) * (gradient - first_moments[i])
        second = second_moments[i] + float32(1 - BETAS[1]) * (gradient * gradient - second_moments[i])
        weight = decay_factor * weights[i] - step_size * first / (np.sqrt(second * correction) + float32(EPSILON))
        weights[i] = weight
        first_moments[i] = first
        second_moments[i] = second
        gradients[i] = 0
        average[i] += float32(ema_rate) * (weight - average[i])
