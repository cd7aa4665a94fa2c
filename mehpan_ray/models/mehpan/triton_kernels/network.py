"""The buffers of one network on a device, and the sequence of launches of a forward and a backward pass."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from mehpan_ray.models.mehpan.config import Architecture, NetworkConfig
from mehpan_ray.models.mehpan.network import STREAM_COUNT
from mehpan_ray.models.mehpan.output_groups import get_group_size
from mehpan_ray.models.mehpan.triton_kernels import attention, embedding, head
from mehpan_ray.models.mehpan.triton_kernels.common import (
    MIN_FEATURE_COUNT,
    TILE_ROWS,
    EventBuffers,
    pad_feature_count,
)
from mehpan_ray.models.mehpan.triton_kernels.convolution import TritonConvolutionalEncoder
from mehpan_ray.models.mehpan.triton_kernels.layout import count_output_columns
from mehpan_ray.models.mehpan.triton_kernels.linear import LinearLauncher
from mehpan_ray.models.mehpan.triton_kernels.recurrent import TritonRecurrentEncoder

_SEQUENCE_TILE_ROWS = 32
_TILE_COUNT_MARGIN = 1.15  # over the mean batch, so that few batches need a second pass of the programs


class CohortArrays(NamedTuple):
    """The concatenated events of both tables."""

    code: Tensor
    kind: Tensor
    duration: Tensor
    code_rows: Tensor  # int32 [code]: its row in the embedding table


class LossArrays(NamedTuple):
    """Each is [patient, output column]. A logit's gradient is `weights * (probability - targets)`."""

    targets: Tensor
    weights: Tensor


def _select_group(weights: Mapping[str, Tensor], group_type: Any) -> Any:
    return group_type(*(weights[name] for name in group_type._fields))


