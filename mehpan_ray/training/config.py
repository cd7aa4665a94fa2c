"""The optimizer settings of all networks: AdamW, with clipping, a penalty on code embeddings, and a moving average.

Most codes carry no risk, and Adam takes full steps on the noisy gradients of rare ones. A log penalty on the norm of
each code's embedding drives those to zero, and has little effect on embeddings with a large norm.
"""

from dataclasses import dataclass

import torch

LOG_PENALTY_SCALE = 0.3  # the embedding norm at which the penalty's gradient is half of its maximum
NORM_EPSILON = 1e-6  # added to a squared norm, so that the penalty is differentiable at zero


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    binary_weight: float
    multiclass_weight: float
    onset_weight: float
    learning_rate: float
    weight_decay: float
    batch_size: int
    patient_count: int
    code_penalty: float = 0.0

    @property
    def loss_scale(self) -> float:
        """The sum of the loss weights. Clipping and the penalty scale with it, so only the weights' ratios matter."""
        return self.binary_weight + self.multiclass_weight + self.onset_weight

    @property
    def gradient_clip_value(self) -> float:
        """The element-wise clipping threshold. Unclipped GRU gradients overflow float32 on long sequences."""
        return self.loss_scale / 2

    @property
    def penalty_strength(self) -> float:
        """Proportional to the standard error of a code's gradient, 1 / sqrt(`patient_count`)."""
        return self.loss_scale * self.code_penalty / self.patient_count**0.5

    def get_ema_rate(self, step: int) -> float:
        """Return 1 - decay at `step`, counted from 1, for the moving average of the weights, which is scored."""
        return min(1.0, max(2 * self.batch_size / self.patient_count, 4 / (step + 3)))

    @torch.no_grad()
    def add_penalty_gradients(self, code_embeddings: list[torch.Tensor]) -> None:
        """The PyTorch equivalent of `kernels.adamw.add_penalty_gradient`."""
        for embedding in code_embeddings:
            assert embedding.grad is not None
            norm = (embedding.square().sum(1, keepdim=True) + NORM_EPSILON).sqrt()
            embedding.grad.addcmul_(
                embedding, self.penalty_strength * LOG_PENALTY_SCALE / (norm * (norm + LOG_PENALTY_SCALE))
            )

    @torch.no_grad()
    def clip_gradients(self, network: torch.nn.Module) -> None:
        """Clip to `gradient_clip_value`, and replace NaN with 0."""
        for weight in network.parameters():
            if weight.grad is not None:
                weight.grad.nan_to_num_()
        torch.nn.utils.clip_grad_value_(network.parameters(), self.gradient_clip_value, foreach=True)
