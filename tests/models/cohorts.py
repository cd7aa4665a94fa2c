"""Small synthetic inputs with edge-case lengths: no event, one event, and more than a kernel's block."""

import numpy as np
import torch
from scipy import sparse
from scipy.special import expit

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.features.padding import DeviceInputs
from mehpan_ray.models.mehpan.config import Architecture, NetworkConfig
from mehpan_ray.models.mehpan.network import Network
from mehpan_ray.training.cross_fitting import TrainingData
from mehpan_ray.training.loss import OutputLayout

CODE_COUNT = 23
PATIENT_COUNT = 40
IDENTITY_TOKENS = [np.arange(CODE_COUNT, dtype=np.int32)] * 2


def generate_events(lengths, rng, *, kind_count=5):
    event_count = sum(lengths)
    return Events(
        offsets=np.append(0, np.cumsum(lengths)).astype(np.int64),
        code=rng.integers(CODE_COUNT, size=event_count, dtype=np.int32),
        kind=np.minimum(rng.geometric(0.6, event_count) - 1, kind_count - 1).astype(np.uint8),
        days=np.concatenate([np.sort(rng.integers(900, size=length, dtype=np.int32))[::-1] for length in lengths]),
        duration=rng.choice([0, 1, 2.5, 6], event_count).astype(np.float32),
        vocabulary=np.array([f"C{code:02}" for code in range(CODE_COUNT)]),
    )


def generate_training_data(column_count=25):
    """The first four columns raise the risk. Every tenth row is empty."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.6, (1500, column_count)).astype(np.float32)
    counts[::10] = 0
    is_case = rng.random(1500) < expit(counts[:, :4].sum(1) - 3)
    groups, is_score = np.zeros(column_count, int), np.zeros(column_count, bool)
    return TrainingData(sparse.csr_array(counts), is_case, rng.uniform(1, 2, 1500), groups, is_score)


def make_edge_case_histories():
    rng = np.random.default_rng(0)
    return Histories(
        diagnoses=generate_events([0, 1, 0, 2, 130, *rng.integers(12, size=PATIENT_COUNT - 5)], rng),
        medications=generate_events([0, 1, 7, 0, 3, *rng.integers(30, size=PATIENT_COUNT - 5)], rng),
    )


def build_random_network(model, *, outcome_count=2, year_count=0, **sizes):
    """No weight is zero, so that every gradient is tested."""
    torch.manual_seed(0)
    config = NetworkConfig(
        architecture=Architecture(model),
        diagnosis_token_count=CODE_COUNT,
        medication_token_count=CODE_COUNT,
        output_layout=OutputLayout(outcome_count, year_count),
        **sizes,
    )
    network = Network(config)
    with torch.no_grad():
        for name, weight in network.streams.named_parameters():
            if "encoder" not in name:
                weight.normal_(0, 0.1 if "slope" in name else 0.3)
    return network


def build_padded_batch(histories, rows, step_counts=None):
    inputs = DeviceInputs(histories, IDENTITY_TOKENS, torch.device("cpu"))
    return inputs.build_batch(torch.tensor(rows), step_counts or tuple(inputs.lengths[rows].max(0).clip(1)))
