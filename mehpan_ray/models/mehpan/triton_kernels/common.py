"""Addressing of a batch's events, and deterministic gradient accumulation."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MIN_FEATURE_COUNT = 16  # the smallest operand of `tl.dot`
TILE_ROWS = 64
SPAN_FIELD_COUNT = tl.constexpr(4)  # offset in the cohort, length, offset in the buffers, patient index
FIXED_POINT_SCALE = tl.constexpr(2.0**40)
# Far above the gradient clipping threshold of 0.5, and 2**13 such terms fit an int64.
_MAX_GRADIENT_TERM = tl.constexpr(2.0**10)


def define_kernel(function: Any) -> Any:
    """Apply `triton.jit`, without recompiling for the values of arguments annotated `tl.int32`."""
    integer_names = [name for name, annotation in function.__annotations__.items() if annotation is tl.int32]
    return triton.jit(function, do_not_specialize=integer_names)


def pad_feature_count(feature_count: int) -> int:
    return max(MIN_FEATURE_COUNT, triton.next_power_of_2(feature_count))


@dataclass(frozen=True, kw_only=True)
class EventBuffers:
    """The dimensions of the buffers that hold one row for each event of a batch."""

    batch_size: int
    capacity: int  # rows for each stream; an upper bound for any batch
    tile_count: int  # programs for each stream; they loop over the tiles of a larger batch
    device: torch.device

    def allocate(self, *leading_sizes: int, feature_count: int) -> Tensor:
        return torch.empty(*leading_sizes, self.capacity, feature_count, device=self.device)


@triton.jit
def load_span(spans, table, slot, batch_size):
    """Return the cohort offset, length and buffer offset of one sequence of `spans`, [table, slot, field]."""
    span = spans + (table * batch_size + slot) * SPAN_FIELD_COUNT
    return tl.load(span), tl.load(span + 1).to(tl.int32), tl.load(span + 2).to(tl.int32)


@triton.jit
def count_rows(spans, table, batch_size):
    _, length, offset = load_span(spans, table, batch_size - 1, batch_size)
    return offset + length


@triton.jit
def address_rows(buffer, plane, capacity, rows, WIDTH: tl.constexpr):
    """Return pointers to `buffer[plane, rows, :]`, where `buffer` is [plane, capacity, WIDTH]."""
    return buffer + capacity.to(tl.int64) * plane * WIDTH + (rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def address_matrix(matrices, index, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    return matrices + index * HEIGHT * WIDTH + (tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def address_vector(vectors, index, WIDTH: tl.constexpr):
    return vectors + index * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def accumulate_gradient(pointers, values, mask=None):
    """Add `values` atomically to int64 fixed-point gradients. NaN counts as 0."""
    values = tl.where(values == values, tl.minimum(tl.maximum(values, -_MAX_GRADIENT_TERM), _MAX_GRADIENT_TERM), 0.0)
    tl.atomic_add(pointers, (values * FIXED_POINT_SCALE).to(tl.int64), mask, sem="relaxed")


@triton.jit
def tanh(values):
    return 2 * tl.sigmoid(2 * values) - 1
