"""The bidirectional GRU's final states, forward and backward, with no computation on padding.

A direction's steps form a prefix tree: a node is one step, and its parent the previous step. In a stream without
durations, patients with a common prefix share nodes. The nodes at one depth go through one matrix product.

Only the final state is used, and a GRU forgets. So a training step starts each history at a window from its end, which
is a little longer than the previous step's gradients reached. Scoring reads whole histories, in float32.
"""

from typing import NamedTuple

import numpy as np

from mehpan_ray.kernels.matmul import (
    BLOCK_ROWS,
    add_rows,
    apply_affine,
    multiply_matrices,
)
from mehpan_ray.kernels.quantized import (
    add_weight_gradient,
    apply_training_affine,
    compute_squared_norm,
    prepare_weights,
)
from mehpan_ray.kernels.simd import (
    LANES,
    add,
    compile_kernel,
    load,
    sigmoid,
    store,
    tanh,
    zeros,
)
from mehpan_ray.models.mehpan.numba_kernels.workspace import AffineWeights, StreamBatch, Workspace

_BLOCK_NODE_COUNT = 24  # a block's products and gates fit the L1 cache
_GATE_COUNT = 3  # reset, update, candidate
# A node is not backpropagated if its gradient's norm is below this fraction of a final state's: it is rounding error.
_NEGLIGIBLE_GRADIENT = 2.0**-13
_UNLIMITED_WINDOW = 2**31
# For the backward pass, each LANES units of a node save one row of five vectors, at these offsets. A block's rows are
# in the order of its loops: by unit, then by node.
_SAVED_COUNT = 5
_RESET, _UPDATE, _CANDIDATE, _HIDDEN_TERM, _STATE = range(0, _SAVED_COUNT * LANES, LANES)


class PrefixTree(NamedTuple):
    level_offsets: np.ndarray  # the nodes level_offsets[t]:level_offsets[t + 1] are step t; node 0 is the zero state
    parent: np.ndarray  # [node]
    token: np.ndarray
    duration: np.ndarray
    last_node: np.ndarray  # [patient]
    lengths: np.ndarray  # [patient]: in steps
    patient_order: np.ndarray  # by descending length
    active_counts: np.ndarray  # [step]: the number of patients who have that step


class RecurrentScratch(NamedTuple):
    """In the backward pass, `gates` and `ring` hold gradients."""

    previous_states: np.ndarray  # [BLOCK, unit]
    gates: np.ndarray  # [BLOCK, 3 * unit]
    ring: np.ndarray  # a zeroed ring buffer for the states of two levels; its length is a power of two


@compile_kernel
def _build_tree(batch: StreamBatch, patient_order: np.ndarray, is_reversed: bool, window: int) -> PrefixTree:
    """Use the last `window` steps of each history, in the direction's order."""
    offsets = batch.offsets
    lengths = np.minimum(offsets[1:] - offsets[:-1], window)
    max_node_count = lengths.sum() + 1
    max_length = lengths[patient_order[0]]
    token_count = len(batch.table)
    parent = np.zeros(max_node_count, np.int32)
    token = np.zeros(max_node_count, np.int32)
    duration = np.zeros(max_node_count, np.float32)
    children = np.zeros(0 if batch.has_durations else max_node_count * token_count, np.int32)
    level_offsets = np.ones(max_length + 1, np.int64)
    active_counts = np.zeros_like(level_offsets)
    last_node = np.zeros(len(patient_order), np.int32)
    count = 1
    for t in range(max_length):
        for patient in patient_order:
            remaining_count = lengths[patient] - t
            if remaining_count <= 0:
                break
            active_counts[t] += 1
            event = offsets[patient] + remaining_count - 1 if is_reversed else offsets[patient + 1] - remaining_count
            if not batch.has_durations:
                edge = last_node[patient] * token_count + batch.token[event]
                if children[edge]:
                    last_node[patient] = children[edge]
                    continue
                children[edge] = count
            parent[count] = last_node[patient]
            token[count] = batch.token[event]
            duration[count] = batch.duration[event]
            last_node[patient] = count
            count += 1
        level_offsets[t + 1] = count
    return PrefixTree(
        level_offsets, parent[:count], token[:count], duration[:count], last_node, lengths, patient_order, active_counts
    )


