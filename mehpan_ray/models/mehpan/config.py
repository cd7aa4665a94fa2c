"""The architecture and sizes of a network, and their stored form."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from mehpan_ray.training.loss import OutputLayout


class Architecture(Enum):
    """Each value is a model's name."""

    RECURRENT = "r_mehpan"
    CONVOLUTIONAL_SUM = "c_mehpan_sum"
    CONVOLUTIONAL_WEIGHTED = "c_mehpan_weighted"
    CONVOLUTIONAL_LAST = "c_mehpan_last"


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    architecture: Architecture
    diagnosis_token_count: int  # the known codes, and token 0 for all others
    medication_token_count: int
    output_layout: OutputLayout
    embedding_size: int
    gru_width: int = 0
    conv_layers: int = 0
    kernel_size: int = 0
    dropout: float = 0.0

    @property
    def is_recurrent(self) -> bool:
        return self.architecture is Architecture.RECURRENT

    def to_json(self) -> dict[str, Any]:
        """The number of outcomes is not included: it is stored in the model's schema."""
        return {
            "model": self.architecture.value,
            "diagnosis_tokens": self.diagnosis_token_count,
            "medication_tokens": self.medication_token_count,
            "embedding_size": self.embedding_size,
            "gru_width": self.gru_width,
            "conv_layers": self.conv_layers,
            "kernel_size": self.kernel_size,
            "dropout": self.dropout,
            "years": self.output_layout.year_count,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any], outcome_count: int) -> "NetworkConfig":
        return cls(
            architecture=Architecture(content["model"]),
            diagnosis_token_count=content["diagnosis_tokens"],
            medication_token_count=content["medication_tokens"],
            output_layout=OutputLayout(outcome_count, content["years"]),
            embedding_size=content["embedding_size"],
            gru_width=content["gru_width"],
            conv_layers=content["conv_layers"],
            kernel_size=content["kernel_size"],
            dropout=content["dropout"],
        )
