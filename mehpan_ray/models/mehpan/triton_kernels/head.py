"""The dense head, the gradient of the loss and the head's backward pass, in one kernel."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mehpan_ray.models.mehpan.network import STREAM_COUNT
from mehpan_ray.models.mehpan.triton_kernels.common import (
    SPAN_FIELD_COUNT,
    accumulate_gradient,
    address_matrix,
    address_rows,
    define_kernel,
)

HEAD_ROWS = 16
_STREAM_COUNT = tl.constexpr(STREAM_COUNT)


class HeadWeights(NamedTuple):
    """Matrices are [input, output]; `first` has one for each stream."""

    first: Tensor
    first_bias: Tensor
    second: Tensor
    second_bias: Tensor
    output: Tensor
    output_bias: Tensor


@triton.jit
def _apply_elu(values):
    return tl.where(values > 0, values, tl.exp(tl.minimum(values, 0.0)) - 1)


@triton.jit
def _compute_probabilities(
    logits, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, STATE_COUNT: tl.constexpr
):
    """Apply a sigmoid to column 0, and a softmax to the others among the first STATE_COUNT columns of each group."""
    columns = tl.arange(0, OUTPUTS)[None, :]
    is_binary = columns == 0
    is_masked = is_binary
    if STATE_COUNT < GROUP_SIZE:
        is_masked = is_binary | (columns % GROUP_SIZE >= STATE_COUNT)
    groups = tl.reshape(tl.where(is_masked, -float("inf"), logits), (ROWS, OUTPUTS // GROUP_SIZE, GROUP_SIZE))
    exponentials = tl.exp(groups - tl.max(groups, 2, keep_dims=True))
    softmax = tl.reshape(exponentials / tl.sum(exponentials, 2, keep_dims=True), (ROWS, OUTPUTS))
    return tl.where(is_binary, tl.sigmoid(logits), softmax)


@triton.jit
def _mix_bits(values):
    values = (values ^ (values >> 16)) * 0x85EBCA6B
    values = (values ^ (values >> 13)) * 0xC2B2AE35
    return values ^ (values >> 16)


@triton.jit
def _compute_dropout_factors(seed, dropout, stream, slots, feature_count, SIZE: tl.constexpr):
    """Return one stream's columns of `dropout.compute_dropout_factors`. `feature_count` is SIZE without padding."""
    counters = (slots[:, None] * _STREAM_COUNT + stream) * feature_count + tl.arange(0, SIZE)[None, :]
    uniform = (_mix_bits(_mix_bits(counters.to(tl.uint32)) + seed) >> 8).to(tl.float32) * 2.0**-24
    return tl.where(uniform >= dropout, 1 / (1 - dropout), 0.0)


@triton.jit
def _backpropagate_layer(matrices, d_matrices, index, inputs, d_outputs):
    """Accumulate the gradient of `matrices[index]`, and return that of `inputs`."""
    d_matrix = tl.dot(tl.trans(inputs), d_outputs)
    accumulate_gradient(address_matrix(d_matrices, index, d_matrix.shape[0], d_matrix.shape[1]), d_matrix)
    return tl.dot(d_outputs, tl.trans(tl.load(address_matrix(matrices, index, d_matrix.shape[0], d_matrix.shape[1]))))


@define_kernel
def run_head(
    weights, gradients, contexts, d_contexts, outputs, targets, target_weights, spans, dropout_seed, dropout,
    is_training: tl.int32, batch_size: tl.int32, feature_count: tl.int32,
    SIZE: tl.constexpr, OUTPUTS: tl.constexpr, GROUP_SIZE: tl.constexpr, STATE_COUNT: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Write the logits to `outputs`. If `is_training`, their gradient is `target_weights * (probability - targets)`."""
    slots = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    mask = (slots < batch_size)[:, None]
    features = tl.arange(0, SIZE)
    columns = tl.arange(0, OUTPUTS)
    seed = tl.load(dropout_seed).to(tl.uint32)
    first = tl.zeros((ROWS, SIZE), tl.float32)
    for stream in range(_STREAM_COUNT):
        context = tl.load(address_rows(contexts, stream, batch_size, slots, SIZE), mask, 0.0)
        context *= _compute_dropout_factors(seed, dropout, stream, slots, feature_count, SIZE)
        first += tl.dot(context, tl.load(address_matrix(weights.first, stream, SIZE, SIZE)))
    first = _apply_elu(first + tl.load(weights.first_bias + features))
    second = tl.dot(first, tl.load(address_matrix(weights.second, 0, SIZE, SIZE)))
    second = _apply_elu(second + tl.load(weights.second_bias + features))
    logits = tl.dot(second, tl.load(address_matrix(weights.output, 0, SIZE, OUTPUTS)))
    logits += tl.load(weights.output_bias + columns)
    tl.store(outputs + slots[:, None] * OUTPUTS + columns, logits, mask)
    if is_training:
        patients = tl.load(spans + slots[:, None] * SPAN_FIELD_COUNT + (SPAN_FIELD_COUNT - 1), mask, -1)
        indices = patients * OUTPUTS + columns
        is_patient = patients >= 0
        probabilities = _compute_probabilities(logits, ROWS, OUTPUTS, GROUP_SIZE, STATE_COUNT)
        errors = probabilities - tl.load(targets + indices, is_patient, 0.0)
        d_logits = tl.load(target_weights + indices, is_patient, 0.0) * errors
        d_second = _backpropagate_layer(weights.output, gradients.output, 0, second, d_logits)
        d_second *= tl.minimum(second + 1, 1.0)
        d_first = _backpropagate_layer(weights.second, gradients.second, 0, first, d_second)
        d_first *= tl.minimum(first + 1, 1.0)
        accumulate_gradient(gradients.output_bias + columns, tl.sum(d_logits, 0))
        accumulate_gradient(gradients.second_bias + features, tl.sum(d_second, 0))
        accumulate_gradient(gradients.first_bias + features, tl.sum(d_first, 0))
        for stream in range(_STREAM_COUNT):
            factors = _compute_dropout_factors(seed, dropout, stream, slots, feature_count, SIZE)
            context = tl.load(address_rows(contexts, stream, batch_size, slots, SIZE), mask, 0.0) * factors
            d_context = _backpropagate_layer(weights.first, gradients.first, stream, context, d_first) * factors
            tl.store(address_rows(d_contexts, stream, batch_size, slots, SIZE), d_context, mask)