@compile_kernel
def _run_recurrence(
    tree: PrefixTree,
    inputs: np.ndarray,
    weights: AffineWeights,
    final_states: np.ndarray,
    saved: np.ndarray,
    scratch: RecurrentScratch,
) -> None:
    """Fill `final_states` [patient, unit] and, unless it is empty, `saved`.

    `inputs` is the input projection of the batch's table.
    """
    matrix, bias = weights
    training_weights = prepare_weights(matrix if len(saved) else matrix[:0])
    previous_states, gates, states = scratch
    width = final_states.shape[1]
    vector_count = width // LANES
    ring_mask = len(states) - 1
    slope_row = len(inputs) - 1
    for t in range(len(tree.level_offsets) - 1):
        for start in range(tree.level_offsets[t], tree.level_offsets[t + 1], _BLOCK_NODE_COUNT):
            row_count = min(_BLOCK_NODE_COUNT, tree.level_offsets[t + 1] - start)
            for i in range(row_count):
                parent = tree.parent[start + i] & ring_mask
                for j in range(0, width, LANES):
                    store(previous_states, i, j, load(states, parent, j))
            block_saved = saved[start * vector_count : (start + row_count) * vector_count]
            if len(saved):
                apply_training_affine(gates, previous_states[:row_count], training_weights, bias, block_saved)
            else:
                apply_affine(gates, previous_states[:row_count], matrix, bias)
            # The loops over nodes are innermost, so that the slopes stay in registers. They are short, because the
            # processor overlaps the iterations of a short loop but not of a long one.
            for j in range(0, width, LANES):
                reset_slope = load(inputs, slope_row, j)
                update_slope = load(inputs, slope_row, width + j)
                for i in range(row_count):
                    token = tree.token[np.uintp(start + i)]
                    duration = tree.duration[np.uintp(start + i)]
                    reset = load(gates, i, j) + load(inputs, token, j) + duration * reset_slope
                    update = load(gates, i, width + j) + load(inputs, token, width + j) + duration * update_slope
                    store(gates, i, j, sigmoid(reset))
                    store(gates, i, width + j, sigmoid(update))
            for j in range(0, width, LANES):
                slope = load(inputs, slope_row, 2 * width + j)
                for i in range(row_count):
                    token = tree.token[np.uintp(start + i)]
                    duration = tree.duration[np.uintp(start + i)]
                    state = load(previous_states, i, j)
                    reset = load(gates, i, j)
                    update = load(gates, i, width + j)
                    hidden_term = reset * load(gates, i, 2 * width + j)
                    candidate = tanh(load(inputs, token, 2 * width + j) + duration * slope + hidden_term)
                    store(states, (start + i) & ring_mask, j, candidate + update * (state - candidate))
                    if len(saved):
                        saved_row = j // LANES * row_count + i
                        store(block_saved, saved_row, _RESET, reset)
                        store(block_saved, saved_row, _UPDATE, update)
                        store(block_saved, saved_row, _CANDIDATE, candidate)
                        store(block_saved, saved_row, _HIDDEN_TERM, hidden_term)
                        store(block_saved, saved_row, _STATE, state)
        for i in range(tree.active_counts[t + 1], tree.active_counts[t]):
            patient = tree.patient_order[i]
            for j in range(0, width, LANES):
                store(final_states, patient, j, load(states, tree.last_node[patient] & ring_mask, j))


