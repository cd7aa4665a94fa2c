"""The optimizer step in one pass: the penalty on code embeddings, clipping, AdamW and the moving average."""

import triton.language as tl

from mehpan_ray.kernels.adamw import BETAS, EPSILON
from mehpan_ray.models.mehpan.triton_kernels.common import FIXED_POINT_SCALE, define_kernel

_BETA_1, _BETA_2, _EPSILON = (tl.constexpr(value) for value in (*BETAS, EPSILON))


@define_kernel
def update_weights(
    weights, gradients, first_moments, second_moments, averages, schedule,
    loss_scale, clip_value, decay_factor, penalty_strength, penalty_scale, norm_epsilon,
    code_row_count: tl.int32, row_count: tl.int32, SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Update the flat arrays as rows of SIZE, whose first `code_row_count` are code embeddings. Clear `gradients`.

    `schedule` holds this step's bias-corrected learning rate, second-moment correction and moving-average rate.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    indices = rows * SIZE + tl.arange(0, SIZE)[None, :]
    mask = rows < row_count
    step_size = tl.load(schedule).to(tl.float32)
    correction = tl.load(schedule + 1).to(tl.float32)
    ema_rate = tl.load(schedule + 2).to(tl.float32)
    weight = tl.load(weights + indices, mask, 0.0)
    gradient = tl.load(gradients + indices, mask, 0).to(tl.float32) * (loss_scale / FIXED_POINT_SCALE)
    norm = tl.sqrt(tl.sum(weight * weight, 1, keep_dims=True) + norm_epsilon)
    penalty = penalty_strength * penalty_scale / (norm * (norm + penalty_scale))
    gradient += tl.where(rows < code_row_count, penalty, 0.0) * weight
    gradient = tl.minimum(tl.maximum(gradient, -clip_value), clip_value)
    first = _BETA_1 * tl.load(first_moments + indices, mask, 0.0) + (1 - _BETA_1) * gradient
    second = _BETA_2 * tl.load(second_moments + indices, mask, 0.0) + (1 - _BETA_2) * gradient * gradient
    weight = decay_factor * weight - step_size * first / (tl.sqrt(second * correction) + _EPSILON)
    average = tl.load(averages + indices, mask, 0.0)
    tl.store(weights + indices, weight, mask)
    tl.store(first_moments + indices, first, mask)
    tl.store(second_moments + indices, second, mask)
    tl.store(averages + indices, average + ema_rate * (weight - average), mask)
    tl.debug_barrier()  # the thread that clears a gradient may not be the one that loaded it
    tl.store(gradients + indices, tl.zeros((ROWS, SIZE), tl.int64), mask)
