"""The baseline: the same networks and optimizer settings in stock PyTorch, as a capable user would write them.

Every variant has fused AdamW, batches gathered from tensors in memory, and denormal numbers flushed.

    padded     random batches, padded to their longest history
    packed     random batches, one bidirectional nn.GRU over a PackedSequence (R-MeHPAN)
    bucketed   batches of similar lengths, in both tables
    unfolded   bucketed, with each convolution as one nn.Linear over its windows (C-MeHPAN)
    compiled   bucketed, through torch.compile; on a CPU only

`compiled` has one graph for all buckets, with a dynamic time axis. Its convolutions are unfolded, so that Inductor can
fuse around them. torch.compile does not trace nn.GRU, so the cell is written out, and compiled for a constant number
of steps, to a multiple of which each bucket is padded. Inductor caches its code in TORCHINDUCTOR_CACHE_DIR.
"""

import copy
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pack_padded_sequence

from mehpan_ray.features.padding import DeviceInputs, draw_bucket_order, sort_into_buckets
from mehpan_ray.kernels.threads import use_serial_arithmetic
from mehpan_ray.models.mehpan.fit import train_network
from mehpan_ray.models.mehpan.network import RecurrentEncoder, Stream
from mehpan_ray.models.mehpan.spec import CONVOLUTIONAL_NETWORKS
from mehpan_ray.training.batches import split_batches
from mehpan_ray.training.fit_inputs import FitInputs, TrainOutput
from mehpan_ray.training.loss import Targets, compute_loss_sum

BUCKETED_VARIANTS = "bucketed", "unfolded", "compiled"
_UNROLLED_STEP_COUNT = 4


def list_variants(model: str, *, is_bucketed: bool = False, can_compile: bool = False) -> tuple[str, ...]:
    """The last is bucketed."""
    eager = ("padded", "bucketed", "unfolded") if model in CONVOLUTIONAL_NETWORKS else ("padded", "packed", "bucketed")
    variants = (*eager, "compiled") if can_compile else eager
    return tuple(variant for variant in variants if variant in BUCKETED_VARIANTS or not is_bucketed)


