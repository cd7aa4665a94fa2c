"""The plain network's weights as the Triton kernels read them: stacked over streams, transposed, and zero-padded."""

import numpy as np

from mehpan_ray.models.mehpan.config import NetworkConfig
from mehpan_ray.models.mehpan.flat_layout import ArraysByName
from mehpan_ray.models.mehpan.network import STREAM_COUNT
from mehpan_ray.models.mehpan.output_groups import count_grouped_outputs, get_output_columns
from mehpan_ray.models.mehpan.triton_kernels.common import pad_feature_count
from mehpan_ray.training.loss import OutputLayout


def count_output_columns(layout: OutputLayout) -> int:
    return pad_feature_count(count_grouped_outputs(layout))


def _pad_outputs(array: np.ndarray, layout: OutputLayout) -> np.ndarray:
    """Map [output, ...] to [column, ...]."""
    padded = np.zeros((count_output_columns(layout), *array.shape[1:]), array.dtype)
    padded[get_output_columns(layout)] = array
    return padded


def _pad_features(array: np.ndarray, axis_count: int) -> np.ndarray:
    """Pad the last `axis_count` axes."""
    widths = [(0, pad_feature_count(size) - size) for size in array.shape[-axis_count:]]
    return np.pad(array, [(0, 0)] * (array.ndim - axis_count) + widths)


def _arrange_matrices(weight: np.ndarray, output_block_count: int = 1, input_block_count: int = 1) -> np.ndarray:
    """[output, input, optional tap] to [output block, tap, input, output], padding each input block separately."""
    output_count = len(weight) // output_block_count
    input_count = weight.shape[1] // input_block_count
    blocks = weight.reshape(output_block_count, output_count, input_block_count, input_count, -1)
    padded = _pad_features(blocks.transpose(0, 4, 2, 3, 1), 2)
    return padded.reshape(*padded.shape[:2], -1, padded.shape[-1])


def _arrange_vectors(vector: np.ndarray, block_count: int = 1) -> np.ndarray:
    return _pad_features(vector.reshape(block_count, -1), 1)


def arrange_weights(parameters: ArraysByName, config: NetworkConfig) -> list[ArraysByName]:
    """Return one group of arrays. The code embeddings come first, as the optimizer requires."""

    def select_streams(name: str) -> list[np.ndarray]:
        zero_slope = np.zeros(config.embedding_size, np.int64)  # the streams of kinds have no slope
        return [parameters.get(f"streams.{stream}.{name}", zero_slope) for stream in range(STREAM_COUNT)]

    def stack_matrices(name: str, output_block_count: int = 1, input_block_count: int = 1) -> np.ndarray:
        return np.stack(
            [_arrange_matrices(weight, output_block_count, input_block_count) for weight in select_streams(name)]
        )

    def stack_vectors(name: str, block_count: int = 1) -> np.ndarray:
        return np.stack([_arrange_vectors(vector, block_count) for vector in select_streams(name)])

    embeddings = select_streams("embedding")
    arrays = {
        "table": _pad_features(np.vstack(embeddings[::2] + embeddings[1::2]), 1),
        "slopes": stack_vectors("slope"),
        "query": stack_matrices("query.weight", input_block_count=2 if config.is_recurrent else 1),
        "query_bias": stack_vectors("query.bias"),
        "attention": stack_matrices("attention.weight"),
        "attention_bias": stack_vectors("attention.bias"),
        "score": stack_vectors("score.weight"),
    }
    for name, input_block_count in (("first", STREAM_COUNT), ("second", 1)):
        arrays[name] = _arrange_matrices(parameters[f"head.{name}.weight"], 1, input_block_count)
        arrays[f"{name}_bias"] = _arrange_vectors(parameters[f"head.{name}.bias"])
    arrays["output"] = _arrange_matrices(_pad_outputs(parameters["head.output.weight"], config.output_layout))
    arrays["output_bias"] = _arrange_vectors(_pad_outputs(parameters["head.output.bias"], config.output_layout))
    if config.is_recurrent:
        directions = [f"encoder.directions.{direction}" for direction in range(2)]
        # A stream's two directions share their input, and each has a separate hidden state.
        for name, suffix, group_count in (("input", "ih_l0", STREAM_COUNT), ("hidden", "hh_l0", 2 * STREAM_COUNT)):
            weights = np.stack([stack_matrices(f"{prefix}.weight_{suffix}", 3) for prefix in directions], 1)
            arrays[f"{name}_weights"] = weights.reshape(group_count, -1, *weights.shape[-3:])
            arrays[f"{name}_biases"] = np.stack(
                [stack_vectors(f"{prefix}.bias_{suffix}", 3) for prefix in directions], 1
            )
    else:
        layers = [f"encoder.layers.{layer}" for layer in range(config.conv_layers)]
        arrays["filters"] = np.stack([stack_matrices(f"{layer}.weight", 2) for layer in layers])
        arrays["filter_biases"] = np.stack([stack_vectors(f"{layer}.bias", 2) for layer in layers])
    remainder = -sum(array.size for array in arrays.values()) % arrays["table"].shape[1]
    return [arrays | {"padding": np.zeros(remainder, np.int64)}]
