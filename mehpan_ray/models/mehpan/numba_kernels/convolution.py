"""The GLU convolutions and their reduction over time, forward and backward, with no computation on padding.

A layer computes one node for each window of the previous layer. In a stream without durations, equal windows share a
node. The first layer looks up its products in a table over the batch's distinct tokens. A window is a row of node
indices, oldest first, with -1 outside the history. Where the later layers use Winograd's form, a window covers a tile
of several steps, and step s of window i is node `s * len(windows) + i`.
"""

from typing import Any, NamedTuple

import numpy as np

from mehpan_ray.kernels.matmul import (
    TILE_ROWS,
    add_outer_products,
    add_rows,
    apply_affine,
    apply_affine_and_prefetch,
    multiply_matrices,
)
from mehpan_ray.kernels.quantized import add_weight_gradient
from mehpan_ray.kernels.simd import LANES, add, compile_inline, compile_kernel, load, sigmoid, store, zeros
from mehpan_ray.models.mehpan.config import Architecture, NetworkConfig
from mehpan_ray.models.mehpan.network import SUM_SCALE
from mehpan_ray.models.mehpan.numba_kernels.indexing import deduplicate_rows
from mehpan_ray.models.mehpan.numba_kernels.winograd import DIRECT_FORM, Transforms, build_transforms
from mehpan_ray.models.mehpan.numba_kernels.workspace import AffineWeights, StreamBatch, Workspace, load_event

_BLOCK_WINDOW_COUNT = 8 * TILE_ROWS


class LayerActivations(NamedTuple):
    windows: np.ndarray  # int32 [window, input]
    outputs: np.ndarray  # [node, unit]
    saved: np.ndarray  # [node, unit]: the GLU's gate; empty unless training


class ConvolutionScratch(NamedTuple):
    """Flat arrays for one block of windows. In the backward pass, they hold gradients too."""

    inputs: np.ndarray  # [input, window, unit]
    transformed_inputs: np.ndarray  # [product, window, unit]
    products: np.ndarray  # [product, window, 2 * unit]
    projections: np.ndarray  # [step, window, 2 * unit]: the GLU's values, then its gates


class TimeReduction(NamedTuple):
    offsets: np.ndarray  # [patient + 1], into `nodes`
    nodes: np.ndarray  # [step]: its node in the last layer
    scale: float
    is_weighted: bool  # by recency


