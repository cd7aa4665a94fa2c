"""Whole fits with any number of outcomes."""

import json
from dataclasses import replace

import numpy as np
import pytest

from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.training.synthetic import generate_cohort


@pytest.mark.parametrize(
    ("model", "outcome_count", "observed_outcome_count"),
    [("c_mehpan_last", 1, 1), ("r_mehpan", 3, 3), ("c_mehpan_sum", 8, 6)],
)
def test_saved_network_predicts_each_outcome(model, outcome_count, observed_outcome_count):
    """A patient's diagnoses all have their label as the code. The last outcomes may have no case."""
    histories, outcomes, fold = generate_cohort([2] * 140, 730, outcome_count)
    label = (np.arange(140) % (observed_outcome_count + 1)).astype(np.int8)
    histories.events_by_table["diagnoses"] = replace(histories["diagnoses"], code=label.repeat(2).astype(np.int32))
    parameters = {"learning_rate": 0.02, "batch_size": 16, "max_epochs": 12, "onset_weight": 0.5}
    predictor = fit_model(model, parameters, histories, replace(outcomes, label=label), fold, seed=0).predictor
    scores = Predictor.from_files(predictor.to_files()).predict(histories)
    probabilities = np.array([1 - scores["probability"], *(scores[f"p_{name}"] for name in outcomes.schema.outcomes)])
    np.testing.assert_array_equal(probabilities.argmax(0), label)
    assert probabilities[observed_outcome_count + 1 :].max(initial=0) < 0.05
    np.testing.assert_array_equal(scores["risk_year_2"] > 0.5, label > 0)


def test_saved_settings_keep_the_released_keys():
    predictor = fit_model("r_mehpan", {"max_epochs": 1, "onset_weight": 1}, *generate_cohort([9] * 9), seed=0).predictor
    assert json.loads(predictor.to_files()["model.json"])["settings"] == {
        "model": "r_mehpan",
        "diagnosis_tokens": 8,
        "medication_tokens": 8,
        "embedding_size": 16,
        "gru_width": 16,
        "conv_layers": 0,
        "kernel_size": 0,
        "dropout": 0.1,
        "years": 1,
    }