def _compute_buffer_sizes(lengths: np.ndarray, batch_size: int, device: torch.device) -> EventBuffers:
    """`lengths` is [patient, table]."""
    largest_lengths = np.partition(lengths, -min(batch_size, len(lengths)), axis=0)[-batch_size:]
    capacity = MIN_FEATURE_COUNT * (int(largest_lengths.sum(0).max()) // MIN_FEATURE_COUNT + 1)
    mean_row_count = min(capacity, batch_size * lengths.mean(0).max())
    tile_count = int(_TILE_COUNT_MARGIN * mean_row_count / TILE_ROWS) + 1
    return EventBuffers(batch_size=batch_size, capacity=capacity, tile_count=tile_count, device=device)


class TritonNetwork:
    """`weights` and `gradients` are dicts of views, as `layout.arrange_weights` names them."""

    def __init__(
        self,
        config: NetworkConfig,
        weights: Mapping[str, Tensor],
        cohort: CohortArrays,
        lengths: np.ndarray,
        batch_size: int,
    ) -> None:
        device = cohort.code.device
        self.cohort = cohort
        self.feature_count = config.embedding_size
        self.size = pad_feature_count(config.embedding_size)
        self.output_column_count = count_output_columns(config.output_layout)
        self.softmax_group_size = get_group_size(config.output_layout)
        self.onset_state_count = config.output_layout.onset_state_count
        self.code_row_count = config.diagnosis_token_count + config.medication_token_count
        # Only the last step's receptive field reaches the summary of `c_mehpan_last`.
        receptive_field = config.conv_layers * (config.kernel_size - 1) + 1
        is_last_step_only = config.architecture is Architecture.CONVOLUTIONAL_LAST
        self.window_length = receptive_field if is_last_step_only else int(lengths.max(initial=0))
        self.buffers = _compute_buffer_sizes(lengths, batch_size, device)
        self.events = self.buffers.allocate(STREAM_COUNT, feature_count=self.size)
        self.d_events = self.buffers.allocate(STREAM_COUNT, feature_count=self.size)
        windows = _compute_buffer_sizes(lengths.clip(max=self.window_length), batch_size, device)
        windows = replace(windows, capacity=self.buffers.capacity)
        self.times = torch.empty(STREAM_COUNT, windows.capacity, dtype=torch.int32, device=device)
        linear = LinearLauncher(windows, self.times)
        self.encoder = (
            TritonRecurrentEncoder(weights, linear, windows)
            if config.is_recurrent
            else TritonConvolutionalEncoder(weights, linear, windows, config.architecture)
        )
        summary_size = weights["query"].shape[-2]
        self.summary_block_count = summary_size // MIN_FEATURE_COUNT
        widths = summary_size, self.size, self.size, 1, summary_size, self.size
        self.attention = attention.AttentionBuffers(
            *(torch.empty(STREAM_COUNT, batch_size, width, device=device) for width in widths)
        )

    def build_batches(self, offsets: Tensor, rows: np.ndarray) -> Tensor:
        """Return int64 [batch, spans or windows, table, slot, field] for `rows` in order; see `common.load_span`.

        `offsets` is [table, patient + 1]. The last batch is filled with empty sequences of patient -1.
        """
        batch_size = self.buffers.batch_size
        padded = np.pad(rows.astype(np.int64), (0, -len(rows) % batch_size), constant_values=-1)
        patients = torch.from_numpy(padded).to(offsets.device).view(-1, batch_size)
        starts = offsets[:, patients]
        lengths = torch.where(patients < 0, 0, offsets[:, patients + 1] - starts)
        lengths = torch.stack([lengths, lengths.clamp(max=self.window_length)])
        fields = torch.broadcast_tensors(starts, lengths, lengths.cumsum(-1) - lengths, patients)
        return torch.stack(fields, -1).permute(2, 0, 1, 3, 4).contiguous()

    def _launch_for_sequences(self, kernel: Any, *arguments: Any) -> None:
        kernel[self.buffers.batch_size, STREAM_COUNT](
            *arguments, self.buffers.capacity, self.size, _SEQUENCE_TILE_ROWS, num_warps=self.size // 16, num_stages=1
        )

    def run_batch(
        self,
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        batch: Tensor,
        outputs: Tensor,
        loss: LossArrays,
        dropout_seed: Tensor,
        *,
        dropout: float,
        is_training: bool,
    ) -> None:
        """Write the logits of `batch` to `outputs`, and if `is_training`, add the loss's gradient to `gradients`."""
        spans, windows = batch
        encoder = self.encoder
        buffers = self.attention
        batch_size = self.buffers.batch_size
        attention_weights = _select_group(weights, attention.AttentionWeights)
        self._launch_for_sequences(
            embedding.embed_events, self.cohort, spans, windows, weights["table"], weights["slopes"],
            self.events, encoder.inputs, self.times, self.code_row_count,
        )  # fmt: skip
        encoder.compute_summaries(weights, windows, buffers.summaries)
        self._launch_for_sequences(
            attention.compute_contexts, attention_weights, buffers, self.events, spans, self.summary_block_count
        )
        head.run_head[(triton.cdiv(batch_size, head.HEAD_ROWS),)](
            _select_group(weights, head.HeadWeights), _select_group(gradients, head.HeadWeights), buffers.contexts,
            buffers.d_contexts, outputs, *loss, spans, dropout_seed, float(dropout), int(is_training), batch_size,
            self.feature_count, self.size, self.output_column_count, self.softmax_group_size, self.onset_state_count,
            head.HEAD_ROWS, num_stages=1,
        )  # fmt: skip
        if not is_training:
            return
        self._launch_for_sequences(
            attention.backpropagate_contexts, attention_weights, _select_group(gradients, attention.AttentionWeights),
            buffers, self.events, self.d_events, spans, self.summary_block_count,
        )  # fmt: skip
        encoder.compute_gradients(weights, gradients, windows, buffers.d_summaries)
        self._launch_for_sequences(
            embedding.scatter_event_gradients, self.cohort, spans, windows, gradients["table"], gradients["slopes"],
            self.d_events, encoder.d_inputs, self.code_row_count,
        )  # fmt: skip
