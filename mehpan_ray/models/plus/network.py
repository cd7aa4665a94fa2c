"""The network component of the blend. It learns how a code's effect depends on its timing and on other codes.

- A history is aggregated to one item for each code, with features of its dates, count, kinds and supply.
- An item's vector is the sum of the embeddings of its code, family, class and table, times a gate.
- The gate is a function of the item's features, and of a layer over each of its events' features. It is nonnegative,
  so the embedding holds the sign of a code's effect, and the gate can suppress it.
- Vectors are pooled by their sum, which preserves the burden of disease, and by their mean, which preserves its mix.

The names of parameters and buffers are the keys of the saved weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mehpan_ray.models.plus.kernels.events import EVENT_FEATURE_COUNT
from mehpan_ray.models.plus.kernels.items import COUNT, ITEM_FEATURE_COUNT, Items, get_item_patients
from mehpan_ray.models.plus.kernels.pooling import GatedSums, PoolingBatch
from mehpan_ray.models.plus.terms import EncodedBatch
from mehpan_ray.training.loss import BINARY_INDEX, OutputLayout

EVENT_UNIT_COUNT = 32
_HIDDEN_SIZE = 32
_MIN_FEATURE_STD = 0.15


@dataclass(frozen=True, kw_only=True)
class PlusNetworkConfig:
    term_count: int
    output_layout: OutputLayout
    embedding_size: int = 16

    def to_json(self) -> dict[str, int]:
        return {"terms": self.term_count, "years": self.output_layout.year_count, "width": self.embedding_size}

    @classmethod
    def from_json(cls, content: Mapping[str, Any], outcome_count: int) -> "PlusNetworkConfig":
        layout = OutputLayout(outcome_count=outcome_count, year_count=content["years"])
        return cls(term_count=content["terms"], output_layout=layout, embedding_size=content["width"])


def build_standardization_matrix(mean: Tensor, scale: Tensor) -> Tensor:
    """Return the matrix that centers and scales row vectors whose first feature is the constant 1."""
    matrix = torch.diag(1 / scale)
    matrix[0] -= mean / scale
    return matrix


def _build_risk_mask(layout: OutputLayout) -> Tensor:
    """Return 1 for each class or onset output that stands for an outcome, and 0 for the other outputs."""
    mask = torch.zeros(layout.size)
    mask[layout.outcome_slice] = 1
    mask[layout.onset_slice].view(layout.year_count, layout.onset_state_count)[:, 1 : layout.death_state] = 1
    return mask


class Gate(nn.Module):
    item_scales: Tensor
    event_scales: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.to_units = nn.Parameter(0.25 * torch.randn(EVENT_FEATURE_COUNT, EVENT_UNIT_COUNT))
        self.from_units = nn.Parameter(0.1 * torch.randn(EVENT_UNIT_COUNT, size))
        bias = torch.ones(1, size)
        self.from_features = nn.Parameter(torch.cat([bias, 0.1 * torch.randn(ITEM_FEATURE_COUNT - 1, size)]))
        self.register_buffer("item_scales", torch.eye(ITEM_FEATURE_COUNT))
        self.register_buffer("event_scales", torch.eye(EVENT_FEATURE_COUNT))

    def fit_standardization(self, items: Items, event_features: np.ndarray) -> None:
        """`items` and `event_features` must be of training patients."""
        for matrix, features in ((self.item_scales, items.features), (self.event_scales, event_features)):
            if len(features):
                mean = features.mean(0, dtype=np.float64)
                scale = 2 * features.std(0, dtype=np.float64).clip(_MIN_FEATURE_STD)
                mean[0] = 0
                scale[0] = 1
                matrix[:] = build_standardization_matrix(torch.from_numpy(mean), torch.from_numpy(scale))

    def compute_effective_weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return `to_units`, `from_units` and `from_features` with the standardization folded in."""
        return self.event_scales @ self.to_units, self.from_units, self.item_scales @ self.from_features


class PlusNetwork(nn.Module):
    def __init__(self, config: PlusNetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(0.02 * torch.randn(config.term_count, config.embedding_size))
        self.diagnosis_gate = Gate(config.embedding_size)
        self.medication_gate = Gate(config.embedding_size)
        pooled_size = len(self.gates) * (2 * config.embedding_size + 1)
        self.direct = nn.Linear(pooled_size, config.output_layout.size)
        self.hidden = nn.Sequential(
            nn.Linear(pooled_size, _HIDDEN_SIZE),
            nn.SiLU(),
            nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
            nn.SiLU(),
            nn.Linear(_HIDDEN_SIZE, config.output_layout.size, bias=False),
        )
        # The binary logit is added to these outputs, so that every head's loss trains it.
        self.risk_mask = _build_risk_mask(config.output_layout)

    @property
    def gates(self) -> tuple[Gate, Gate]:
        return self.diagnosis_gate, self.medication_gate

    @torch.no_grad()
    def initialize_bias(self, base_logits: Tensor) -> None:
        self.direct.bias[:] = base_logits - base_logits[BINARY_INDEX] * self.risk_mask

    def forward(self, batch: EncodedBatch) -> Tensor:
        """Return [patient, output], in the order of `config.output_layout`."""
        pooled = []
        for items, terms, event_features, gate in zip(*batch, self.gates, strict=True):
            item_counts = np.diff(items.offsets)
            pooling_batch = PoolingBatch(
                item_patient=get_item_patients(items),
                terms=terms.take(items.code, 0),
                item_features=items.features,
                damping=1 / np.sqrt(np.expm1(items.features[:, COUNT])),
                event_item=items.event_item,
                event_features=event_features,
            )
            sums = GatedSums.apply(pooling_batch, len(item_counts), self.embedding, *gate.compute_effective_weights())
            smoothed_counts = torch.from_numpy(item_counts).float()[:, None] + 4
            pooled += [sums, sums * (16 / smoothed_counts), (smoothed_counts / 24).log()]
        features = torch.cat(pooled, 1)
        outputs = self.direct(features) + self.hidden(features)
        return torch.addcmul(outputs, outputs[:, BINARY_INDEX : BINARY_INDEX + 1], self.risk_mask)
