"""The plain network's weights as the Numba kernels read them: transposed, and padded to a multiple of LANES."""

import numpy as np

from mehpan_ray.kernels.simd import LANES
from mehpan_ray.models.mehpan.config import NetworkConfig
from mehpan_ray.models.mehpan.flat_layout import ArraysByName
from mehpan_ray.models.mehpan.network import STREAM_COUNT


def _pad_axes(array: np.ndarray, *axes: int) -> np.ndarray:
    return np.pad(array, [(0, -size % LANES if axis in axes else 0) for axis, size in enumerate(array.shape)])


def _arrange_matrix(weight: np.ndarray, output_block_count: int = 1, input_block_count: int = 1) -> np.ndarray:
    """Map [output, input] to [input, output]. Each block of either axis is padded separately."""
    blocks = weight.reshape(output_block_count, len(weight) // output_block_count, input_block_count, -1)
    padded = _pad_axes(blocks, 1, 3)
    return padded.reshape(output_block_count * padded.shape[1], -1).T


def _arrange_vector(vector: np.ndarray, block_count: int = 1) -> np.ndarray:
    return _pad_axes(vector.reshape(block_count, -1), 1).reshape(1, -1)


def _arrange_recurrent_encoder(parameters: ArraysByName) -> ArraysByName:
    prefixes = [f"encoder.directions.{direction}" for direction in range(2)]
    arrays = {}
    for name, suffix in (("input", "ih_l0"), ("hidden", "hh_l0")):
        arrays[name] = np.stack([_arrange_matrix(parameters[f"{prefix}.weight_{suffix}"], 3) for prefix in prefixes])
        arrays[f"{name}_bias"] = np.stack(
            [_arrange_vector(parameters[f"{prefix}.bias_{suffix}"], 3) for prefix in prefixes]
        )
    return arrays


def _arrange_convolutional_encoder(parameters: ArraysByName, layer_count: int) -> ArraysByName:
    """The first layer's taps are concatenated along the output axis, and the other layers' along the input axis."""
    prefixes = [f"encoder.layers.{layer}" for layer in range(layer_count)]
    taps = np.array(
        [[_arrange_matrix(tap, 2) for tap in parameters[f"{prefix}.weight"].transpose(2, 0, 1)] for prefix in prefixes]
    )
    return {
        "first_filters": np.hstack(list(taps[0])),
        "filters": taps.reshape(layer_count, -1, taps.shape[-1])[1:],
        "bias": np.stack([_arrange_vector(parameters[f"{prefix}.bias"], 2) for prefix in prefixes]),
    }


def _arrange_stream(parameters: ArraysByName, config: NetworkConfig) -> ArraysByName:
    slope = parameters.get("slope", np.zeros_like(parameters["embedding"][0]))
    arrays = {
        "embedding": _pad_axes(np.vstack([parameters["embedding"], slope]), 1),
        "query": _arrange_matrix(parameters["query.weight"], input_block_count=2 if config.is_recurrent else 1),
        "query_bias": _arrange_vector(parameters["query.bias"]),
        "attention": _arrange_matrix(parameters["attention.weight"]),
        "attention_bias": _arrange_vector(parameters["attention.bias"]),
        "score": _arrange_vector(parameters["score.weight"]),
    }
    if config.is_recurrent:
        return arrays | _arrange_recurrent_encoder(parameters)
    return arrays | _arrange_convolutional_encoder(parameters, config.conv_layers)


def arrange_weights(parameters: ArraysByName, config: NetworkConfig) -> list[ArraysByName]:
    """Return the arrays of each stream, then those of the head, which are unchanged."""

    def select_prefix(prefix: str) -> ArraysByName:
        return {name.removeprefix(prefix): array for name, array in parameters.items() if name.startswith(prefix)}

    streams = [_arrange_stream(select_prefix(f"streams.{index}."), config) for index in range(STREAM_COUNT)]
    return [*streams, select_prefix("head.")]
