"""R-MeHPAN's eight GRUs. One program runs one direction of one sequence, with the hidden weights in registers.

A step's duration is the latency of its longest sequence, so each time step loads the next one's operands first.
"""

from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from mehpan_ray.models.mehpan.network import STREAM_COUNT
from mehpan_ray.models.mehpan.triton_kernels.common import (
    EventBuffers,
    address_vector,
    define_kernel,
    load_span,
    tanh,
)
from mehpan_ray.models.mehpan.triton_kernels.linear import LinearLauncher, LinearWeights

_RECURRENCE_COUNT = 2 * STREAM_COUNT
_GATE_COUNT = tl.constexpr(3)  # reset, update, candidate
_SAVED_COUNT = tl.constexpr(4)  # the gates, and the candidate's hidden term


@triton.jit
def _load_gate_weights(weights, recurrence, row_stride, WIDTH: tl.constexpr):
    """Return three [summed, result] matrices.

    `row_stride` is WIDTH, given at run time so that Triton does not vectorize the load. Each thread then holds part of
    one column, and sums it with few shuffles.
    """
    units = tl.arange(0, WIDTH)
    matrix = weights + recurrence * _GATE_COUNT * WIDTH * WIDTH
    matrix += units[:, None] * row_stride + units[None, :]
    return tl.load(matrix), tl.load(matrix + WIDTH * WIDTH), tl.load(matrix + 2 * WIDTH * WIDTH)