@compile_kernel
def _backpropagate_recurrence(
    tree: PrefixTree,
    d_final_states: np.ndarray,
    transposed_matrix: np.ndarray,
    saved: np.ndarray,
    d_inputs: np.ndarray,
    d_weights: AffineWeights,
    scratch: RecurrentScratch,
    d_previous_states: np.ndarray,
) -> int:
    """Add to `d_inputs` and `d_weights`; of the bias, only the candidate's. `d_previous_states` is scratch space.

    Return an upper bound on the number of steps of a history that were backpropagated.
    """
    training_weights = prepare_weights(transposed_matrix)
    depth = 0
    d_matrix, d_bias = d_weights
    previous_states, d_gates, d_states = scratch
    width = d_final_states.shape[1]
    ring_mask = len(d_states) - 1
    slope_row = len(d_inputs) - 1
    vector_count = width // LANES
    min_squared_norm = 0.0
    for patient in range(len(d_final_states)):
        min_squared_norm += (
            _NEGLIGIBLE_GRADIENT**2 / len(d_final_states) * compute_squared_norm(d_final_states, patient)
        )
    pending_count = 0  # rows of `d_gates` that are not yet added to `d_matrix`
    for t in range(len(tree.level_offsets) - 2, -1, -1):
        for i in range(tree.active_counts[t + 1], tree.active_counts[t]):
            patient = tree.patient_order[i]
            for j in range(0, width, LANES):
                add(d_states, tree.last_node[patient] & ring_mask, j, load(d_final_states, patient, j))
        level_start, level_stop = tree.level_offsets[t], tree.level_offsets[t + 1]
        # A level starts with the longest histories, whose gradients have decayed over the most steps.
        first_node = level_start
        while first_node < level_stop and compute_squared_norm(d_states, first_node & ring_mask) < min_squared_norm:
            for j in range(0, width, LANES):
                store(d_states, first_node & ring_mask, j, 0.0)
            first_node += 1
        if first_node < level_stop:  # the n-th node of a level belongs to no history longer than the n-th
            depth = max(depth, tree.lengths[tree.patient_order[first_node - level_start]] - t)
        stop = level_stop
        while stop > first_node:
            block_start = stop - 1 - (stop - 1 - level_start) % _BLOCK_NODE_COUNT  # as in the forward pass
            start = max(block_start, first_node)
            row_count = stop - start
            for j in range(0, width, LANES):
                saved_start = block_start * vector_count + j // LANES * (stop - block_start) + start - block_start
                d_candidate_bias = d_reset_slope = d_update_slope = d_candidate_slope = zeros()
                for i in range(row_count):
                    token = tree.token[np.uintp(start + i)]
                    duration = tree.duration[np.uintp(start + i)]
                    row = pending_count + i
                    reset = load(saved, saved_start + i, _RESET)
                    update = load(saved, saved_start + i, _UPDATE)
                    candidate = load(saved, saved_start + i, _CANDIDATE)
                    hidden_term = load(saved, saved_start + i, _HIDDEN_TERM)
                    state = load(saved, saved_start + i, _STATE)
                    d_state = load(d_states, (start + i) & ring_mask, j)
                    d_carried = d_state * update
                    d_candidate = (d_state - d_carried) * (1.0 - candidate * candidate)
                    d_update = d_carried * (1.0 - update) * (state - candidate)
                    d_reset = d_candidate * hidden_term * (1.0 - reset)
                    store(d_states, (start + i) & ring_mask, j, 0.0)
                    store(previous_states, row, j, state)
                    store(d_previous_states, i, j, d_carried)
                    store(d_gates, row, j, d_reset)
                    store(d_gates, row, width + j, d_update)
                    store(d_gates, row, 2 * width + j, d_candidate * reset)
                    add(d_inputs, token, j, d_reset)
                    add(d_inputs, token, width + j, d_update)
                    add(d_inputs, token, 2 * width + j, d_candidate)
                    d_candidate_bias += d_candidate * reset
                    d_reset_slope += duration * d_reset
                    d_update_slope += duration * d_update
                    d_candidate_slope += duration * d_candidate
                add(d_bias, 0, 2 * width + j, d_candidate_bias)
                add(d_inputs, slope_row, j, d_reset_slope)
                add(d_inputs, slope_row, width + j, d_update_slope)
                add(d_inputs, slope_row, 2 * width + j, d_candidate_slope)
            stop = start
            next_stop = stop if stop > first_node else level_start
            apply_training_affine(
                d_previous_states,
                d_gates[pending_count : pending_count + row_count],
                training_weights,
                d_previous_states,
                saved[max(0, next_stop - _BLOCK_NODE_COUNT) * vector_count : next_stop * vector_count],
            )
            for i in range(row_count):
                parent = tree.parent[start + i] & ring_mask
                for j in range(0, width, LANES):
                    add(d_states, parent, j, load(d_previous_states, i, j))
            pending_count += row_count
            if pending_count > BLOCK_ROWS - _BLOCK_NODE_COUNT:
                add_weight_gradient(d_matrix, previous_states, d_gates[:pending_count])
                pending_count = 0
    add_weight_gradient(d_matrix, previous_states, d_gates[:pending_count])
    return depth


