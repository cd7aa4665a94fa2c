"""`check_model_spec` accepts every shipped model, and identifies the defect in each broken spec."""

import io
import itertools
import pickle
from dataclasses import dataclass

import joblib
import numpy as np
import pytest
import torch
from safetensors.numpy import save as save_safetensors

from mehpan_ray import ModelSpec, Parameter, Scores, TrainOutput, check_model_spec
from mehpan_ray.features.counts import count_features
from mehpan_ray.models.contract import ContractError
from mehpan_ray.models.pickle_detection import contains_pickle
from mehpan_ray.models.registry import SHIPPED_SPECS, get_model_spec

FAST_PARAMETERS = {"max_epochs": 3, "onset_weight": 0.3, "forest_trees": 10, "boost_rate": 0.3}


@pytest.mark.parametrize("spec", [*SHIPPED_SPECS.values(), get_model_spec("score_ours")], ids=lambda spec: spec.name)
def test_shipped_model_satisfies_contract(spec):
    parameters = {name: value for name, value in FAST_PARAMETERS.items() if name in spec.parameters}
    assert check_model_spec(spec, parameters) is None


@dataclass
class CentroidScorer:
    """A valid model: the projection on the difference between the mean counts of cases and of controls."""

    weights: np.ndarray
    outcome_count: int

    def compute_logit(self, histories, vocabulary, rows):
        return count_features(histories, vocabulary, rows, "plain") @ self.weights

    def compute_scores(self, histories, vocabulary, rows, thread_count):
        logit = self.compute_logit(histories, vocabulary, rows)
        return Scores(logit, np.zeros((len(rows), self.outcome_count)), np.empty((len(rows), 0)))

    def compute_attention(self, histories, vocabulary, rows):
        return None

    def save(self):
        return {}, {"weights": self.weights.tobytes()}


def build_spec(
    scorer_type=CentroidScorer,
    select_rows=lambda inputs: inputs.train_rows,
    change_weights=lambda weights, inputs: weights,
    change_output=lambda output: output,
    **fields,
):
    def fit(inputs):
        rows = select_rows(inputs)
        vocabulary = inputs.fit_vocabulary(inputs.train_rows)
        counts = count_features(inputs.histories, vocabulary, rows, "plain").toarray().astype(np.float64)
        is_case = inputs.outcomes.is_case[rows]
        weights = change_weights(counts[is_case].mean(0) - counts[~is_case].mean(0), inputs)
        scorer = scorer_type(weights, len(inputs.outcomes.schema.outcomes))
        logit = scorer.compute_logit(inputs.histories, vocabulary, inputs.validation_rows)
        loss = inputs.compute_validation_loss(logit)
        return change_output(TrainOutput(scorer, vocabulary, logit, [loss + 1, loss], len(rows)))

    def load(saved):
        return scorer_type(np.frombuffer(saved.files["weights"]), len(saved.schema.outcomes))

    return ModelSpec(**{"name": "centroid", "title": "Centroid", "fit": fit, "load": load} | fields)


class PicklingScorer(CentroidScorer):
    def save(self):
        return {}, {"weights": self.weights.tobytes(), "extra": pickle.dumps(self.weights)}


class RoundingScorer(CentroidScorer):
    def save(self):
        return {}, {"weights": self.weights.round(1).tobytes()}


class PathTraversalScorer(CentroidScorer):
    def save(self):
        return {}, {"../weights": self.weights.tobytes()}


class TwoOutcomeScorer(CentroidScorer):
    def __init__(self, weights, outcome_count):
        super().__init__(weights, 2)


class BatchCenteringScorer(CentroidScorer):
    def compute_logit(self, histories, vocabulary, rows):
        logit = super().compute_logit(histories, vocabulary, rows)
        return logit - logit.mean()


class CodeIndexScorer(CentroidScorer):
    def compute_logit(self, histories, vocabulary, rows):
        events = histories["diagnoses"]
        totals = np.diff(np.append(0, np.cumsum(events.code == 0))[events.offsets])
        return totals[rows].astype(np.float64)


class EmptyTableScorer(CentroidScorer):
    def compute_logit(self, histories, vocabulary, rows):
        return super().compute_logit(histories, vocabulary, rows) + 0 * histories["diagnoses"].days.max()


