"""Gathering a batch from the packed cohort, and deduplicating rows."""

from typing import NamedTuple

import numpy as np

from mehpan_ray.kernels.simd import LANES, add, compile_kernel, load, store

_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class StreamSource(NamedTuple):
    """The packed cohort's arrays for one stream."""

    offsets: np.ndarray
    code: np.ndarray
    tokens: np.ndarray  # the token of each code
    duration: np.ndarray  # empty for kinds and types, whose durations are 0


@compile_kernel
def gather_events(
    source: StreamSource, rows: np.ndarray, token_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the `offsets`, `token` and `duration` of a `StreamBatch`, and the embedding rows of its `table`.

    The last of those rows is `token_count`, the slope's.
    """
    offsets, code, tokens, duration = source
    batch_offsets = np.zeros(len(rows) + 1, np.int64)
    for i, row in enumerate(rows):
        batch_offsets[i + 1] = batch_offsets[i] + offsets[row + 1] - offsets[row]
    batch_tokens = np.empty(batch_offsets[-1], np.int32)
    batch_durations = np.zeros(batch_offsets[-1], np.float32)
    table_indices = np.full(token_count, -1, np.int32)
    embedding_rows = np.empty(token_count + 1, np.int32)
    distinct_count = 0
    for i, row in enumerate(rows):
        shift = offsets[row] - batch_offsets[i]
        for t in range(batch_offsets[i], batch_offsets[i + 1]):
            token = tokens[code[t + shift]]
            if table_indices[token] < 0:
                table_indices[token] = distinct_count
                embedding_rows[distinct_count] = token
                distinct_count += 1
            batch_tokens[t] = table_indices[token]
            if len(duration):
                batch_durations[t] = duration[t + shift]
    embedding_rows[distinct_count] = token_count
    return batch_offsets, batch_tokens, batch_durations, embedding_rows[: distinct_count + 1]


@compile_kernel
def take_rows(out: np.ndarray, source: np.ndarray, rows: np.ndarray) -> None:
    """out[:] = source[rows]"""
    for i, row in enumerate(rows):
        for j in range(0, out.shape[1], LANES):
            store(out, i, j, load(source, row, j))


@compile_kernel
def add_to_rows(out: np.ndarray, source: np.ndarray, rows: np.ndarray) -> None:
    """out[rows] += source"""
    for i, row in enumerate(rows):
        for j in range(0, out.shape[1], LANES):
            add(out, row, j, load(source, i, j))


@compile_kernel
def deduplicate_rows(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of `keys` in order of first appearance, and each row's index among them."""
    bit_count = 4
    while 1 << bit_count < 2 * len(keys):
        bit_count += 1
    slots = np.full(1 << bit_count, -1, np.int32)  # a hash table with linear probing
    distinct_rows = np.empty_like(keys)
    inverse = np.empty(len(keys), np.int32)
    distinct_count = 0
    for i in range(len(keys)):
        row_hash = 0
        for j in range(keys.shape[1]):
            row_hash = (row_hash + keys[i, j]) * _HASH_MULTIPLIER
        while True:
            slot = (row_hash >> (64 - bit_count)) & (len(slots) - 1)
            if slots[slot] < 0:
                slots[slot] = distinct_count
                for j in range(keys.shape[1]):
                    distinct_rows[distinct_count, j] = keys[i, j]
                distinct_count += 1
                break
            difference = 0
            for j in range(keys.shape[1]):
                difference |= distinct_rows[slots[slot], j] ^ keys[i, j]
            if difference == 0:
                break
            row_hash += 1 << (64 - bit_count)
        inverse[i] = slots[slot]
    return distinct_rows[:distinct_count], inverse
