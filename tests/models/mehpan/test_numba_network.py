from dataclasses import replace

import numpy as np
import pytest
import torch

from mehpan_ray.data.packed import Histories
from mehpan_ray.models.mehpan.numba_kernels.network import NumbaNetwork, build_stream_sources
from mehpan_ray.models.mehpan.spec import CONVOLUTIONAL_NETWORKS
from tests.models.cohorts import (
    IDENTITY_TOKENS,
    PATIENT_COUNT,
    build_padded_batch,
    build_random_network,
    generate_events,
    make_edge_case_histories,
)

ARCHITECTURES = [
    *(
        ("r_mehpan", {"embedding_size": size, "gru_width": width, "outcome_count": outcome_count, "year_count": 2})
        for size, width, outcome_count in [(1, 1, 2), (7, 19, 1), (32, 16, 3), (70, 81, 8)]
    ),
    *(
        (model, {"embedding_size": size, "conv_layers": layer_count, "kernel_size": kernel_size})
        for model in CONVOLUTIONAL_NETWORKS
        for size, layer_count, kernel_size in [(1, 1, 1), (16, 2, 3), (21, 3, 4), (67, 2, 5)]
    ),
    *(("c_mehpan_sum", {"embedding_size": 9, "conv_layers": 2, "kernel_size": size}) for size in (1, 2, 6)),
]
ONE_ARCHITECTURE_PER_MODEL = [ARCHITECTURES[1], *ARCHITECTURES[5:16:4]]


def assert_networks_match(network, numba_network, histories, rows):
    network.zero_grad()
    numba_network.gradients[:] = 0
    expected = network(*build_padded_batch(histories, rows))
    sources = build_stream_sources(histories, IDENTITY_TOKENS)
    actual = numba_network.forward(sources, rows, is_training=True)
    d_outputs = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1))
    expected.backward(d_outputs)
    numba_network.backward(d_outputs.numpy())
    scored = numba_network.compute_outputs(sources, rows)
    torch.testing.assert_close(scored, expected, rtol=1e-4, atol=2e-5)
    config = network.config
    precision = 2e-3 if config.is_recurrent or config.embedding_size > 32 else 1e-4  # truncated, or quantized
    torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=precision, atol=precision / 5)
    gradient_vector = torch.from_numpy(numba_network.layout.to_parameter_vector(numba_network.gradients))
    gradients = gradient_vector.split([weight.numel() for weight in network.parameters()])
    for (name, weight), gradient in zip(network.named_parameters(), gradients, strict=True):
        tolerance = precision * float(weight.grad.abs().max()) + 1e-6
        np.testing.assert_allclose(gradient, weight.grad.ravel(), rtol=0, atol=tolerance, err_msg=name)
    assert gradient_vector.any()
    assert not numba_network.gradients[numba_network.layout.source_indices == 0].any()


@pytest.mark.parametrize(("model", "sizes"), ARCHITECTURES, ids=str)
def test_numba_network_matches_plain_outputs_and_gradients(model, sizes):
    network = build_random_network(model, **sizes)
    numba_network = NumbaNetwork(network)
    histories = make_edge_case_histories()
    for rows in (np.arange(PATIENT_COUNT), np.array([0]), np.array([1]), np.array([4, 0, 2, 2, 9])):
        assert_networks_match(network, numba_network, histories, rows)


@pytest.mark.parametrize(("model", "sizes"), ONE_ARCHITECTURE_PER_MODEL, ids=str)
def test_numba_network_handles_one_kind_and_no_medications(model, sizes):
    rng = np.random.default_rng(0)
    histories = Histories(
        diagnoses=generate_events(rng.integers(20, size=30), rng, kind_count=1),
        medications=replace(generate_events([0] * 30, rng), vocabulary=np.array([], str)),
    )
    network = build_random_network(model, **sizes)
    assert_networks_match(network, NumbaNetwork(network), histories, np.arange(30))


def test_training_window_follows_the_memory_of_the_gru():
    rng = np.random.default_rng(0)
    histories = Histories(**{name: generate_events([2] * 4 + [200] * 4, rng) for name in ("diagnoses", "medications")})
    short_rows, long_rows = np.arange(8).reshape(2, 4)
    network = build_random_network("r_mehpan", embedding_size=8, gru_width=8)
    numba_network = NumbaNetwork(network)
    windows = numba_network.streams[0].encoder._windows
    sources = build_stream_sources(histories, IDENTITY_TOKENS)
    for rows in [short_rows, long_rows] * 25:
        assert_networks_match(network, numba_network, histories, rows)
    assert 10 < max(windows) < 50

    outputs = numba_network.forward(sources, np.array([0, 4]), is_training=True)
    numba_network.backward(np.ones_like(outputs) * np.float32([[1], [0]]))  # the long history is censored
    assert_networks_match(network, numba_network, histories, long_rows)

    for gru in network.streams[0].encoder.directions:
        gru.bias_hh_l0.data[8:16] += 4  # the update gate then retains about 50 steps
    numba_network.weights[:] = NumbaNetwork(network).weights
    for _ in range(25):
        numba_network.backward(np.ones_like(numba_network.forward(sources, long_rows, is_training=True)))
    assert min(windows) > 200
    assert_networks_match(network, numba_network, histories, long_rows)


@pytest.mark.parametrize(("model", "sizes"), ONE_ARCHITECTURE_PER_MODEL, ids=str)
def test_compute_outputs_is_independent_of_the_batch(model, sizes):
    network = NumbaNetwork(build_random_network(model, **sizes))
    sources = build_stream_sources(make_edge_case_histories(), IDENTITY_TOKENS)
    expected = torch.cat([network.compute_outputs(sources, np.array([row])) for row in range(PATIENT_COUNT)])
    torch.testing.assert_close(network.compute_outputs(sources, np.arange(PATIENT_COUNT)), expected, rtol=0, atol=1e-6)