class WrongAttentionScorer(CentroidScorer):
    def compute_attention(self, histories, vocabulary, rows):
        return [np.ones(1) for _ in histories.tables]


class DecreasingRiskScorer(CentroidScorer):
    def compute_scores(self, histories, vocabulary, rows, thread_count):
        scores = super().compute_scores(histories, vocabulary, rows, thread_count)
        return scores._replace(yearly_risks=np.tile([0.2, 0.1], (len(rows), 1)))


def modify_labels(weights, inputs):
    inputs.outcomes.label[0] = 0


call_counter = itertools.count()
BROKEN_SPECS = {
    "unseeded": (
        build_spec(change_weights=lambda weights, inputs: weights + 1e-9 * next(call_counter)),
        "reproducibility",
        "same seed",
    ),
    "thread_dependent": (
        build_spec(change_weights=lambda weights, inputs: weights * inputs.get_thread_count()),
        "reproducibility",
        "thread count",
    ),
    "leaking": (
        build_spec(select_rows=lambda inputs: np.arange(len(inputs.histories))),
        "reproducibility",
        "only the test patients changed",
    ),
    "inverted": (build_spec(change_weights=lambda weights, inputs: -weights), "direction", "higher risk"),
    "optimistic": (build_spec(change_output=lambda output: output._replace(score=0.1)), "score", "0.10000"),
    "wrong_length": (
        build_spec(change_output=lambda output: output._replace(validation_logit=np.zeros(3))),
        "fit",
        "one value for each of FitInputs.validation_rows",
    ),
    "mutating": (build_spec(change_weights=modify_labels), "fit", "read-only"),
    "decreasing_risk": (build_spec(DecreasingRiskScorer), "fit", "cumulative"),
    "pickling": (build_spec(PicklingScorer), "saving", "'extra' contains a pickle"),
    "lossy": (build_spec(RoundingScorer), "saving", "scores differently"),
    "bad_file_name": (build_spec(PathTraversalScorer), "saving", "cannot save a file named '../weights'"),
    "two_outcomes": (build_spec(TwoOutcomeScorer), "8 outcomes, some with no case", "add up"),
    "batch_dependent": (build_spec(BatchCenteringScorer), "row independence", "other rows"),
    "code_indices": (build_spec(CodeIndexScorer), "unknown codes", "map_tokens"),
    "empty_table": (build_spec(EmptyTableScorer), "empty histories", "raised ValueError"),
    "wrong_attention": (build_spec(WrongAttentionScorer), "explanations", "one weight for each event"),
    "not_pruning": (build_spec(can_prune=True, parameters={"batch_size": Parameter(8)}), "pruning", "should_continue"),
    "no_memory": (build_spec(estimate_bytes=lambda *_: 0), "declaration", "estimate_bytes"),
    "shipped_name": (build_spec(name="svm"), "declaration", "shipped model"),
}


@pytest.mark.parametrize("inputs", [None, ("medications",)])
def test_check_model_spec_accepts_valid_spec(inputs):
    assert check_model_spec(build_spec(inputs=inputs)) is None


@pytest.mark.parametrize(("spec", "check", "message"), BROKEN_SPECS.values(), ids=BROKEN_SPECS)
def test_check_model_spec_reports_defect(spec, check, message):
    with pytest.raises(ContractError) as error:
        check_model_spec(spec)
    assert message in error.value.failures[check]
    assert f"- {check}: " in str(error.value)


def serialize(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda file: pickle.dump({"a": 1}, file, protocol=0), True),
        (lambda file: pickle.dump({"a": 1}, file), True),
        (lambda file: joblib.dump(np.arange(9), file), True),
        (lambda file: joblib.dump(np.arange(9), file, compress=3), True),
        (lambda file: torch.save(torch.ones(2), file), True),
        (lambda file: np.savez_compressed(file, a=np.array([{}])), True),
        (lambda file: np.savez_compressed(file, a=np.arange(9)), False),
        (lambda file: file.write(save_safetensors({"a": np.ones(2)})), False),
        (lambda file: file.write(b"\x80\x02\0\0\0\0\0\0{}"), False),  # safetensors with a header of 640 bytes
        (lambda file: file.write(b"tree\nversion=v4."), False),
        (lambda file: file.write(b""), False),
    ],
)
def test_contains_pickle_recognizes_formats(write, expected):
    assert contains_pickle(serialize(write)) is expected
