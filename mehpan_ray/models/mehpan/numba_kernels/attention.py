"""Attention, forward and backward. A patient's equal events (refills, or visits of one kind) are scored once."""

from typing import NamedTuple

import numpy as np

from mehpan_ray.kernels.matmul import (
    BLOCK_ROWS,
    add_outer_products,
    add_rows,
    apply_affine,
    multiply_matrices,
    transpose_matrix,
)
from mehpan_ray.kernels.quantized import add_weight_gradient, apply_training_affine, prepare_weights
from mehpan_ray.kernels.simd import LANES, add, compile_kernel, load, store, sum_lanes, tanh, zeros
from mehpan_ray.models.mehpan.numba_kernels.workspace import StreamBatch, Workspace, load_event


class EventGroups(NamedTuple):
    """A group is some events of one patient with equal token and duration."""

    offsets: np.ndarray  # [patient + 1]
    patient: np.ndarray  # [group]
    token: np.ndarray
    duration: np.ndarray
    event_count: np.ndarray
    group_of_event: np.ndarray  # [event]


class ScoringWeights(NamedTuple):
    """The weights of `tanh(key @ matrix + bias) @ score`, or their gradients."""

    matrix: np.ndarray
    bias: np.ndarray
    score: np.ndarray


class AttentionActivations(NamedTuple):
    query: np.ndarray  # [patient, unit]
    hidden: np.ndarray  # [group, unit]
    probability: np.ndarray  # [group]: the sum of its events' attention weights
    context: np.ndarray  # [patient, unit]


@compile_kernel
def _group_events(batch: StreamBatch) -> EventGroups:
    max_group_count = len(batch.token)
    offsets = np.zeros_like(batch.offsets)
    patient = np.empty(max_group_count, np.int32)
    token = np.empty(max_group_count, np.int32)
    duration = np.empty(max_group_count, np.float32)
    event_count = np.zeros(max_group_count, np.int32)
    group_of_event = np.empty(max_group_count, np.int32)
    last_group_of_token = np.full(len(batch.table), -1, np.int32)
    count = 0
    for row in range(len(offsets) - 1):
        for t in range(batch.offsets[row], batch.offsets[row + 1]):
            group = last_group_of_token[batch.token[t]]
            if group < offsets[row] or duration[group] != batch.duration[t]:
                group = last_group_of_token[batch.token[t]] = count
                patient[group] = row
                token[group] = batch.token[t]
                duration[group] = batch.duration[t]
                count += 1
            event_count[group] += 1
            group_of_event[t] = group
        offsets[row + 1] = count
    return EventGroups(offsets, patient[:count], token[:count], duration[:count], event_count[:count], group_of_event)


@compile_kernel
def _compute_keys(keys: np.ndarray, groups: EventGroups, start: int, table: np.ndarray, query: np.ndarray) -> None:
    """Fill `keys` for the groups from `start` on."""
    for i in range(len(keys)):
        patient = groups.patient[start + i]
        token = groups.token[start + i]
        duration = groups.duration[start + i]
        for j in range(0, keys.shape[1], LANES):
            store(keys, i, j, load_event(table, token, duration, j) * load(query, patient, j))


@compile_kernel
def _compute_contexts(
    groups: EventGroups, table: np.ndarray, weights: ScoringWeights, activations: AttentionActivations, keys: np.ndarray
) -> None:
    """Fill `activations` from its `query`. Its `context` must be zeroed. `keys` is scratch space of BLOCK rows."""
    matrix, bias, score = weights
    query, hidden, probability, context = activations
    width = table.shape[1]
    for start in range(0, len(probability), BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, len(probability) - start)
        _compute_keys(keys[:row_count], groups, start, table, query)
        apply_affine(hidden[start:], keys[:row_count], matrix, bias)
        for group in range(start, start + row_count):
            total = zeros()
            for j in range(0, width, LANES):
                value = tanh(load(hidden, group, j))
                store(hidden, group, j, value)
                total += value * load(score, 0, j)
            probability[group] = sum_lanes(total)  # a logit, until the softmax below
    for patient in range(len(context)):
        patient_groups = range(groups.offsets[patient], groups.offsets[patient + 1])
        max_logit = np.float32(-np.inf)
        normalizer = np.float32(0)
        for group in patient_groups:
            max_logit = max(max_logit, probability[group])
        for group in patient_groups:
            probability[group] = np.float32(groups.event_count[group]) * np.exp(probability[group] - max_logit)
            normalizer += probability[group]
        for group in patient_groups:
            probability[group] /= normalizer
            weight = probability[group]
            token = groups.token[group]
            duration = groups.duration[group]
            for j in range(0, width, LANES):
                add(context, patient, j, weight * load_event(table, token, duration, j) * load(query, patient, j))


