"""A network's initial weights."""

from typing import cast

import torch
from torch import nn

from mehpan_ray.models.mehpan.config import Architecture, NetworkConfig
from mehpan_ray.models.mehpan.network import CODE_STREAMS, STREAM_COUNT, Network, Stream
from mehpan_ray.training.epochs import TrainingContext, build_dataclass, seed_default_generator
from mehpan_ray.training.fit_inputs import FitInputs

_KIND_OFFSET_STD = 0.3
_KIND_INPUT_GAIN = 4.0
_MAX_UPDATE_BIAS = 4.0  # a unit with the update gate's bias b has a memory of about exp(b) events


@torch.no_grad()
def _initialize_kind_stream(stream: Stream) -> None:
    """Make the stream's summary a function of the number of events, which its query can use from the first step.

    From embeddings near zero, the history's length takes longer to learn than a few hundred cases take to overfit.
    So all kinds start with a common offset, and the GRU's units with a range of memories.
    """
    stream.embedding.add_(_KIND_OFFSET_STD * torch.randn(stream.embedding.shape[1]))
    for gru in stream.encoder.modules():
        if isinstance(gru, nn.GRU):
            gru.get_parameter("weight_ih_l0").mul_(_KIND_INPUT_GAIN)
            _, update_bias, _ = gru.get_parameter("bias_hh_l0").chunk(3)
            update_bias.copy_(torch.linspace(0, _MAX_UPDATE_BIAS, gru.hidden_size))


def build_network(inputs: FitInputs, context: TrainingContext) -> Network:
    """Initialize the weights from `inputs.seed`, and the output bias from the base rates."""
    diagnosis_token_count, medication_token_count = context.vocabulary.sizes
    values = {
        **inputs.parameters,
        "architecture": Architecture(inputs.model),
        "diagnosis_token_count": diagnosis_token_count,
        "medication_token_count": medication_token_count,
        "output_layout": context.output_layout,
    }
    with seed_default_generator(inputs.seed):
        network = Network(build_dataclass(NetworkConfig, values))
        for stream_index in range(STREAM_COUNT):
            if stream_index not in CODE_STREAMS:
                _initialize_kind_stream(cast(Stream, network.streams[stream_index]))
    with torch.no_grad():
        network.head.output.bias.copy_(context.compute_base_logits())
    return network
