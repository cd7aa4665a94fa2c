"""The network's gated sum over each patient's items, forward and backward."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mehpan_ray.kernels.matmul import BLOCK_ROWS, add_outer_products, apply_affine, multiply_matrices
from mehpan_ray.kernels.simd import LANES, add, compile_inline, compile_kernel, load, sigmoid, softplus, store, zeros

_SILU_BETA = 4.0
_SOFTPLUS_BETA = 2.0


class PoolingBatch(NamedTuple):
    item_patient: np.ndarray  # [item]
    terms: np.ndarray  # [item, level]
    item_features: np.ndarray  # [item, ITEM_FEATURE_COUNT]
    damping: np.ndarray  # [item]: multiplies the sum over its events
    event_item: np.ndarray  # [event]
    event_features: np.ndarray  # [event, EVENT_FEATURE_COUNT]


class _Weights(NamedTuple):
    """The weights, or their gradients."""

    embedding: np.ndarray
    to_units: np.ndarray
    from_units: np.ndarray
    from_features: np.ndarray


class _Activations(NamedTuple):
    derivatives: np.ndarray  # [event, unit], of each damped unit by its pre-activation
    units: np.ndarray  # [item, unit]
    gate: np.ndarray  # [item, width], before softplus


@compile_inline
def _sum_embeddings(embedding: np.ndarray, terms: np.ndarray, item: int, j: int) -> Any:
    vector = zeros()
    for level in range(terms.shape[1]):
        vector += load(embedding, terms[item, level], j)
    return vector


@compile_kernel
def _run_forward(batch: PoolingBatch, weights: _Weights, sums: np.ndarray) -> _Activations:
    item_patient, terms, item_features, damping, event_item, event_features = batch
    embedding, to_units, from_units, from_features = weights
    derivatives = np.empty((len(event_features), len(from_units)), np.float32)
    units = np.zeros((len(item_features), len(from_units)), np.float32)
    gate = np.empty((len(item_features), sums.shape[1]), np.float32)
    for start in range(0, len(event_features), BLOCK_ROWS):
        multiply_matrices(derivatives[start : start + BLOCK_ROWS], event_features[start : start + BLOCK_ROWS], to_units)
        for t in range(start, min(start + BLOCK_ROWS, len(event_features))):
            for j in range(0, units.shape[1], LANES):
                value = load(derivatives, t, j)
                activation = sigmoid(value * _SILU_BETA)
                damped = activation * damping[event_item[t]]
                add(units, event_item[t], j, value * damped)
                store(derivatives, t, j, damped + damped * value * (1.0 - activation) * _SILU_BETA)
    for start in range(0, len(item_features), BLOCK_ROWS):
        block = gate[start : start + BLOCK_ROWS]
        multiply_matrices(block, item_features[start : start + BLOCK_ROWS], from_features)
        apply_affine(block, units[start : start + BLOCK_ROWS], from_units, block)
        for i in range(start, start + len(block)):
            for j in range(0, sums.shape[1], LANES):
                vector = _sum_embeddings(embedding, terms, i, j)
                add(sums, item_patient[i], j, vector * softplus(load(gate, i, j), _SOFTPLUS_BETA))
    return _Activations(derivatives, units, gate)


@compile_kernel
def _run_backward(
    batch: PoolingBatch, weights: _Weights, activations: _Activations, d_sums: np.ndarray, gradients: _Weights
) -> None:
    """Add to `gradients`. Each array of `activations` is overwritten by a gradient."""
    item_patient, terms, item_features, _, event_item, event_features = batch
    derivatives, units, gate = activations
    d_embedding, d_to_units, d_from_units, d_from_features = gradients
    embedding = weights.embedding
    from_units_transposed = weights.from_units.T.copy()
    for start in range(0, len(item_features), BLOCK_ROWS):
        block = gate[start : start + BLOCK_ROWS]
        for i in range(start, start + len(block)):
            for j in range(0, d_sums.shape[1], LANES):
                d_sum = load(d_sums, item_patient[i], j)
                value = load(gate, i, j)
                d_vector = d_sum * softplus(value, _SOFTPLUS_BETA)
                for level in range(terms.shape[1]):
                    add(d_embedding, terms[i, level], j, d_vector)
                store(gate, i, j, d_sum * _sum_embeddings(embedding, terms, i, j) * sigmoid(value * _SOFTPLUS_BETA))
        add_outer_products(d_from_features, item_features[start : start + BLOCK_ROWS], block)
        add_outer_products(d_from_units, units[start : start + BLOCK_ROWS], block)
        multiply_matrices(units[start : start + BLOCK_ROWS], block, from_units_transposed)
    for start in range(0, len(event_features), BLOCK_ROWS):
        for t in range(start, min(start + BLOCK_ROWS, len(event_features))):
            for j in range(0, units.shape[1], LANES):
                store(derivatives, t, j, load(derivatives, t, j) * load(units, event_item[t], j))
        add_outer_products(
            d_to_units, event_features[start : start + BLOCK_ROWS], derivatives[start : start + BLOCK_ROWS]
        )


class GatedSums(torch.autograd.Function):
    """Each patient's sum of `embedding[terms].sum(1) * softplus(item_features @ from_features + units @ from_units)`.

    An item's units are the damped sum of `silu(event_features @ to_units)`. The embedding's gradient is large, so it
    is accumulated directly in `embedding.grad`.
    """

    @staticmethod
    def forward(context: Any, batch: PoolingBatch, patient_count: int, *weights: Tensor) -> Tensor:
        arrays = _Weights(*(weight.detach().numpy() for weight in weights))
        sums = torch.zeros(patient_count, arrays.embedding.shape[1])
        context.weights = weights
        context.arguments = batch, arrays, _run_forward(batch, arrays, sums.numpy())
        return sums

    @staticmethod
    def backward(context: Any, *d_sums: Tensor) -> tuple[Tensor | None, ...]:
        embedding, *gate_weights = context.weights
        if embedding.grad is None:
            embedding.grad = torch.zeros_like(embedding)
        gradients = [torch.zeros_like(weight) for weight in gate_weights]
        arrays = _Weights(*(gradient.numpy() for gradient in (embedding.grad, *gradients)))
        _run_backward(*context.arguments, d_sums[0].contiguous().numpy(), arrays)
        return None, None, None, *gradients
