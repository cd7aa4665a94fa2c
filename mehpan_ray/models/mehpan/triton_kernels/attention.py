"""Attention over one sequence for each program, with an online softmax. The backward pass recomputes the scores."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mehpan_ray.models.mehpan.network import MASKED_SCORE
from mehpan_ray.models.mehpan.triton_kernels.common import (
    MIN_FEATURE_COUNT,
    accumulate_gradient,
    address_matrix,
    address_rows,
    address_vector,
    define_kernel,
    load_span,
    tanh,
)

_BLOCK_SIZE = tl.constexpr(MIN_FEATURE_COUNT)  # summary features per iteration, so one kernel fits any GRU width
_MASKED_SCORE = tl.constexpr(MASKED_SCORE)


class AttentionWeights(NamedTuple):
    query: Tensor  # [stream, summary feature, feature]
    query_bias: Tensor
    attention: Tensor  # [stream, input feature, output feature]
    attention_bias: Tensor
    score: Tensor


class AttentionBuffers(NamedTuple):
    """Each is [stream, slot, ...]."""

    summaries: Tensor
    queries: Tensor
    contexts: Tensor
    log_normalizers: Tensor
    d_summaries: Tensor
    d_contexts: Tensor


@triton.jit
def _load_scorer(weights, stream, SIZE: tl.constexpr):
    return (
        tl.load(address_matrix(weights.attention, stream, SIZE, SIZE)),
        tl.load(address_vector(weights.attention_bias, stream, SIZE)),
        tl.load(address_vector(weights.score, stream, SIZE)),
    )


@triton.jit
def _compute_scores(keys, mask, matrix, bias, score_weight):
    hidden = tanh(tl.dot(keys, matrix) + bias)
    return hidden, tl.where(mask, tl.sum(hidden * score_weight, 1), _MASKED_SCORE)


@define_kernel
def compute_contexts(
    weights, buffers, events, spans,
    block_count: tl.int32, capacity: tl.int32, SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    slot, stream, batch_size = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    sequence = stream * batch_size + slot
    _, length, offset = load_span(spans, stream // 2, slot, batch_size)
    products = tl.zeros((_BLOCK_SIZE, SIZE), tl.float32)
    for block in range(block_count):
        summary = tl.load(address_vector(buffers.summaries, sequence * block_count + block, _BLOCK_SIZE))
        products += summary[:, None] * tl.load(
            address_matrix(weights.query, stream * block_count + block, _BLOCK_SIZE, SIZE)
        )
    query = 1 + tl.sum(products, 0) + tl.load(address_vector(weights.query_bias, stream, SIZE))
    matrix, bias, score_weight = _load_scorer(weights, stream, SIZE)
    max_score = tl.full((), _MASKED_SCORE, tl.float32)
    normalizer = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, SIZE), tl.float32)
    for start in range(0, length, ROWS):
        time = start + tl.arange(0, ROWS)
        mask = time < length
        keys = tl.load(address_rows(events, stream, capacity, offset + time, SIZE), mask[:, None], 0.0) * query
        scores = _compute_scores(keys, mask, matrix, bias, score_weight)[1]
        new_max_score = tl.maximum(max_score, tl.max(scores, 0))
        rescale = tl.exp(max_score - new_max_score)
        exponentials = tl.exp(scores - new_max_score)
        normalizer = normalizer * rescale + exponentials
        total = total * rescale + exponentials[:, None] * keys
        max_score = new_max_score
    denominator = tl.where(length > 0, tl.sum(normalizer, 0), 1.0)
    tl.store(address_vector(buffers.queries, sequence, SIZE), query)
    tl.store(address_vector(buffers.contexts, sequence, SIZE), tl.sum(total, 0) / denominator)
    tl.store(buffers.log_normalizers + sequence, max_score + tl.log(denominator))


@define_kernel
def backpropagate_contexts(
    weights, gradients, buffers, events, d_events, spans,
    block_count: tl.int32, capacity: tl.int32, SIZE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    slot, stream, batch_size = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    sequence = stream * batch_size + slot
    _, length, offset = load_span(spans, stream // 2, slot, batch_size)
    matrix, bias, score_weight = _load_scorer(weights, stream, SIZE)
    query = tl.load(address_vector(buffers.queries, sequence, SIZE))
    d_context = tl.load(address_vector(buffers.d_contexts, sequence, SIZE))
    mean_d_probability = tl.sum(d_context * tl.load(address_vector(buffers.contexts, sequence, SIZE)), 0)
    log_normalizer = tl.load(buffers.log_normalizers + sequence)
    d_matrix = tl.zeros((SIZE, SIZE), tl.float32)
    d_bias_terms = tl.zeros((ROWS, SIZE), tl.float32)
    d_score_weight_terms = tl.zeros((ROWS, SIZE), tl.float32)
    d_query_terms = tl.zeros((ROWS, SIZE), tl.float32)
    for start in range(0, length, ROWS):
        time = start + tl.arange(0, ROWS)
        mask = time < length
        tile = tl.load(address_rows(events, stream, capacity, offset + time, SIZE), mask[:, None], 0.0)
        keys = tile * query
        hidden, scores = _compute_scores(keys, mask, matrix, bias, score_weight)
        probability = tl.exp(scores - log_normalizer)[:, None]
        d_scores = probability * (tl.sum(keys * d_context, 1) - mean_d_probability)[:, None]
        d_hidden = d_scores * score_weight * (1 - hidden * hidden)
        d_keys = probability * d_context + tl.dot(d_hidden, tl.trans(matrix))
        tl.store(address_rows(d_events, stream, capacity, offset + time, SIZE), d_keys * query, mask[:, None])
        d_matrix += tl.dot(tl.trans(keys), d_hidden)
        d_bias_terms += d_hidden
        d_score_weight_terms += d_scores * hidden
        d_query_terms += d_keys * tile
    d_query = tl.sum(d_query_terms, 0)
    accumulate_gradient(address_matrix(gradients.attention, stream, SIZE, SIZE), d_matrix)
    accumulate_gradient(address_vector(gradients.attention_bias, stream, SIZE), tl.sum(d_bias_terms, 0))
    accumulate_gradient(address_vector(gradients.score, stream, SIZE), tl.sum(d_score_weight_terms, 0))
    accumulate_gradient(address_vector(gradients.query_bias, stream, SIZE), d_query)
    for block in range(block_count):
        weight_block = stream * block_count + block
        summary_block = sequence * block_count + block
        summary = tl.load(address_vector(buffers.summaries, summary_block, _BLOCK_SIZE))
        d_summary = tl.sum(tl.load(address_matrix(weights.query, weight_block, _BLOCK_SIZE, SIZE)) * d_query, 1)
        tl.store(address_vector(buffers.d_summaries, summary_block, _BLOCK_SIZE), d_summary)
        accumulate_gradient(
            address_matrix(gradients.query, weight_block, _BLOCK_SIZE, SIZE), summary[:, None] * d_query
        )