def _update_window(window: int, depth: int, max_length: int) -> int:
    """Return the next window, after gradients reached `depth` steps in histories of up to `max_length`.

    It shrinks by at most its margin, since a small batch may have no long history with a gradient.
    """
    if depth < max_length:  # otherwise the batch does not show where a gradient vanishes
        window = max_length if window == _UNLIMITED_WINDOW else window
        window -= window // 8
    return max(window, depth + depth // 8 + 1)


def _select_directions(arrays: dict[str, np.ndarray], name: str) -> list[AffineWeights]:
    return list(map(AffineWeights, arrays[name], arrays[f"{name}_bias"]))


class NumbaRecurrentEncoder:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.width = workspace.weights["hidden"].shape[1]
        self._input_weights = _select_directions(workspace.weights, "input")
        self._hidden_weights = _select_directions(workspace.weights, "hidden")
        self._d_input_weights = _select_directions(workspace.gradients, "input")
        self._d_hidden_weights = _select_directions(workspace.gradients, "hidden")
        self._windows = [_UNLIMITED_WINDOW] * 2

    def _get_scratch(self, patient_count: int) -> RecurrentScratch:
        return RecurrentScratch(
            previous_states=self.workspace.get_buffer("previous_states", BLOCK_ROWS, self.width),
            gates=self.workspace.get_buffer("gates", BLOCK_ROWS, _GATE_COUNT * self.width),
            ring=self.workspace.get_zeroed_buffer("ring", 1 << (2 * patient_count).bit_length(), self.width),
        )

    def forward(self, batch: StreamBatch, *, is_training: bool) -> np.ndarray:
        """Return both directions' final states, [patient, 2 * unit]."""
        workspace = self.workspace
        patient_order = np.argsort(batch.offsets[:-1] - batch.offsets[1:], kind="stable")
        final_states = workspace.get_zeroed_buffer("final_states", 2, len(patient_order), self.width)
        self._activations = []
        for direction in range(2):
            window = self._windows[direction] if is_training else _UNLIMITED_WINDOW
            tree = _build_tree(batch, patient_order, bool(direction), window)
            input_weights = self._input_weights[direction]
            inputs = workspace.get_buffer("inputs", len(batch.table), _GATE_COUNT * self.width)
            if is_training:
                matrix = prepare_weights(input_weights.matrix)
                apply_training_affine(inputs, batch.table[:-1], matrix, input_weights.bias, inputs[:0])
            else:
                apply_affine(inputs, batch.table[:-1], *input_weights)
            multiply_matrices(inputs[-1:], batch.table[-1:], input_weights.matrix)  # the slope has no bias
            saved_row_count = len(tree.parent) * self.width // LANES if is_training else 0
            saved = workspace.get_buffer(f"saved {direction}", saved_row_count, _SAVED_COUNT * LANES)
            scratch = self._get_scratch(len(patient_order))
            _run_recurrence(tree, inputs, self._hidden_weights[direction], final_states[direction], saved, scratch)
            self._activations.append((tree, saved))
        return np.concatenate(final_states, 1)

    def backward(self, batch: StreamBatch, d_summary: np.ndarray, d_table: np.ndarray) -> None:
        workspace = self.workspace
        gradients = workspace.gradients
        width = self.width
        for direction, (tree, saved) in enumerate(self._activations):
            d_inputs = workspace.get_zeroed_buffer("inputs", len(d_table), _GATE_COUNT * width)
            depth = _backpropagate_recurrence(
                tree,
                np.ascontiguousarray(d_summary[:, direction * width : (direction + 1) * width]),
                workspace.copy_transposed(self._hidden_weights[direction].matrix),
                saved,
                d_inputs,
                self._d_hidden_weights[direction],
                self._get_scratch(len(d_summary)),
                workspace.get_buffer("d_previous_states", _BLOCK_NODE_COUNT, width),
            )
            self._windows[direction] = _update_window(self._windows[direction], depth, int(tree.lengths.max()))
            add_rows(self._d_input_weights[direction].bias, d_inputs[:-1])
            add_weight_gradient(self._d_input_weights[direction].matrix, batch.table, d_inputs)
            transposed_matrix = workspace.copy_transposed(self._input_weights[direction].matrix)
            apply_affine(d_table, d_inputs, transposed_matrix, d_table)
        # The reset and update gates sum their input and hidden biases, which therefore have equal gradients.
        gradients["hidden_bias"][..., : 2 * width] = gradients["input_bias"][..., : 2 * width]
