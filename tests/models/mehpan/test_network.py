import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from mehpan_ray.models.mehpan.network import SUM_SCALE
from mehpan_ray.models.mehpan.spec import CONVOLUTIONAL_NETWORKS
from tests.models.cohorts import build_padded_batch, build_random_network, make_edge_case_histories

SIZES = {"embedding_size": 5, "gru_width": 3, "conv_layers": 2, "kernel_size": 3}


@pytest.mark.parametrize("model", ["r_mehpan", *CONVOLUTIONAL_NETWORKS])
def test_network_ignores_padding(model):
    network = build_random_network(model, **SIZES)
    histories = make_edge_case_histories()
    rows = np.arange(8)
    expected = torch.cat([network(*build_padded_batch(histories, rows[i : i + 1])) for i in rows])
    torch.testing.assert_close(network(*build_padded_batch(histories, rows, step_counts=(150, 64))), expected)


def test_recurrent_encoder_matches_bidirectional_gru():
    encoder = build_random_network("r_mehpan", **SIZES).streams[0].encoder
    reference = torch.nn.GRU(5, 3, bidirectional=True)
    forward_weights, reverse_weights = (gru.state_dict() for gru in encoder.directions)
    reference.load_state_dict(forward_weights | {f"{name}_reverse": weight for name, weight in reverse_weights.items()})
    events = torch.randn(3, 9, 5)
    length = torch.tensor([9, 4, 1])
    final_states = reference(pack_padded_sequence(events, length, batch_first=True))[1]
    torch.testing.assert_close(encoder(events, length), torch.cat(list(final_states), 1))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("c_mehpan_sum", SUM_SCALE * np.array([1, 1, 1, 1, 0])),
        ("c_mehpan_weighted", SUM_SCALE * np.array([0.25, 0.5, 0.75, 1, 0])),
        ("c_mehpan_last", [0, 0, 0, 1, 0]),
    ],
)
def test_compute_step_weights_implements_each_reduction(model, expected):
    weights = build_random_network(model, **SIZES).streams[0].encoder.compute_step_weights(torch.tensor([4, 0]), 5)
    np.testing.assert_allclose(weights, [expected, [0] * 5])
