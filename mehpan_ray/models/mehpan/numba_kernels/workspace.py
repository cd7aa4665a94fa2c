"""What a stream's encoder and attention share: the batch, the weights, and buffers that are reused between steps."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from mehpan_ray.kernels.matmul import transpose_matrix
from mehpan_ray.kernels.simd import compile_inline, load


class StreamBatch(NamedTuple):
    """One stream of a batch. The embedding of event t is `table[token[t]] + duration[t] * table[-1]`.

    `table` holds the embeddings of the batch's distinct tokens, then the duration's slope. A linear map of all events
    can therefore be computed on `table` alone.
    """

    offsets: np.ndarray  # int64 [patient + 1]
    token: np.ndarray  # int32 [event]
    duration: np.ndarray  # float32 [event]
    table: np.ndarray  # float32 [distinct token + 1, embedding]
    has_durations: bool  # a stream without them has five tokens, so subsequences repeat and are deduplicated


class AffineWeights(NamedTuple):
    """A layer's weights, or their gradients."""

    matrix: np.ndarray  # [input, output]
    bias: np.ndarray  # [1, output]


@compile_inline
def load_event(table: np.ndarray, token: int, duration: float, column: int) -> Any:
    """Return an event's vector at `column`, from `StreamBatch.table` or a linear map of it."""
    return load(table, token, column) + duration * load(table, len(table) - 1, column)


class Workspace:
    """Buffers are reused, since page faults in a new array of megabytes cost more than the arithmetic that fills it."""

    def __init__(self, weights: dict[str, np.ndarray], gradients: dict[str, np.ndarray]) -> None:
        self.weights = weights
        self.gradients = gradients
        self._buffers: dict[str, np.ndarray] = {}
        self._last_views: dict[str, np.ndarray] = {}

    def get_buffer(self, name: str, *shape: int) -> np.ndarray:
        """Return an uninitialized array, which is valid until the next call with `name`."""
        if (view := self._last_views.get(name)) is not None and view.shape == shape:
            return view
        size = math.prod(shape)
        if name not in self._buffers or self._buffers[name].size < size:
            # torch aligns to a cache line; NumPy does not.
            self._buffers[name] = torch.empty(size + size // 4, dtype=torch.float32).numpy()
        view = self._last_views[name] = self._buffers[name][:size].reshape(shape)
        return view

    def get_zeroed_buffer(self, name: str, *shape: int) -> np.ndarray:
        buffer = self.get_buffer(name, *shape)
        buffer.fill(0)
        return buffer

    def copy_transposed(self, matrix: np.ndarray) -> np.ndarray:
        """Return a contiguous transpose of `matrix`, which is valid until the next call."""
        out = self.get_buffer("transposed", *matrix.shape[::-1])
        transpose_matrix(out, matrix)
        return out
