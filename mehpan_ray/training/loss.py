"""A network's outputs, their training targets and loss, and their conversion to scores."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, softmax
from torch import Tensor
from torch.nn import functional

from mehpan_ray.data.packed import Outcomes
from mehpan_ray.data.schema import DAYS_PER_YEAR, NONE
from mehpan_ray.training.config import TrainingConfig
from mehpan_ray.training.fit_inputs import Scores

BINARY_INDEX = 0  # of the output that is the logit of any outcome
_PSEUDOCOUNT = 0.5  # added to the count of each class and state, so that one with no patient has a finite logit


class OutputLayout(NamedTuple):
    """A network's outputs: the binary logit, one logit for each class, then one for each onset state of each year.

    The classes are none and each outcome. The onset states are no event, each outcome, and death.
    """

    outcome_count: int
    year_count: int

    @property
    def class_count(self) -> int:
        return self.outcome_count + 1

    @property
    def onset_state_count(self) -> int:
        return self.outcome_count + 2

    @property
    def death_state(self) -> int:
        return self.outcome_count + 1

    @property
    def size(self) -> int:
        return 1 + self.class_count + self.onset_state_count * self.year_count

    @property
    def class_slice(self) -> slice:
        return slice(1, 1 + self.class_count)

    @property
    def outcome_slice(self) -> slice:
        """The class logits without that of none."""
        return slice(2, 1 + self.class_count)

    @property
    def onset_slice(self) -> slice:
        return slice(1 + self.class_count, self.size)


class Targets(NamedTuple):
    label: Tensor  # int64 [patient]: the class; none for a censored patient, whose weight is 0
    weight: Tensor  # float32 [patient]
    state: Tensor  # int64 [patient, year]: the onset state
    exposure: Tensor  # float32 [patient, year]: the fraction of the year at risk, or 1 in the year of an event

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes, weight: np.ndarray, layout: OutputLayout) -> "Targets":
        label = np.where(outcomes.is_censored, NONE, outcomes.label).astype(np.int64)
        remaining_years = outcomes.follow_up_days[:, None] / DAYS_PER_YEAR - np.arange(layout.year_count)
        has_died = (outcomes.label == NONE) & (outcomes.follow_up_days < (outcomes.horizon_days or 0))
        final_state = np.where(has_died, layout.death_state, label)[:, None]
        state = np.where((remaining_years > 0) & (remaining_years <= 1), final_state, NONE)
        exposure = np.where(state != NONE, 1, remaining_years.clip(0, 1))
        return cls(torch.tensor(label), torch.tensor(weight), torch.tensor(state), torch.tensor(exposure).float())

    def select_rows(self, rows: Tensor) -> "Targets":
        return Targets(*(column[rows] for column in self))

    def compute_base_logits(self, layout: OutputLayout) -> Tensor:
        """Return the outputs that predict the base rates, which initialize the output bias."""
        class_totals = torch.bincount(self.label, self.weight, layout.class_count) + _PSEUDOCOUNT
        one_hot_states = functional.one_hot(self.state, layout.onset_state_count)
        state_totals = (one_hot_states * self.exposure[..., None]).sum(0) + _PSEUDOCOUNT
        odds = [
            class_totals[1:].sum(0, keepdim=True) / class_totals[NONE],
            class_totals / class_totals[NONE],
            (state_totals / state_totals[:, NONE, None]).ravel(),
        ]
        return torch.cat(odds).log()


def compute_loss_sum(outputs: Tensor, targets: Targets, config: TrainingConfig, layout: OutputLayout) -> Tensor:
    """Return the weighted binary, multiclass and onset losses, summed over the patients of `outputs`."""
    is_case = (targets.label != NONE).float()
    binary_loss = functional.binary_cross_entropy_with_logits(outputs[:, BINARY_INDEX], is_case, reduction="none")
    class_loss = functional.cross_entropy(outputs[:, layout.class_slice], targets.label, reduction="none")
    loss = torch.add(config.binary_weight * binary_loss, class_loss, alpha=config.multiclass_weight).dot(targets.weight)
    if layout.year_count:
        onset_logits = outputs[:, layout.onset_slice].reshape(-1, layout.onset_state_count)
        onset_loss = functional.cross_entropy(onset_logits, targets.state.ravel(), reduction="none")
        loss = loss + config.onset_weight * onset_loss.dot(targets.exposure.ravel())
    return loss


class OutputTargets(NamedTuple):
    """`compute_loss_sum` expressed by output: its gradient is `weights * (probabilities - values)`."""

    values: np.ndarray  # bool [patient, output]
    weights: np.ndarray  # float32 [patient, output]

    @classmethod
    def from_targets(cls, targets: Targets, config: TrainingConfig, layout: OutputLayout) -> "OutputTargets":
        label, weight, state, exposure = (column.numpy() for column in targets)
        states = np.arange(layout.onset_state_count)
        values = [
            (label != NONE)[:, None],
            label[:, None] == states[: layout.class_count],
            (state[..., None] == states).reshape(len(label), -1),
        ]
        weights = [
            config.binary_weight * weight[:, None],
            config.multiclass_weight * weight[:, None].repeat(layout.class_count, 1),
            config.onset_weight * exposure.repeat(layout.onset_state_count, 1),
        ]
        return cls(np.hstack(values), np.hstack(weights, dtype=np.float32))

    def compute_gradient(self, outputs: np.ndarray, rows: np.ndarray, layout: OutputLayout) -> np.ndarray:
        """Return the gradient of the loss of the patients `rows` with respect to their `outputs`."""
        probabilities = [expit(outputs[:, BINARY_INDEX, None]), softmax(outputs[:, layout.class_slice], 1)]
        if layout.year_count:
            onset_logits = outputs[:, layout.onset_slice].reshape(len(rows), layout.year_count, -1)
            probabilities.append(softmax(onset_logits, 2).reshape(len(rows), -1))
        return self.weights[rows] * (np.hstack(probabilities) - self.values[rows])


def convert_outputs_to_scores(outputs: Tensor, layout: OutputLayout) -> Scores:
    """The yearly risks are the cumulative incidence of any outcome, with death as a competing risk."""
    outputs = outputs.double()
    hazards = outputs[:, layout.onset_slice].unflatten(1, (layout.year_count, layout.onset_state_count)).softmax(2)
    survival_at_start = hazards[..., NONE].cumprod(1).roll(1, 1)
    survival_at_start[:, :1] = 1
    yearly_risks = (survival_at_start * hazards[..., 1 : layout.death_state].sum(2)).cumsum(1)
    return Scores(outputs[:, BINARY_INDEX].numpy(), outputs[:, layout.outcome_slice].numpy(), yearly_risks.numpy())
