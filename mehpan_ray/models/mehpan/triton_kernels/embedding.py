"""Embedding lookup from the cohort on the GPU, and its gradient. One program handles one sequence.

Each event is written twice: for the attention at `spans`, and for the encoder at `windows`, which may cover only the
end of each sequence.
"""

import triton
import triton.language as tl

from mehpan_ray.data.schema import KINDS
from mehpan_ray.models.mehpan.triton_kernels.common import (
    MIN_FEATURE_COUNT,
    accumulate_gradient,
    address_rows,
    address_vector,
    define_kernel,
    load_span,
)

_KIND_COUNT = tl.constexpr(len(KINDS))
_PADDED_KIND_COUNT = tl.constexpr(MIN_FEATURE_COUNT)


@triton.jit
def _load_events(cohort, stream, indices, mask, code_row_count):
    """Return each event's row in the embedding table, and its duration (0 in the streams of kinds)."""
    is_code = tl.full(mask.shape, stream % 2, tl.int32) == 0
    code_mask = mask & is_code
    kind_mask = mask & ~is_code
    code_row = tl.load(cohort.code_rows + tl.load(cohort.code + indices, code_mask, 0), code_mask, 0)
    kind_row = code_row_count + stream // 2 * _KIND_COUNT + tl.load(cohort.kind + indices, kind_mask, 0).to(tl.int32)
    return tl.where(is_code, code_row, kind_row), tl.load(cohort.duration + indices, code_mask, 0.0)


@define_kernel
def embed_events(
    cohort, spans, windows, table, slopes, events, inputs, times,
    code_row_count: tl.int32, capacity: tl.int32, SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Fill `events` and `inputs`, and `times` with each row's index within its window."""
    slot, stream, batch_size = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    source, length, offset = load_span(spans, stream // 2, slot, batch_size)
    _, window_length, window_offset = load_span(windows, stream // 2, slot, batch_size)
    slope = tl.load(address_vector(slopes, stream, SIZE))
    for start in range(0, length, ROWS):
        time = start + tl.arange(0, ROWS)
        mask = time < length
        row, duration = _load_events(cohort, stream, source + time, mask, code_row_count)
        embedded = tl.load(table + row[:, None] * SIZE + tl.arange(0, SIZE)[None, :]) + duration[:, None] * slope
        tl.store(address_rows(events, stream, capacity, offset + time, SIZE), embedded, mask[:, None])
        window_time = time - (length - window_length)
        mask &= window_time >= 0
        tl.store(address_rows(inputs, stream, capacity, window_offset + window_time, SIZE), embedded, mask[:, None])
        tl.store(times + stream * capacity + window_offset + window_time, window_time, mask)


@define_kernel
def scatter_event_gradients(
    cohort, spans, windows, d_table, d_slopes, d_events, d_inputs,
    code_row_count: tl.int32, capacity: tl.int32, SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    slot, stream, batch_size = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    source, length, offset = load_span(spans, stream // 2, slot, batch_size)
    _, window_length, window_offset = load_span(windows, stream // 2, slot, batch_size)
    features = tl.arange(0, SIZE)[None, :]
    kinds = tl.arange(0, _PADDED_KIND_COUNT)[:, None]
    kind_rows = code_row_count + stream // 2 * _KIND_COUNT + kinds
    d_slope = tl.zeros((ROWS, SIZE), tl.float32)
    d_kinds = tl.zeros((_PADDED_KIND_COUNT, SIZE), tl.float32)
    for start in range(0, length, ROWS):
        time = start + tl.arange(0, ROWS)
        mask = time < length
        row, duration = _load_events(cohort, stream, source + time, mask, code_row_count)
        window_time = time - (length - window_length)
        d_window = address_rows(d_inputs, stream, capacity, window_offset + window_time, SIZE)
        gradient = tl.load(address_rows(d_events, stream, capacity, offset + time, SIZE), mask[:, None], 0.0)
        gradient += tl.load(d_window, (mask & (window_time >= 0))[:, None], 0.0)
        if stream % 2 == 0:
            accumulate_gradient(d_table + row[:, None] * SIZE + features, gradient, mask[:, None])
            d_slope += duration[:, None] * gradient
        else:
            # Atomic additions to five rows would be serialized, so a one-hot product sums them first.
            d_kinds += tl.dot((kind_rows == row[None, :]).to(tl.float32), gradient)
    if stream % 2 == 0:
        accumulate_gradient(address_vector(d_slopes, stream, SIZE), tl.sum(d_slope, 0))
    else:
        accumulate_gradient(d_table + kind_rows * SIZE + features, d_kinds, kinds < _KIND_COUNT)