@compile_kernel
def _build_windows(
    offsets: np.ndarray, nodes: np.ndarray, kernel_size: int, tile_size: int, max_step_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the offsets and nodes of each patient's last `max_step_count` steps, and a window for each tile."""
    step_offsets = np.zeros_like(offsets)
    window_count = 0
    for patient in range(len(offsets) - 1):
        step_count = min(max_step_count, offsets[patient + 1] - offsets[patient])
        step_offsets[patient + 1] = step_offsets[patient] + step_count
        window_count += -(-step_count // tile_size)
    windows = np.empty((window_count, kernel_size - 1 + tile_size), np.int32)
    step_nodes = np.empty(step_offsets[-1], np.int32)
    index = 0
    for patient in range(len(offsets) - 1):
        start, stop = offsets[patient], offsets[patient + 1]
        shift = step_offsets[patient + 1] - stop
        for t in range(max(start, stop - max_step_count), stop, tile_size):
            for i in range(windows.shape[1]):
                source = t - kernel_size + 1 + i
                windows[np.uintp(index), i] = nodes[np.uintp(source)] if start <= source < stop else -1
            for step in range(min(tile_size, stop - t)):
                step_nodes[np.uintp(t + shift + step)] = step * window_count + index
            index += 1
    return step_offsets, step_nodes, windows


@compile_inline
def _apply_glu(outputs: np.ndarray, saved: np.ndarray, node: int, j: int, residual: Any, value: Any, gate: Any) -> None:
    gate = sigmoid(gate)
    store(outputs, node, j, residual + value * gate)
    if len(saved):
        store(saved, node, j, gate)


@compile_inline
def _backpropagate_glu(
    outputs: np.ndarray, saved: np.ndarray, node: int, j: int, residual: Any, d_output: Any
) -> tuple[Any, Any]:
    """Return the gradients of the value and of the gate's logit."""
    gated_value = load(outputs, node, j) - residual
    gate = load(saved, node, j)
    return d_output * gate, d_output * gated_value * (1.0 - gate)


@compile_kernel
def _run_first_layer(
    layer: LayerActivations,
    token: np.ndarray,
    duration: np.ndarray,
    table: np.ndarray,
    taps: np.ndarray,
    bias: np.ndarray,
) -> None:
    """`taps` is the product of `table` and each tap's filter, [token, tap * 2 * unit]."""
    windows, outputs, saved = layer
    width = outputs.shape[1]
    for node in range(len(windows)):
        current = windows[node, -1]
        for j in range(0, width, LANES):
            value = load(bias, 0, j)
            gate = load(bias, 0, width + j)
            for tap in range(windows.shape[1]):
                event = windows[node, tap]
                column = 2 * width * tap + j
                if event >= 0:
                    value += load_event(taps, token[event], duration[event], column)
                    gate += load_event(taps, token[event], duration[event], column + width)
            _apply_glu(outputs, saved, node, j, load_event(table, token[current], duration[current], j), value, gate)


@compile_kernel
def _backpropagate_first_layer(
    layer: LayerActivations,
    token: np.ndarray,
    duration: np.ndarray,
    table: np.ndarray,
    d_outputs: np.ndarray,
    d_table: np.ndarray,
    d_taps: np.ndarray,
    d_bias: np.ndarray,
) -> None:
    windows, outputs, saved = layer
    width = d_outputs.shape[1]
    slope_row = len(d_table) - 1
    for node in range(len(windows)):
        current = windows[node, -1]
        for j in range(0, width, LANES):
            d_output = load(d_outputs, node, j)
            residual = load_event(table, token[current], duration[current], j)
            d_value, d_gate = _backpropagate_glu(outputs, saved, node, j, residual, d_output)
            add(d_table, token[current], j, d_output)
            add(d_table, slope_row, j, duration[current] * d_output)
            add(d_bias, 0, j, d_value)
            add(d_bias, 0, width + j, d_gate)
            for tap in range(windows.shape[1]):
                event = windows[node, tap]
                column = 2 * width * tap + j
                if event >= 0:
                    event_token = token[event]
                    event_duration = duration[event]
                    add(d_taps, event_token, column, d_value)
                    add(d_taps, event_token, column + width, d_gate)
                    add(d_taps, slope_row, column, event_duration * d_value)
                    add(d_taps, slope_row, column + width, event_duration * d_gate)


@compile_inline
def _view_matrix(flat: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
    return flat[: row_count * column_count].reshape(row_count, column_count)


@compile_inline
def _apply_transform(out: np.ndarray, transform: np.ndarray, flat: np.ndarray, size: int) -> None:
    """Multiply along the first axis of two flat arrays, whose other axes have `size` elements."""
    multiply_matrices(_view_matrix(out, len(transform), size), transform, _view_matrix(flat, transform.shape[1], size))


@compile_inline
def _unfold_windows(columns: np.ndarray, inputs: np.ndarray, windows: np.ndarray) -> None:
    for i in range(len(windows)):
        for tap in range(windows.shape[1]):
            source = windows[i, tap]
            for j in range(0, inputs.shape[1], LANES):
                store(columns, tap * len(windows) + i, j, load(inputs, source, j) if source >= 0 else zeros())


@compile_kernel
def _run_layer(
    layer: LayerActivations,
    inputs: np.ndarray,
    weights: AffineWeights,
    transforms: Transforms,
    scratch: ConvolutionScratch,
) -> None:
    """`weights.matrix` is [tap or product, unit, 2 * unit]."""
    windows, outputs, saved = layer
    filters, bias = weights
    input_count, width = windows.shape[1], outputs.shape[1]
    tile_size = len(outputs) // len(windows)
    for start in range(0, len(windows), _BLOCK_WINDOW_COUNT):
        block = windows[start : start + _BLOCK_WINDOW_COUNT]
        count = len(block)
        columns = _view_matrix(scratch.inputs, input_count * count, width)
        projections = _view_matrix(scratch.projections, tile_size * count, 2 * width)
        _unfold_windows(columns, inputs, block)
        factors, products = columns, projections
        if tile_size > 1:
            _apply_transform(scratch.transformed_inputs, transforms.input, scratch.inputs, count * width)
            factors = _view_matrix(scratch.transformed_inputs, input_count * count, width)
            products = _view_matrix(scratch.products, input_count * count, 2 * width)
        for index in range(input_count):
            out = products[index * count :] if tile_size > 1 else products
            addend = bias if index == 0 else bias[:0] if tile_size > 1 else out
            node = index * len(windows) + start
            factor = factors[index * count : (index + 1) * count]
            apply_affine_and_prefetch(out, factor, filters[index], addend, saved[node : node + count])
        if tile_size > 1:
            _apply_transform(scratch.projections, transforms.output, scratch.products, count * 2 * width)
        for step in range(tile_size):
            for i in range(count):
                node = step * len(windows) + start + i
                row = step * count + i
                for j in range(0, width, LANES):
                    residual = load(columns, (input_count - tile_size) * count + row, j)
                    value = load(projections, row, j)
                    _apply_glu(outputs, saved, node, j, residual, value, load(projections, row, width + j))


@compile_kernel
def _backpropagate_layer(
    layer: LayerActivations,
    inputs: np.ndarray,
    transposed_filters: np.ndarray,
    transforms: Transforms,
    d_outputs: np.ndarray,
    d_inputs: np.ndarray,
    d_weights: AffineWeights,
    scratch: ConvolutionScratch,
) -> None:
    windows, outputs, saved = layer
    d_filters, d_bias = d_weights
    input_count, width = windows.shape[1], inputs.shape[1]
    tile_size = len(d_outputs) // len(windows)
    for start in range(0, len(windows), _BLOCK_WINDOW_COUNT):
        block = windows[start : start + _BLOCK_WINDOW_COUNT]
        count = len(block)
        columns = _view_matrix(scratch.inputs, input_count * count, width)
        d_projections = _view_matrix(scratch.projections, tile_size * count, 2 * width)
        _unfold_windows(columns, inputs, block)
        for step in range(tile_size):
            for i in range(count):
                node = step * len(windows) + start + i
                for j in range(0, width, LANES):
                    residual = load(columns, (input_count - tile_size + step) * count + i, j)
                    d_value, d_gate = _backpropagate_glu(outputs, saved, node, j, residual, load(d_outputs, node, j))
                    store(d_projections, step * count + i, j, d_value)
                    store(d_projections, step * count + i, width + j, d_gate)
        factors, d_products = columns, d_projections
        if tile_size > 1:
            _apply_transform(scratch.transformed_inputs, transforms.input, scratch.inputs, count * width)
            _apply_transform(scratch.products, transforms.transposed_output, scratch.projections, count * 2 * width)
            factors = _view_matrix(scratch.transformed_inputs, input_count * count, width)
            d_products = _view_matrix(scratch.products, input_count * count, 2 * width)
        add_rows(d_bias, d_products[:count])
        for index in range(input_count):
            factor = factors[index * count : (index + 1) * count]
            d_product = d_products[index * count : (index + 1) * count] if tile_size > 1 else d_products
            add_weight_gradient(d_filters[index], factor, d_product)
            node = index * len(windows) + start + count
            # `factor` receives its gradient.
            apply_affine_and_prefetch(
                factor, d_product, transposed_filters[index], d_bias[:0], saved[node : node + count]
            )
        if tile_size > 1:
            _apply_transform(scratch.inputs, transforms.transposed_input, scratch.transformed_inputs, count * width)
        for i in range(count):
            for tap in range(input_count):
                source = block[i, tap]
                step = tap - (input_count - tile_size)  # whose residual this input is, if not negative
                if source >= 0:
                    for j in range(0, width, LANES):
                        d_input = load(columns, tap * count + i, j)
                        if step >= 0:
                            d_input += load(d_outputs, step * len(windows) + start + i, j)
                        add(d_inputs, source, j, d_input)


@compile_kernel
def _reduce_over_time(reduction: TimeReduction, states: np.ndarray, summary: np.ndarray, is_backward: bool) -> None:
    """Forward, add the weighted `states` to `summary`. Backward, both are gradients, and `states` is added to."""
    offsets, nodes, scale, is_weighted = reduction
    for patient in range(len(summary)):
        start, stop = offsets[patient], offsets[patient + 1]
        for t in range(start, stop):
            weight = np.float32(scale * (t - start + 1) / (stop - start) if is_weighted else scale)
            node = nodes[t]
            for j in range(0, states.shape[1], LANES):
                if is_backward:
                    add(states, node, j, weight * load(summary, patient, j))
                else:
                    add(summary, patient, j, weight * load(states, node, j))


def _get_first_layer_events(batch: StreamBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens and durations that the first layer's windows index."""
    if batch.has_durations:
        return batch.token, batch.duration
    return np.arange(len(batch.table), dtype=np.int32), np.zeros(len(batch.table), np.float32)


def _select_layers(arrays: dict[str, np.ndarray]) -> list[AffineWeights]:
    return list(map(AffineWeights, [arrays["first_filters"], *arrays["filters"]], arrays["bias"]))


class NumbaConvolutionalEncoder:
    def __init__(self, workspace: Workspace, config: NetworkConfig) -> None:
        self.workspace = workspace
        self.kernel_size = config.kernel_size
        self.layer_count = config.conv_layers
        self.width = len(workspace.weights["first_filters"])
        self.is_last_step_only = config.architecture is Architecture.CONVOLUTIONAL_LAST
        self.is_weighted = config.architecture is Architecture.CONVOLUTIONAL_WEIGHTED
        self._weights = _select_layers(workspace.weights)
        self._d_weights = _select_layers(workspace.gradients)
        max_input_count = max(self.kernel_size, len(build_transforms(self.kernel_size).input))
        size = max_input_count * _BLOCK_WINDOW_COUNT * 2 * self.width
        self._scratch = ConvolutionScratch(*(workspace.get_buffer(name, size) for name in ConvolutionScratch._fields))

    def _transform_filters(self, index: int) -> np.ndarray:
        """Return layer `index`'s matrices, [tap or product, unit, 2 * unit]."""
        filters = self._weights[index].matrix.reshape(self.kernel_size, -1)
        if self._transforms is not DIRECT_FORM:
            transformed = self.workspace.get_buffer(f"filters {index}", len(self._transforms.filter), filters.shape[1])
            multiply_matrices(transformed, self._transforms.filter, filters)
            filters = transformed
        return filters.reshape(-1, self.width, 2 * self.width)

    def forward(self, batch: StreamBatch, *, is_training: bool) -> np.ndarray:
        """Return the summaries, [patient, unit]."""
        workspace = self.workspace
        offsets = batch.offsets
        nodes = np.arange(len(batch.token), dtype=np.int32) if batch.has_durations else batch.token
        self._layers: list[LayerActivations] = []
        # Tiles would prevent equal windows from sharing a node, and would compute steps that the last does not need.
        can_tile = batch.has_durations and not self.is_last_step_only
        self._transforms = build_transforms(self.kernel_size) if can_tile else DIRECT_FORM
        self._filters = {index: self._transform_filters(index) for index in range(1, self.layer_count)}
        for index in range(self.layer_count):
            receptive_field = 1 + (self.layer_count - 1 - index) * (self.kernel_size - 1)  # of the last step
            max_step_count = receptive_field if self.is_last_step_only else len(nodes)
            tile_size = max(1, len(self._transforms.output)) if index else 1
            offsets, nodes, windows = _build_windows(offsets, nodes, self.kernel_size, tile_size, max_step_count)
            if not batch.has_durations:
                windows, nodes = deduplicate_rows(windows)
            node_count = tile_size * len(windows)
            layer = LayerActivations(
                windows=windows,
                outputs=workspace.get_buffer(f"outputs {index}", node_count, self.width),
                saved=workspace.get_buffer(f"saved {index}", node_count if is_training else 0, self.width),
            )
            weights = self._weights[index]
            if index == 0:
                taps = workspace.get_buffer("taps", len(batch.table), weights.matrix.shape[1])
                multiply_matrices(taps, batch.table, weights.matrix)
                _run_first_layer(layer, *_get_first_layer_events(batch), batch.table, taps, weights.bias)
            else:
                weights = AffineWeights(self._filters[index], weights.bias)
                _run_layer(layer, self._layers[-1].outputs, weights, self._transforms, self._scratch)
            self._layers.append(layer)
        self._reduction = TimeReduction(offsets, nodes, 1.0 if self.is_last_step_only else SUM_SCALE, self.is_weighted)
        summary = workspace.get_zeroed_buffer("summary", len(offsets) - 1, self.width)
        _reduce_over_time(self._reduction, layer.outputs, summary, is_backward=False)
        return summary

    def _get_output_gradient_buffer(self, index: int) -> np.ndarray:
        """The layers alternate between two buffers."""
        return self.workspace.get_zeroed_buffer(f"d_outputs {index % 2}", *self._layers[index].outputs.shape)

    def backward(self, batch: StreamBatch, d_summary: np.ndarray, d_table: np.ndarray) -> None:
        workspace = self.workspace
        d_outputs = self._get_output_gradient_buffer(self.layer_count - 1)
        _reduce_over_time(self._reduction, d_outputs, d_summary, is_backward=True)
        for index in range(self.layer_count - 1, 0, -1):
            d_inputs = self._get_output_gradient_buffer(index - 1)
            filters = self._filters[index]
            d_taps, d_bias = self._d_weights[index]
            is_direct = self._transforms is DIRECT_FORM
            d_filters = (
                d_taps.reshape(filters.shape) if is_direct else workspace.get_zeroed_buffer("d_filters", *filters.shape)
            )
            transposed_filters = workspace.get_buffer("transposed_filters", *filters.mT.shape)
            transposed_filters[:] = filters.mT
            _backpropagate_layer(
                self._layers[index],
                self._layers[index - 1].outputs,
                transposed_filters,
                self._transforms,
                d_outputs,
                d_inputs,
                AffineWeights(d_filters, d_bias),
                self._scratch,
            )
            if not is_direct:
                d_taps = d_taps.reshape(self.kernel_size, -1)
                add_outer_products(d_taps, self._transforms.filter, d_filters.reshape(len(filters), -1))
            d_outputs = d_inputs
        d_filters, d_bias = self._d_weights[0]
        d_taps = workspace.get_zeroed_buffer("taps", len(d_table), d_filters.shape[1])
        _backpropagate_first_layer(
            self._layers[0], *_get_first_layer_events(batch), batch.table, d_outputs, d_table, d_taps, d_bias
        )
        add_weight_gradient(d_filters, batch.table, d_taps)
        apply_affine(d_table, d_taps, workspace.copy_transposed(self._weights[0].matrix), d_table)
