"""A causal convolution over the rows of a batch. With one tap it is a linear layer.

Inputs are [group, row, input], outputs [group, gate, row, output], weights [group, gate, tap, input, output] and biases
[group, gate, output]. The first half of the groups read diagnoses, and the second half medications.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mehpan_ray.models.mehpan.triton_kernels.common import (
    TILE_ROWS,
    EventBuffers,
    accumulate_gradient,
    address_matrix,
    address_rows,
    address_vector,
    count_rows,
    define_kernel,
)

_TILES_PER_WEIGHT_PROGRAM = 12  # trades parallelism against atomic additions


@triton.jit
def _has_predecessor(times, table, capacity, rows, row_count, shift):
    """Return whether each of `rows` exists and has an event `shift` rows earlier in the same sequence."""
    time = tl.load(times + 2 * table * capacity + rows, rows < row_count * tl.minimum(shift, 1), 0)
    return (rows < row_count) & (time >= shift)


@define_kernel
def compute_outputs(
    inputs, weights, biases, outputs, windows, times,
    batch_size: tl.int32, capacity: tl.int32, gate_count: tl.int32, tap_count: tl.int32,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(2)
    table = 2 * group // tl.num_programs(2)
    plane = group * gate_count + tl.program_id(1)
    row_count = count_rows(windows, table, batch_size)
    bias = tl.load(address_vector(biases, plane, OUTPUTS))
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        total = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for tap in range(tap_count):
            shift = tap_count - 1 - tap
            mask = _has_predecessor(times, table, capacity, rows, row_count, shift)
            tile = tl.load(address_rows(inputs, group, capacity, rows - shift, INPUTS), mask[:, None], 0.0)
            total += tl.dot(tile, tl.load(address_matrix(weights, plane * tap_count + tap, INPUTS, OUTPUTS)))
        tl.store(address_rows(outputs, plane, capacity, rows, OUTPUTS), total + bias, (rows < row_count)[:, None])


@define_kernel
def compute_input_gradients(
    d_inputs, weights, d_outputs, is_residual: tl.int32, windows, times,
    batch_size: tl.int32, capacity: tl.int32, gate_count: tl.int32, tap_count: tl.int32,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(1)
    table = 2 * group // tl.num_programs(1)
    row_count = count_rows(windows, table, batch_size)
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        destination = address_rows(d_inputs, group, capacity, rows, INPUTS)
        total = tl.load(destination, (rows < row_count * is_residual)[:, None], 0.0)
        for matrix in range(group * gate_count * tap_count, (group + 1) * gate_count * tap_count):
            plane = matrix // tap_count
            shift = tap_count - 1 - matrix % tap_count
            mask = _has_predecessor(times, table, capacity, rows + shift, row_count, shift)
            tile = tl.load(address_rows(d_outputs, plane, capacity, rows + shift, OUTPUTS), mask[:, None], 0.0)
            total += tl.dot(tile, tl.trans(tl.load(address_matrix(weights, matrix, INPUTS, OUTPUTS))))
        tl.store(destination, total, (rows < row_count)[:, None])


@define_kernel
def accumulate_weight_gradients(
    inputs, d_weights, d_biases, d_outputs, windows, times,
    batch_size: tl.int32, capacity: tl.int32, gate_count: tl.int32, tap_count: tl.int32,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(2)
    tap = tl.program_id(1) % tap_count
    table = 2 * group // tl.num_programs(2)
    plane = group * gate_count + tl.program_id(1) // tap_count
    row_count = count_rows(windows, table, batch_size)
    shift = tap_count - 1 - tap
    d_weight = tl.zeros((INPUTS, OUTPUTS), tl.float32)
    d_bias = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(tl.program_id(0) * ROWS, row_count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        mask = _has_predecessor(times, table, capacity, rows, row_count, shift)[:, None]
        d_tile = tl.load(address_rows(d_outputs, plane, capacity, rows, OUTPUTS), (rows < row_count)[:, None], 0.0)
        tile = tl.load(address_rows(inputs, group, capacity, rows - shift, INPUTS), mask, 0.0)
        d_weight += tl.dot(tl.trans(tile), d_tile)
        d_bias += d_tile
    accumulate_gradient(address_matrix(d_weights, plane * tap_count + tap, INPUTS, OUTPUTS), d_weight)
    if shift == 0:
        accumulate_gradient(address_vector(d_biases, plane, OUTPUTS), tl.sum(d_bias, 0))


class LinearWeights(NamedTuple):
    weights: Tensor
    biases: Tensor


class LinearLauncher:
    """Launches the kernels over `buffers`. `times` holds each row's index within its sequence."""

    def __init__(self, buffers: EventBuffers, times: Tensor) -> None:
        self.buffers = buffers
        self.times = times

    def _launch(self, kernel: Any, grid: tuple[int, ...], weights: Tensor, *arguments: Tensor | int) -> None:
        _, gate_count, tap_count, input_count, output_count = weights.shape
        sizes = self.buffers.batch_size, self.buffers.capacity, gate_count, tap_count
        kernel[grid](*arguments, self.times, *sizes, input_count, output_count, TILE_ROWS, num_stages=1)

    def compute_outputs(self, layer: LinearWeights, inputs: Tensor, outputs: Tensor, windows: Tensor) -> None:
        group_count, gate_count = layer.weights.shape[:2]
        grid = self.buffers.tile_count, gate_count, group_count
        self._launch(compute_outputs, grid, layer.weights, inputs, *layer, outputs, windows)

    def compute_input_gradients(
        self, layer: LinearWeights, d_inputs: Tensor, d_outputs: Tensor, windows: Tensor, *, is_residual: bool
    ) -> None:
        """Overwrite `d_inputs`, or add to it if `is_residual`."""
        grid = self.buffers.tile_count, len(layer.weights)
        arguments = d_inputs, layer.weights, d_outputs, int(is_residual), windows
        self._launch(compute_input_gradients, grid, layer.weights, *arguments)

    def accumulate_weight_gradients(
        self, d_layer: LinearWeights, inputs: Tensor, d_outputs: Tensor, windows: Tensor
    ) -> None:
        group_count, gate_count, tap_count = d_layer.weights.shape[:3]
        grid = triton.cdiv(self.buffers.tile_count, _TILES_PER_WEIGHT_PROGRAM), gate_count * tap_count, group_count
        self._launch(accumulate_weight_gradients, grid, d_layer.weights, inputs, *d_layer, d_outputs, windows)