@compile_kernel
def _backpropagate_contexts(
    groups: EventGroups,
    table: np.ndarray,
    transposed_weights: ScoringWeights,
    activations: AttentionActivations,
    d_context: np.ndarray,
    d_table: np.ndarray,
    d_query: np.ndarray,
    d_weights: ScoringWeights,
    scratch: np.ndarray,
) -> None:
    """Add to `d_table`, `d_query` and `d_weights`. `scratch` is [2, BLOCK, unit]."""
    transposed_matrix, _, score = transposed_weights
    query, hidden, probability, context = activations
    d_matrix, d_bias, d_score = d_weights
    training_weights, zero_bias = prepare_weights(transposed_matrix), np.zeros_like(d_bias)
    keys = scratch[0]
    d_hidden = scratch[1]
    width = table.shape[1]
    for start in range(0, len(probability), BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, len(probability) - start)
        _compute_keys(keys[:row_count], groups, start, table, query)
        for i in range(row_count):
            patient = groups.patient[start + i]
            total = zeros()
            for j in range(0, width, LANES):
                total += load(d_context, patient, j) * (load(keys, i, j) - load(context, patient, j))
            d_logit = probability[start + i] * sum_lanes(total)
            for j in range(0, width, LANES):
                value = load(hidden, start + i, j)
                d_value = d_logit * load(score, 0, j) * (1.0 - value * value)
                store(d_hidden, i, j, d_value)
                add(d_bias, 0, j, d_value)
                add(d_score, 0, j, d_logit * value)
        add_weight_gradient(d_matrix, keys, d_hidden[:row_count])
        # `keys` receives their gradient.
        apply_training_affine(
            keys, d_hidden[:row_count], training_weights, zero_bias, hidden[start + row_count :][:BLOCK_ROWS]
        )
        for i in range(row_count):
            patient = groups.patient[start + i]
            token = groups.token[start + i]
            duration = groups.duration[start + i]
            weight = probability[start + i]
            for j in range(0, width, LANES):
                d_key = load(keys, i, j) + weight * load(d_context, patient, j)
                d_event = d_key * load(query, patient, j)
                add(d_query, patient, j, d_key * load_event(table, token, duration, j))
                add(d_table, token, j, d_event)
                add(d_table, len(table) - 1, j, duration * d_event)


def _select_scoring_weights(arrays: dict[str, np.ndarray]) -> ScoringWeights:
    return ScoringWeights(arrays["attention"], arrays["attention_bias"], arrays["score"])


class NumbaAttention:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.width = len(workspace.weights["attention"])
        self._weights = _select_scoring_weights(workspace.weights)
        self._d_weights = _select_scoring_weights(workspace.gradients)
        self._transposed_weights = self._weights._replace(
            matrix=workspace.get_buffer("transposed_attention", self.width, self.width)
        )
        self._scratch = workspace.get_buffer("attention_scratch", 2, BLOCK_ROWS, self.width)

    def forward(self, batch: StreamBatch, summary: np.ndarray) -> np.ndarray:
        """Return the contexts, [patient, unit]."""
        workspace = self.workspace
        self._summary = summary
        self._groups = _group_events(batch)
        group_count = len(self._groups.token)
        self._activations = AttentionActivations(
            query=workspace.get_buffer("query", len(summary), self.width),
            hidden=workspace.get_buffer("attention_hidden", group_count, self.width),
            probability=workspace.get_buffer("probability", group_count),
            context=workspace.get_zeroed_buffer("context", len(summary), self.width),
        )
        apply_affine(self._activations.query, summary, workspace.weights["query"], workspace.weights["query_bias"] + 1)
        _compute_contexts(self._groups, batch.table, self._weights, self._activations, self._scratch[0])
        return self._activations.context

    def backward(self, batch: StreamBatch, d_context: np.ndarray, d_table: np.ndarray) -> np.ndarray:
        """Add to `d_table` and to the weights' gradients, and return the gradient of the summary."""
        workspace = self.workspace
        d_query = workspace.get_zeroed_buffer("d_query", *d_context.shape)
        transpose_matrix(self._transposed_weights.matrix, self._weights.matrix)
        _backpropagate_contexts(
            self._groups,
            batch.table,
            self._transposed_weights,
            self._activations,
            d_context,
            d_table,
            d_query,
            self._d_weights,
            self._scratch,
        )
        add_outer_products(workspace.gradients["query"], self._summary, d_query)
        add_rows(workspace.gradients["query_bias"], d_query)
        d_summary = workspace.get_buffer("d_summary", *self._summary.shape)
        multiply_matrices(d_summary, d_query, workspace.copy_transposed(workspace.weights["query"]))
        return d_summary

    def get_event_weights(self) -> np.ndarray:
        """Return each event's attention weight in the last forward pass."""
        return (self._activations.probability / self._groups.event_count)[self._groups.group_of_event]