@triton.jit
def _locate_sequence(windows, capacity, WIDTH: tl.constexpr):
    """Return the recurrence, its length, its first row's offset, the strides of time and planes, and its summary."""
    slot, recurrence, batch_size = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    _, length, offset = load_span(windows, recurrence // 4, slot, batch_size)
    is_reversed = recurrence % 2
    first = (offset + is_reversed * tl.maximum(length - 1, 0)) * WIDTH
    summary_index = (recurrence // 2 * batch_size + slot) * 2 + is_reversed
    return recurrence, length, first, (1 - 2 * is_reversed) * WIDTH, capacity.to(tl.int64) * WIDTH, summary_index


@triton.jit
def _load_gates(pointers, plane_stride):
    return tl.load(pointers), tl.load(pointers + plane_stride), tl.load(pointers + 2 * plane_stride)


@triton.jit
def _store_gates(pointers, plane_stride, reset, update, candidate):
    tl.store(pointers, reset)
    tl.store(pointers + plane_stride, update)
    tl.store(pointers + 2 * plane_stride, candidate)


@define_kernel
def run_recurrences(
    gates, weights, biases, states, saved, summaries, windows,
    capacity: tl.int32, row_stride: tl.int32, WIDTH: tl.constexpr,
):  # fmt: skip
    """`gates` holds the input projections. `states` receives the state before each event."""
    recurrence, length, offset, time_stride, plane_stride, summary_index = _locate_sequence(windows, capacity, WIDTH)
    reset_weight, update_weight, candidate_weight = _load_gate_weights(weights, recurrence, row_stride, WIDTH)
    reset_bias, update_bias, candidate_bias = _load_gates(
        address_vector(biases, recurrence * _GATE_COUNT, WIDTH), WIDTH
    )
    units = tl.arange(0, WIDTH)
    gates += recurrence * _GATE_COUNT * plane_stride
    saved += recurrence * _SAVED_COUNT * plane_stride
    states += recurrence * plane_stride
    state = tl.zeros((WIDTH,), tl.float32)
    reset_input, update_input, candidate_input = _load_gates(gates + offset + units, plane_stride)
    for time in range(length):
        next_offset = offset + time_stride * tl.minimum(length - 1 - time, 1)
        next_inputs = _load_gates(gates + next_offset + units, plane_stride)
        reset = tl.sigmoid(reset_input + reset_bias + tl.sum(state[:, None] * reset_weight, 0))
        update = tl.sigmoid(update_input + update_bias + tl.sum(state[:, None] * update_weight, 0))
        hidden_term = reset * (candidate_bias + tl.sum(state[:, None] * candidate_weight, 0))
        candidate = tanh(candidate_input + hidden_term)
        tl.store(states + offset + units, state)
        _store_gates(saved + offset + units, plane_stride, reset, update, candidate)
        tl.store(saved + _GATE_COUNT * plane_stride + offset + units, hidden_term)
        state = candidate + update * (state - candidate)
        reset_input, update_input, candidate_input = next_inputs
        offset = next_offset
    tl.store(address_vector(summaries, summary_index, WIDTH), state)


@triton.jit
def _load_saved(states, saved, indices, plane_stride):
    reset, update, candidate = _load_gates(saved + indices, plane_stride)
    hidden_term = tl.load(saved + _GATE_COUNT * plane_stride + indices)
    return tl.load(states + indices), reset, update, candidate, hidden_term


@define_kernel
def backpropagate_recurrences(
    d_input_gates, d_hidden_gates, weights, states, saved, d_summaries, windows,
    capacity: tl.int32, row_stride: tl.int32, WIDTH: tl.constexpr,
):  # fmt: skip
    recurrence, length, offset, time_stride, plane_stride, summary_index = _locate_sequence(windows, capacity, WIDTH)
    reset_weight, update_weight, candidate_weight = _load_gate_weights(weights, recurrence, row_stride, WIDTH)
    units = tl.arange(0, WIDTH)
    d_input_gates += recurrence * _GATE_COUNT * plane_stride
    d_hidden_gates += recurrence * _GATE_COUNT * plane_stride
    saved += recurrence * _SAVED_COUNT * plane_stride
    states += recurrence * plane_stride
    offset += tl.maximum(length - 1, 0) * time_stride
    d_state = tl.load(address_vector(d_summaries, summary_index, WIDTH))
    state, reset, update, candidate, hidden_term = _load_saved(states, saved, offset + units, plane_stride)
    for time in range(length):
        next_offset = offset - time_stride * tl.minimum(length - 1 - time, 1)
        previous = _load_saved(states, saved, next_offset + units, plane_stride)
        d_candidate = d_state * (1 - update) * (1 - candidate * candidate)
        d_update = d_state * update * (1 - update) * (state - candidate)
        d_reset = d_candidate * hidden_term * (1 - reset)
        d_hidden = d_candidate * reset
        _store_gates(d_input_gates + offset + units, plane_stride, d_reset, d_update, d_candidate)
        _store_gates(d_hidden_gates + offset + units, plane_stride, d_reset, d_update, d_hidden)
        products = d_reset[:, None] * reset_weight + d_update[:, None] * update_weight
        d_state = d_state * update + tl.sum(products + d_hidden[:, None] * candidate_weight, 0)
        state, reset, update, candidate, hidden_term = previous
        offset = next_offset


class TritonRecurrentEncoder:
    def __init__(self, weights: Mapping[str, Tensor], linear: LinearLauncher, buffers: EventBuffers) -> None:
        self.linear = linear
        self.buffers = buffers
        size, self.width = weights["input_weights"].shape[-2:]
        self.inputs = buffers.allocate(STREAM_COUNT, feature_count=size)
        self.d_inputs = buffers.allocate(STREAM_COUNT, feature_count=size)
        self.states = buffers.allocate(_RECURRENCE_COUNT, feature_count=self.width)
        self.saved = buffers.allocate(_RECURRENCE_COUNT, _SAVED_COUNT.value, feature_count=self.width)
        # The input projections; the backward pass overwrites them with their gradients.
        self.gates = buffers.allocate(_RECURRENCE_COUNT, _GATE_COUNT.value, feature_count=self.width)
        self.d_hidden_gates = buffers.allocate(_RECURRENCE_COUNT, _GATE_COUNT.value, feature_count=self.width)
        self.transposed_weights = weights["hidden_weights"].clone()
        self.grid = buffers.batch_size, _RECURRENCE_COUNT
        self.warp_count = 1 if self.width <= 32 else 4

    def compute_summaries(self, weights: Mapping[str, Tensor], windows: Tensor, summaries: Tensor) -> None:
        self.linear.compute_outputs(_get_layer(weights, "input"), self.inputs, self.gates, windows)
        run_recurrences[self.grid](
            self.gates, *_get_layer(weights, "hidden"), self.states, self.saved, summaries, windows,
            self.buffers.capacity, self.width, self.width, num_warps=self.warp_count,
        )  # fmt: skip

    def compute_gradients(
        self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor], windows: Tensor, d_summaries: Tensor
    ) -> None:
        self.transposed_weights.copy_(weights["hidden_weights"].mT)
        backpropagate_recurrences[self.grid](
            self.gates, self.d_hidden_gates, self.transposed_weights, self.states, self.saved, d_summaries, windows,
            self.buffers.capacity, self.width, self.width, num_warps=self.warp_count,
        )  # fmt: skip
        linear = self.linear
        linear.accumulate_weight_gradients(_get_layer(gradients, "hidden"), self.states, self.d_hidden_gates, windows)
        linear.accumulate_weight_gradients(_get_layer(gradients, "input"), self.inputs, self.gates, windows)
        linear.compute_input_gradients(
            _get_layer(weights, "input"), self.d_inputs, self.gates, windows, is_residual=False
        )


def _get_layer(weights: Mapping[str, Tensor], name: str) -> LinearWeights:
    return LinearWeights(weights[f"{name}_weights"], weights[f"{name}_biases"])
