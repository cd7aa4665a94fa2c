"""R-MeHPAN and C-MeHPAN in plain PyTorch: the reference that the Numba and Triton kernels are tested against.

Choices where the paper is silent:
- Each GRU direction runs over the unpadded sequence, and convolutions are causal, so padding (always on the right)
  never affects an event's state.
- Sums over time are scaled by a constant, which the next linear layer absorbs. It keeps Adam's steps in proportion.
- The dense layers are ELUs with orthogonal initialization, so that their units do not all collapse onto the binary
  logit's direction, and can separate the outcomes.
- The query is initialized to 1, and the unknown code's embedding to 0. An empty history has a context of 0.

The modules' attribute names are the keys of the saved weights.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from mehpan_ray.data.schema import KINDS, TYPES
from mehpan_ray.features.padding import PaddedEvents
from mehpan_ray.models.mehpan.config import Architecture, NetworkConfig

STREAM_COUNT = 4  # diagnosis codes, kinds, medication codes, types: stream // 2 is the table
CODE_STREAMS = (0, 2)
SUM_SCALE = 1 / 32
EMBEDDING_STD = 0.015
HEAD_GAIN = 1.6
MASKED_SCORE = -1e30


class RecurrentEncoder(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.summary_size = 2 * config.gru_width
        self.directions = nn.ModuleList(
            nn.GRU(config.embedding_size, config.gru_width, batch_first=True) for _ in range(2)
        )

    def forward(self, events: Tensor, length: Tensor) -> Tensor:
        """Map [patient, time, embedding] to both directions' final states, [patient, 2 * gru_width]."""
        reversed_steps = (length[:, None] - 1 - torch.arange(events.shape[1], device=events.device)).clamp(min=0)
        sequences = events, events.gather(1, reversed_steps[..., None].expand_as(events))
        last_step = reversed_steps[:, :1, None].expand(-1, 1, self.summary_size // 2)
        final_states = [
            gru(sequence)[0].gather(1, last_step)[:, 0]
            for gru, sequence in zip(self.directions, sequences, strict=True)
        ]
        return torch.cat(final_states, 1) * (length > 0)[:, None]


class ConvolutionalEncoder(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.summary_size = size = config.embedding_size
        self.architecture = config.architecture
        self.left_padding = config.kernel_size - 1
        self.layers = nn.ModuleList(nn.Conv1d(size, 2 * size, config.kernel_size) for _ in range(config.conv_layers))

    def forward(self, events: Tensor, length: Tensor) -> Tensor:
        """Map [patient, time, embedding] to [patient, embedding]."""
        states = events.transpose(1, 2)
        for layer in self.layers:
            states = states + functional.glu(layer(functional.pad(states, (self.left_padding, 0))), 1)
        return torch.bmm(states, self.compute_step_weights(length, events.shape[1])[..., None])[..., 0]

    def compute_step_weights(self, length: Tensor, step_count: int) -> Tensor:
        """Return [patient, time]: each step's weight in the reduction over time."""
        step = torch.arange(1, step_count + 1, device=length.device)
        length = length[:, None]
        if self.architecture is Architecture.CONVOLUTIONAL_LAST:
            return (step == length).float()
        weight = (step <= length) * SUM_SCALE
        if self.architecture is Architecture.CONVOLUTIONAL_WEIGHTED:
            return weight * step / length.clamp(min=1)
        return weight


class Stream(nn.Module):
    """Maps one sequence of tokens to one context vector."""

    def __init__(self, config: NetworkConfig, token_count: int, *, is_code_stream: bool) -> None:
        super().__init__()
        size = config.embedding_size
        self.embedding = nn.Parameter(torch.randn(token_count, size) * EMBEDDING_STD)
        self.slope = nn.Parameter(torch.randn(size) * EMBEDDING_STD / 4) if is_code_stream else None
        self.encoder = RecurrentEncoder(config) if config.is_recurrent else ConvolutionalEncoder(config)
        self.query = nn.Linear(self.encoder.summary_size, size)
        self.attention = nn.Linear(size, size)
        self.score = nn.Linear(size, 1, bias=False)
        nn.init.zeros_(self.query.weight)
        nn.init.zeros_(self.query.bias)
        if is_code_stream:
            nn.init.zeros_(self.embedding[0])

    def embed_events(self, token: Tensor, duration: Tensor) -> Tensor:
        events = functional.embedding(token, self.embedding)
        return events if self.slope is None else torch.addcmul(events, duration[..., None], self.slope)

    def compute_context(self, events: Tensor, summary: Tensor, length: Tensor) -> Tensor:
        keys = events * (1 + self.query(summary))[:, None]
        mask = torch.arange(events.shape[1], device=events.device) < length[:, None]
        scores = self.score(torch.tanh(self.attention(keys)))[..., 0]
        attention_weights = scores.masked_fill(~mask, MASKED_SCORE).softmax(1) * mask
        return torch.bmm(attention_weights[:, None], keys)[:, 0]

    def forward(self, token: Tensor, duration: Tensor, length: Tensor) -> Tensor:
        events = self.embed_events(token, duration)
        return self.compute_context(events, self.encoder(events, length), length)


class Head(nn.Module):
    """Maps the concatenated contexts to [patient, output], in the order of `OutputLayout`."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        size = config.embedding_size
        self.dropout = config.dropout
        self.first = nn.Linear(STREAM_COUNT * size, size)
        self.second = nn.Linear(size, size)
        self.output = nn.Linear(size, config.output_layout.size)
        for layer in (self.first, self.second, self.output):
            nn.init.orthogonal_(layer.weight, HEAD_GAIN)
            nn.init.zeros_(layer.bias)

    def forward(self, contexts: Tensor) -> Tensor:
        contexts = functional.dropout(contexts, self.dropout, self.training)
        return self.output(functional.elu(self.second(functional.elu(self.first(contexts)))))


class Network(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.streams = nn.ModuleList(
            [
                Stream(config, config.diagnosis_token_count, is_code_stream=True),
                Stream(config, len(KINDS), is_code_stream=False),
                Stream(config, config.medication_token_count, is_code_stream=True),
                Stream(config, len(TYPES), is_code_stream=False),
            ]
        )
        self.head = Head(config)

    def get_code_embeddings(self) -> list[Tensor]:
        return [cast(Stream, self.streams[index]).embedding for index in CODE_STREAMS]

    def forward(self, diagnoses: PaddedEvents, medications: PaddedEvents) -> Tensor:
        stream_inputs = [
            (token, table.duration, table.length)
            for table in (diagnoses, medications)
            for token in (table.token, table.kind)
        ]
        contexts = [stream(*inputs) for stream, inputs in zip(self.streams, stream_inputs, strict=True)]
        return self.head(torch.cat(contexts, 1))
