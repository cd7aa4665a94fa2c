"""The targets, the loss and the scores, against hand-computed cases."""

import numpy as np
import pytest
import torch
from scipy.special import log_expit, log_softmax

from mehpan_ray.data.packed import Outcomes
from mehpan_ray.data.schema import Schema
from mehpan_ray.training.config import TrainingConfig
from mehpan_ray.training.loss import OutputLayout, Targets, compute_loss_sum, convert_outputs_to_scores


def build_targets(outcome_count, weight=(1, 1, 1, 1, 0)):
    """An onset on the last day of year 1, one in year 2, a death, a full follow-up, and censoring within year 2."""
    schema = Schema(outcomes=tuple(f"outcome_{index}" for index in range(outcome_count)), horizon_days=730)
    outcomes = Outcomes(
        label=np.array([1, outcome_count, 0, 0, schema.censored_label], np.int8),
        follow_up_days=np.array([365, 366, 100, 730, 438], np.int32),
        schema=schema,
    )
    return Targets.from_outcomes(outcomes, np.array(weight, np.float32), OutputLayout(outcome_count, 2))


@pytest.mark.parametrize("outcome_count", [1, 2, 3, 8])
def test_targets_give_each_year_a_state_and_an_exposure(outcome_count):
    targets = build_targets(outcome_count)
    assert targets.label.tolist() == [1, outcome_count, 0, 0, 0]
    assert targets.state.tolist() == [[1, 0], [0, outcome_count], [outcome_count + 1, 0], [0, 0], [0, 0]]
    np.testing.assert_allclose(targets.exposure, [[1, 0], [1, 1], [1, 0], [1, 1], [1, 0.2]], rtol=1e-6)


def test_compute_base_logits_is_finite_for_an_outcome_without_cases():
    odds = build_targets(3).compute_base_logits(OutputLayout(3, 2)).exp()
    np.testing.assert_allclose(odds[:5], np.array([3.5, 2.5, 1.5, 0.5, 1.5]) / 2.5, rtol=1e-6)
    np.testing.assert_allclose(odds[5:10], np.array([3.5, 1.5, 0.5, 0.5, 1.5]) / 3.5, rtol=1e-6)


@pytest.mark.parametrize("outcome_count", [1, 3, 8])
def test_compute_loss_sum_is_the_weighted_negative_log_likelihood(outcome_count):
    targets = build_targets(outcome_count, weight=(1, 2, 0.5, 1, 0))
    groups = np.random.default_rng(0).normal(size=(5, 3, outcome_count + 2)).astype(np.float32)
    expected = 0.0
    for (first_group, *years), label, weight, states, exposures in zip(
        groups, *(column.tolist() for column in targets), strict=True
    ):
        expected -= 2 * weight * log_expit(first_group[0] if label else -first_group[0])
        expected -= 3 * weight * log_softmax(first_group[1:])[label]
        for logits, state, exposure in zip(years, states, exposures, strict=True):
            expected -= 5 * exposure * log_softmax(logits)[state]
    config = TrainingConfig(
        binary_weight=2,
        multiclass_weight=3,
        onset_weight=5,
        learning_rate=1,
        weight_decay=0,
        batch_size=5,
        patient_count=5,
    )
    actual = compute_loss_sum(torch.from_numpy(groups).flatten(1), targets, config, OutputLayout(outcome_count, 2))
    assert float(actual) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("class_odds", "hazards"),
    [
        ([1, 2], [[0.7, 0.2, 0.1], [0.5, 0.4, 0.1]]),
        ([1, 2, 3, 4], [[0.7, 0.1, 0.05, 0.05, 0.1], [0.5, 0.2, 0.1, 0.1, 0.1]]),
    ],
)
def test_convert_outputs_to_scores_treats_death_as_a_competing_risk(class_odds, hazards):
    outputs = torch.tensor([[5, *class_odds, *hazards[0], *hazards[1]]]).log()
    scores = convert_outputs_to_scores(outputs, OutputLayout(len(class_odds) - 1, 2))
    np.testing.assert_allclose(np.exp(scores.logit), [5], rtol=1e-6)
    np.testing.assert_allclose(np.exp(scores.outcome_logits), [class_odds[1:]], rtol=1e-6)
    np.testing.assert_allclose(scores.yearly_risks, [[0.2, 0.2 + 0.7 * 0.4]], rtol=1e-6)
