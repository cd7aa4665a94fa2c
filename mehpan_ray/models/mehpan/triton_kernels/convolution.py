"""C-MeHPAN's encoder: residual gated convolutions, then a reduction over time."""

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mehpan_ray.models.mehpan.config import Architecture
from mehpan_ray.models.mehpan.network import STREAM_COUNT, SUM_SCALE
from mehpan_ray.models.mehpan.triton_kernels.common import (
    TILE_ROWS,
    EventBuffers,
    address_rows,
    address_vector,
    count_rows,
    define_kernel,
    load_span,
)
from mehpan_ray.models.mehpan.triton_kernels.linear import LinearLauncher, LinearWeights

# The kernels' `reduction` argument is an index into this.
_REDUCTIONS = Architecture.CONVOLUTIONAL_SUM, Architecture.CONVOLUTIONAL_WEIGHTED, Architecture.CONVOLUTIONAL_LAST
_WEIGHTED = tl.constexpr(_REDUCTIONS.index(Architecture.CONVOLUTIONAL_WEIGHTED))
_LAST = tl.constexpr(_REDUCTIONS.index(Architecture.CONVOLUTIONAL_LAST))
_SUM_SCALE = tl.constexpr(SUM_SCALE)


@define_kernel
def apply_gates(
    gates, states, results, is_backward: tl.int32, windows,
    batch_size: tl.int32, capacity: tl.int32, SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Forward, `results` = `states` + GLU(`gates`). Backward, `states` is its gradient, and `results` the gates'."""
    stream = tl.program_id(1)
    row_count = count_rows(windows, stream // 2, batch_size)
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        mask = (rows < row_count)[:, None]
        value = tl.load(address_rows(gates, 2 * stream, capacity, rows, SIZE), mask, 0.0)
        gate = tl.sigmoid(tl.load(address_rows(gates, 2 * stream + 1, capacity, rows, SIZE), mask, 0.0))
        state = tl.load(address_rows(states, stream, capacity, rows, SIZE), mask, 0.0)
        if is_backward:
            d_gate = state * value * gate * (1 - gate)
            tl.store(address_rows(results, 2 * stream, capacity, rows, SIZE), state * gate, mask)
            tl.store(address_rows(results, 2 * stream + 1, capacity, rows, SIZE), d_gate, mask)
        else:
            tl.store(address_rows(results, stream, capacity, rows, SIZE), state + value * gate, mask)


@triton.jit
def _compute_time_weights(time, length, reduction):
    if reduction == _LAST:
        weights = (time + 1 == length).to(tl.float32)
    elif reduction == _WEIGHTED:
        weights = (time + 1).to(tl.float32) / length * _SUM_SCALE
    else:
        weights = tl.full(time.shape, _SUM_SCALE, tl.float32)
    return weights[:, None]


@define_kernel
def reduce_over_time(
    states, summaries, is_backward: tl.int32, windows,
    reduction: tl.int32, capacity: tl.int32, SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Forward, reduce `states` to `summaries`. Backward, both are gradients, and `states` is written."""
    slot, stream, batch_size = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    _, length, offset = load_span(windows, stream // 2, slot, batch_size)
    summary = address_vector(summaries, stream * batch_size + slot, SIZE)
    d_summary = tl.load(summary)
    total = tl.zeros((ROWS, SIZE), tl.float32)
    for start in range(0, length, ROWS):
        time = start + tl.arange(0, ROWS)
        tile = address_rows(states, stream, capacity, offset + time, SIZE)
        mask = (time < length)[:, None]
        weights = _compute_time_weights(time, length, reduction)
        if is_backward:
            tl.store(tile, weights * d_summary, mask)
        else:
            total += weights * tl.load(tile, mask, 0.0)
    if is_backward == 0:
        tl.store(summary, tl.sum(total, 0))


class TritonConvolutionalEncoder:
    def __init__(
        self, weights: Mapping[str, Tensor], linear: LinearLauncher, buffers: EventBuffers, architecture: Architecture
    ) -> None:
        self.linear = linear
        self.buffers = buffers
        self.reduction = _REDUCTIONS.index(architecture)
        layer_count = len(weights["filters"])
        self.size = weights["filters"].shape[-1]
        self.states = list(buffers.allocate(layer_count + 1, STREAM_COUNT, feature_count=self.size))
        self.gates = list(buffers.allocate(layer_count, STREAM_COUNT, 2, feature_count=self.size))
        self.d_gates = buffers.allocate(STREAM_COUNT, 2, feature_count=self.size)
        self.inputs = self.states[0]
        self.d_inputs = buffers.allocate(STREAM_COUNT, feature_count=self.size)  # of each layer in turn

    def _apply_gates(self, *arguments: Any) -> None:
        buffers = self.buffers
        grid = buffers.tile_count, STREAM_COUNT
        apply_gates[grid](*arguments, buffers.batch_size, buffers.capacity, self.size, TILE_ROWS)

    def _reduce_over_time(self, *arguments: Any) -> None:
        grid = self.buffers.batch_size, STREAM_COUNT
        reduce_over_time[grid](*arguments, self.reduction, self.buffers.capacity, self.size, TILE_ROWS)

    def compute_summaries(self, weights: Mapping[str, Tensor], windows: Tensor, summaries: Tensor) -> None:
        for index, gates in enumerate(self.gates):
            self.linear.compute_outputs(_get_layer(weights, index), self.states[index], gates, windows)
            self._apply_gates(gates, self.states[index], self.states[index + 1], 0, windows)
        self._reduce_over_time(self.states[-1], summaries, 0, windows)

    def compute_gradients(
        self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor], windows: Tensor, d_summaries: Tensor
    ) -> None:
        linear = self.linear
        self._reduce_over_time(self.d_inputs, d_summaries, 1, windows)
        for index in reversed(range(len(self.gates))):
            self._apply_gates(self.gates[index], self.d_inputs, self.d_gates, 1, windows)
            linear.accumulate_weight_gradients(_get_layer(gradients, index), self.states[index], self.d_gates, windows)
            linear.compute_input_gradients(
                _get_layer(weights, index), self.d_inputs, self.d_gates, windows, is_residual=True
            )


def _get_layer(weights: Mapping[str, Tensor], index: int) -> LinearWeights:
    return LinearWeights(weights["filters"][index], weights["filter_biases"][index])
