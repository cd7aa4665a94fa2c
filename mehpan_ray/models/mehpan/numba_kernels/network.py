"""The equivalent of `Network` on a CPU: the four streams in Numba kernels, and the head in NumPy."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import KINDS
from mehpan_ray.models.mehpan.config import NetworkConfig
from mehpan_ray.models.mehpan.flat_layout import FlatLayout
from mehpan_ray.models.mehpan.network import CODE_STREAMS, STREAM_COUNT, Network
from mehpan_ray.models.mehpan.numba_kernels.attention import NumbaAttention
from mehpan_ray.models.mehpan.numba_kernels.convolution import NumbaConvolutionalEncoder
from mehpan_ray.models.mehpan.numba_kernels.head import NumpyHead
from mehpan_ray.models.mehpan.numba_kernels.indexing import StreamSource, add_to_rows, gather_events, take_rows
from mehpan_ray.models.mehpan.numba_kernels.layout import arrange_weights
from mehpan_ray.models.mehpan.numba_kernels.recurrent import NumbaRecurrentEncoder
from mehpan_ray.models.mehpan.numba_kernels.workspace import StreamBatch, Workspace
from mehpan_ray.training.batches import make_read_only, split_batches


def build_stream_sources(histories: Histories, tokens: list[np.ndarray]) -> list[StreamSource]:
    """`tokens` is the result of `Vocabulary.map_tokens`."""
    kind_tokens = np.arange(len(KINDS), dtype=np.int32)
    sources = []
    for events, code_tokens in zip(histories.tables, tokens, strict=True):
        sources.append(StreamSource(events.offsets, events.code, code_tokens, events.duration))
        sources.append(StreamSource(events.offsets, events.kind, kind_tokens, np.empty(0, np.float32)))
    return [StreamSource(*map(make_read_only, source)) for source in sources]


class NumbaStream:
    def __init__(self, workspace: Workspace, config: NetworkConfig) -> None:
        self.workspace = workspace
        self.attention = NumbaAttention(workspace)
        self.encoder = (
            NumbaRecurrentEncoder(workspace) if config.is_recurrent else NumbaConvolutionalEncoder(workspace, config)
        )

    def forward(self, source: StreamSource, *, rows: np.ndarray, is_training: bool) -> np.ndarray:
        embedding = self.workspace.weights["embedding"]
        offsets, token, duration, self._embedding_rows = gather_events(source, rows, len(embedding) - 1)
        self._is_empty = len(token) == 0  # in every batch of an extract without drugs
        if self._is_empty:
            return np.zeros((len(rows), embedding.shape[1]), np.float32)
        table = self.workspace.get_buffer("table", len(self._embedding_rows), embedding.shape[1])
        take_rows(table, embedding, self._embedding_rows)
        self._batch = StreamBatch(offsets, token, duration, table, has_durations=len(source.duration) > 0)
        return self.attention.forward(self._batch, self.encoder.forward(self._batch, is_training=is_training))

    def backward(self, d_context: np.ndarray) -> None:
        if self._is_empty:
            return
        d_table = self.workspace.get_zeroed_buffer("d_table", *self._batch.table.shape)
        d_summary = self.attention.backward(self._batch, d_context, d_table)
        self.encoder.backward(self._batch, d_summary, d_table)
        add_to_rows(self.workspace.gradients["embedding"], d_table, self._embedding_rows)

    def get_event_weights(self) -> np.ndarray:
        return np.empty(0) if self._is_empty else self.attention.get_event_weights()


class NumbaNetwork:
    """`backward` adds to `gradients`, which must be cleared before the next step."""

    def __init__(self, network: Network) -> None:
        self.layout = FlatLayout(network, arrange_weights)
        self._embedding_size = network.config.embedding_size
        initial_weights = self.layout.to_flat(parameters_to_vector(network.parameters()).detach().numpy())
        self.weights = torch.tensor(initial_weights).numpy()
        self.gradients = torch.zeros(len(initial_weights)).numpy()
        *stream_weights, head_weights = self.layout.create_views(self.weights)
        *stream_gradients, head_gradients = self.layout.create_views(self.gradients)
        self.streams = [
            NumbaStream(Workspace(weights, gradients), network.config)
            for weights, gradients in zip(stream_weights, stream_gradients, strict=True)
        ]
        self.head = NumpyHead(head_weights, head_gradients)
        # The streams are independent, so a thread pool's `map` gives the same results.
        self.map_streams: Callable[..., Iterable[Any]] = map

    def get_code_embeddings(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return views of each code embedding and of its gradient, without the slope's row."""
        workspaces = [self.streams[index].workspace for index in CODE_STREAMS]
        return [
            (workspace.weights["embedding"][:-1], workspace.gradients["embedding"][:-1]) for workspace in workspaces
        ]

    def forward(
        self,
        sources: list[StreamSource],
        rows: np.ndarray,
        dropout_factors: np.ndarray | float = 1.0,
        *,
        is_training: bool,
    ) -> np.ndarray:
        """Return [patient, output]."""
        self._dropout_factors = dropout_factors
        run_stream = partial(NumbaStream.forward, rows=rows, is_training=is_training)
        padded_contexts = np.stack(list(self.map_streams(run_stream, self.streams, sources)), 1)
        return self.head.forward(padded_contexts[..., : self._embedding_size].reshape(len(rows), -1) * dropout_factors)

    def backward(self, d_outputs: np.ndarray) -> None:
        size = self._embedding_size
        d_contexts = self.head.backward(d_outputs) * self._dropout_factors
        padded = np.zeros((STREAM_COUNT, len(d_contexts), self.streams[0].attention.width), np.float32)
        padded[..., :size] = d_contexts.reshape(-1, STREAM_COUNT, size).transpose(1, 0, 2)
        list(self.map_streams(NumbaStream.backward, self.streams, padded))

    def compute_outputs(self, sources: list[StreamSource], rows: np.ndarray) -> torch.Tensor:
        outputs = [self.forward(sources, batch, is_training=False) for batch in split_batches(rows)]
        return torch.from_numpy(np.concatenate(outputs))

    def compute_attention_weights(self, sources: list[StreamSource], rows: np.ndarray) -> list[np.ndarray]:
        """Return, for each table, the weight of each event of `rows` in the stream of codes."""
        batch_weights = []
        for batch in split_batches(rows):
            self.forward(sources, batch, is_training=False)
            batch_weights.append([self.streams[index].get_event_weights() for index in CODE_STREAMS])
        return [np.concatenate(table_weights) for table_weights in zip(*batch_weights, strict=True)]