class PackedEncoder(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        gru = encoder.directions[0]
        self.gru = nn.GRU(gru.input_size, gru.hidden_size, batch_first=True, bidirectional=True)

    def forward(self, events, length):
        packed = pack_padded_sequence(events, length.clamp(min=1).cpu(), batch_first=True, enforce_sorted=False)
        return self.gru(packed)[1].transpose(0, 1).flatten(1) * (length > 0)[:, None]


def _run_unfolded_encoder(encoder, events, length):
    step_count = events.shape[1]
    for layer in encoder.layers:
        padded = functional.pad(events, (0, 0, encoder.left_padding, 0))
        windows = torch.cat([padded[:, tap : tap + step_count] for tap in range(encoder.left_padding + 1)], 2)
        events = events + functional.glu(functional.linear(windows, layer.weight.mT.flatten(1), layer.bias))
    return torch.bmm(encoder.compute_step_weights(length, step_count)[:, None], events)[:, 0]


@torch.compile(dynamic=False)
def _run_gru_steps(events, is_active, state, input_weight, hidden_weight, input_bias, hidden_bias):
    """`events` is [time, patient, embedding]. A patient's state is constant where `is_active` is false."""
    for inputs, is_step_active in zip(functional.linear(events, input_weight, input_bias), is_active, strict=True):
        reset, update, candidate = inputs.chunk(3, 1)
        hidden_reset, hidden_update, hidden_candidate = functional.linear(state, hidden_weight, hidden_bias).chunk(3, 1)
        candidate = torch.tanh(candidate + torch.sigmoid(reset + hidden_reset) * hidden_candidate)
        state = torch.where(is_step_active, torch.lerp(candidate, state, torch.sigmoid(update + hidden_update)), state)
    return state


def _run_compiled_recurrent_encoder(encoder, events, length):
    is_active = (torch.arange(events.shape[1])[:, None] < length)[..., None]
    sequences = events.transpose(0, 1).contiguous(), is_active
    final_states = []
    for gru, tensors in zip(encoder.directions, (sequences, [tensor.flip(0) for tensor in sequences]), strict=True):
        state = torch.zeros(len(events), gru.hidden_size, requires_grad=torch.is_grad_enabled())
        for chunk in zip(*(tensor.split(_UNROLLED_STEP_COUNT) for tensor in tensors), strict=True):
            state = _run_gru_steps(*chunk, state, *gru.parameters())
        final_states.append(state)
    return torch.cat(final_states, 1)


_compute_compiled_context = torch.compile(Stream.compute_context)
_run_compiled_unfolded_encoder = torch.compile(_run_unfolded_encoder)


def _run_compiled_stream(stream, token, duration, length):
    events = stream.embed_events(token, duration)
    torch._dynamo.maybe_mark_dynamic(events, 1)
    is_recurrent = isinstance(stream.encoder, RecurrentEncoder)
    run_encoder = _run_compiled_recurrent_encoder if is_recurrent else _run_compiled_unfolded_encoder
    return _compute_compiled_context(stream, events, run_encoder(stream.encoder, events, length), length)


class StockTrainer:
    def __init__(self, inputs, context, network, *, variant="bucketed"):
        self.device = torch.device(inputs.device)
        self.config = context.config
        self.output_layout = context.output_layout
        self.is_bucketed = variant in BUCKETED_VARIANTS
        if variant == "compiled":
            torch.compiler.reset()  # so that earlier networks' graphs do not count towards the limit on recompilations
        self.step_multiple = _UNROLLED_STEP_COUNT if variant == "compiled" else 1
        self.step_count = 0
        self.network = copy.deepcopy(network)
        for stream in self.network.streams:
            if variant == "packed":
                stream.encoder = PackedEncoder(stream.encoder)
            if variant == "unfolded":
                stream.encoder.forward = partial(_run_unfolded_encoder, stream.encoder)
            if variant == "compiled":
                stream.forward = partial(_run_compiled_stream, stream)
        self.averaged = copy.deepcopy(self.network).to(self.device).eval()
        self.network.to(self.device)
        tokens = context.vocabulary.map_tokens(inputs.histories)
        self.device_inputs = DeviceInputs(inputs.histories, tokens, self.device)
        self.targets = Targets(*(column.to(self.device) for column in context.targets))
        self.optimizer = torch.optim.AdamW(
            self.network.parameters(), self.config.learning_rate, weight_decay=self.config.weight_decay, fused=True
        )

    def split_rows(self, rows):
        if self.is_bucketed:
            rows = rows[sort_into_buckets(self.device_inputs.lengths[rows], self.config.batch_size)]
        return split_batches(rows, self.config.batch_size)

    def _upload_batch(self, rows):
        """Return `rows` on the device, and their padded tables."""
        device_rows = torch.from_numpy(rows).to(self.device, non_blocking=True)
        max_lengths = self.device_inputs.lengths[rows].max(0).clip(1)
        step_counts = tuple(max_lengths + -max_lengths % self.step_multiple)
        return device_rows, self.device_inputs.build_batch(device_rows, step_counts)

    def train_batches(self, batches):
        config = self.config
        for batch in batches:
            rows, tables = self._upload_batch(batch)
            loss = compute_loss_sum(self.network(*tables), self.targets.select_rows(rows), config, self.output_layout)
            (loss / config.batch_size).backward()
            config.add_penalty_gradients(self.network.get_code_embeddings())
            config.clip_gradients(self.network)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step_count += 1
            with torch.no_grad():
                ema_rate = config.get_ema_rate(self.step_count)
                torch._foreach_lerp_(list(self.averaged.parameters()), list(self.network.parameters()), ema_rate)

    @torch.inference_mode()
    def score_batches(self, batches):
        return torch.cat([self.averaged(*self._upload_batch(batch)[1]) for batch in batches]).cpu()

    def train_epoch(self, rows, generator):
        batches = self.split_rows(generator.permutation(rows))
        self.train_batches([batches[index] for index in draw_bucket_order(len(batches), generator)])

    def compute_outputs(self, rows):
        """`rows` must be ascending."""
        batches = self.split_rows(rows)
        return self.score_batches(batches)[np.argsort(np.concatenate(batches))]

    def get_weights(self):
        return parameters_to_vector(self.averaged.parameters()).detach().cpu()


def train_stock(inputs: FitInputs, variant: str = "bucketed") -> TrainOutput:
    """Run a whole fit, with the product's seeds, optimizer settings and early stopping."""
    with use_serial_arithmetic():
        return train_network(inputs, lambda *arguments: nullcontext(StockTrainer(*arguments, variant=variant)))
