import inspect
import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn

from mehpan_ray import Parameter, UserError, check_model_spec, from_torch
from mehpan_ray.data.packed import Events, Fold, Histories, Outcomes
from mehpan_ray.data.schema import EventTable, Schema
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.models.adapters.pytorch_fit import BatchBuilder
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.predictor import Predictor

PATIENT_COUNT = 400
CODE_COUNT = 12
TABLES = tuple(EventTable(name=name, kinds=("unknown", "other")) for name in ("diagnoses", "medications", "procedures"))
ROWS = np.arange(PATIENT_COUNT)
FOLD = Fold(train=ROWS[:257], validation=ROWS[257:320], test=ROWS[320:], weight=np.ones(PATIENT_COUNT, np.float32))


def build_events(lengths, code):
    return Events(
        offsets=np.append(0, np.cumsum(lengths)),
        code=np.array(code, np.int32),
        kind=(np.arange(len(code)) % 2).astype(np.uint8),
        days=np.arange(len(code), 0, -1, dtype=np.int32),
        duration=np.full(len(code), 1.5, np.float32),
        vocabulary=np.array([f"C{index:02}" for index in range(CODE_COUNT)]),
    )


def generate_study(outcome_count=2, *, is_label_random=False):
    """A patient's one diagnosis is their label. The medications are noise, and some patients have none."""
    rng = np.random.default_rng(0)
    label = rng.integers(outcome_count + 1, size=PATIENT_COUNT)
    lengths = rng.integers(6, size=PATIENT_COUNT)
    histories = Histories(
        diagnoses=build_events([1] * PATIENT_COUNT, label),
        medications=build_events(lengths, rng.integers(CODE_COUNT, size=lengths.sum())),
    )
    label = rng.permutation(label) if is_label_random else label
    outcomes = Outcomes(
        label=label.astype(np.int8),
        follow_up_days=np.where(label > 0, 100, 730).astype(np.int32),
        schema=Schema(outcomes=tuple(f"outcome_{index}" for index in range(outcome_count)), horizon_days=730),
    )
    return histories, outcomes, FOLD


@pytest.fixture(scope="module")
def example_spec():
    """The spec that the example in the docstring of `from_torch` defines."""
    documentation = inspect.getdoc(from_torch)
    namespace = {}
    exec(
        textwrap.dedent(documentation[documentation.index("    import torch") : documentation.index("Args:")]),
        namespace,
    )
    return namespace["POOLING"]


class StatefulModule(nn.Module):
    """Has dropout, running statistics, a lazy layer, an infinite buffer, and frozen, unused and tied weights."""

    def __init__(self, sizes, width=8):
        super().__init__()
        self.embedding = nn.Embedding(sizes["medications"].token_count, width, padding_idx=0)
        self.tied_embedding = self.embedding
        self.frozen = nn.Parameter(torch.ones(width), requires_grad=False)
        self.unused = nn.Linear(2, 2)
        self.layers = nn.Sequential(nn.LazyLinear(width), nn.BatchNorm1d(width), nn.Dropout(0.3))
        self.register_buffer("lower_bound", torch.tensor(-torch.inf))

    def forward(self, tables):
        total = self.embedding(tables["medications"].token).sum(1) * self.frozen
        return self.layers(total).maximum(self.lower_bound)


class FunctionModule(nn.Module):
    def __init__(self, compute_features):
        super().__init__()
        self.compute_features = compute_features

    def forward(self, tables):
        return self.compute_features(tables["medications"])


STATEFUL_SPEC = from_torch(StatefulModule, name="stateful", inputs=["medications"])


@pytest.mark.parametrize("outcome_count", [1, 3, 8])
def test_example_learns_each_outcome_and_its_onset_year(example_spec, outcome_count):
    histories, outcomes, fold = generate_study(outcome_count)
    parameters = {"learning_rate": 0.05, "batch_size": 32, "max_epochs": 5, "onset_weight": 1, "pooling": "mean"}
    predictor = fit_model(example_spec, parameters, histories, outcomes, fold, seed=0).predictor
    scores = predictor.predict(histories, fold.test)
    for label, name in enumerate(outcomes.schema.outcomes, 1):
        assert roc_auc_score(outcomes.label[fold.test] == label, scores[f"p_{name}"]) > 0.99
    assert np.abs(scores["risk_year_1"] - outcomes.is_case[fold.test]).mean() < 0.1
    assert predictor.scorer.network.module.pooling == "mean"


def test_specs_satisfy_the_model_contract(example_spec):
    for spec in (example_spec, STATEFUL_SPEC):
        check_model_spec(spec, {"max_epochs": 2})


def test_build_batch_pads_each_table_on_the_right():
    histories = Histories(diagnoses=build_events([2, 0, 1], [3, 4, 5]), medications=build_events([0, 0, 0], []))
    batch = BatchBuilder(histories, Vocabulary.fit(histories, np.array([0]))).build_batch(np.array([2, 1, 0]))
    assert {name: column.tolist() for name, column in batch["diagnoses"]._asdict().items()} == {
        "token": [[0, 0], [0, 0], [1, 2]],
        "kind": [[0, 0], [0, 0], [0, 1]],
        "days": [[1, 0], [0, 0], [3, 2]],
        "duration": [[1.5, 0], [0, 0], [1.5, 1.5]],
        "mask": [[True, False], [False, False], [True, True]],
        "length": [1, 0, 2],
    }
    assert batch["medications"].mask.tolist() == [[False]] * 3


def test_module_receives_the_tables_of_inputs_with_their_sizes():
    histories, outcomes, fold = generate_study()
    histories = Histories(**histories.events_by_table, procedures=histories["diagnoses"])
    outcomes = replace(outcomes, schema=replace(outcomes.schema, tables=TABLES))
    received_sizes = []

    def build_module(sizes):
        received_sizes.append(sizes)
        return StatefulModule(sizes)

    spec = from_torch(build_module, name="two_tables", inputs=["procedures", "medications"])
    fit_model(spec, {"max_epochs": 1}, histories, outcomes, fold, seed=0)
    assert received_sizes == [{"procedures": (4, 2), "medications": (CODE_COUNT + 1, 2)}]


def test_saved_model_has_the_weights_and_buffers_of_the_best_epoch():
    histories, outcomes, fold = generate_study(is_label_random=True)
    result = fit_model(STATEFUL_SPEC, {"learning_rate": 0.1, "max_epochs": 12}, histories, outcomes, fold, seed=0)
    assert np.argmin(result.curve) < len(result.curve) - 1
    files = result.predictor.to_files()
    assert safetensors.torch.load(files["weights.safetensors"])["module.layers.1.running_mean"].any()
    loaded = Predictor.from_files(files, {"stateful": STATEFUL_SPEC})
    logit = loaded.scorer.compute_scores(histories, loaded.vocabulary, fold.validation, 1).logit
    actual = log_loss(outcomes.is_case[fold.validation], 1 / (1 + np.exp(-logit)))
    assert actual == pytest.approx(min(result.curve), abs=1e-6)


def test_fit_depends_only_on_the_seed():
    study = generate_study()
    initial_state = torch.get_rng_state()
    curves = [fit_model(STATEFUL_SPEC, {"max_epochs": 2}, *study, seed=seed).curve for seed in (0, 0, 1)]
    assert curves[0] == curves[1]
    assert curves[0] != curves[2]
    assert torch.equal(torch.get_rng_state(), initial_state)


def test_should_continue_prunes_the_fit(example_spec):
    result = fit_model(example_spec, {}, *generate_study(), seed=0, should_continue=lambda curve: len(curve) < 2)
    assert result.pruned
    assert len(result.curve) == 2


def test_training_parameter_is_overridden_and_not_passed_to_the_module():
    spec = from_torch(StatefulModule, name="short", parameters={"max_epochs": Parameter(2, 1, 5)})
    assert len(fit_model(spec, {}, *generate_study(), seed=0).curve) == 2


@pytest.mark.parametrize(
    ("compute_features", "message"),
    [
        (lambda events: events.duration.sum(1), r"returned torch.float32 \[9\]"),
        (lambda events: events.length[:, None], r"returned torch.int64 \[9, 1\]"),
        (lambda events: (events.duration, events.days), "returned tuple"),
        (lambda events: events.duration.mean(1, keepdim=True), "depend on the rest of the batch"),
        (lambda events: events.duration, "depend on the rest of the batch"),
        (lambda events: (events.duration.sum(1) / events.length)[:, None], "length in a table can be 0"),
    ],
)
def test_fit_rejects_invalid_features(compute_features, message):
    spec = from_torch(lambda sizes: FunctionModule(compute_features), name="invalid")
    with pytest.raises(UserError, match=message):
        fit_model(spec, {}, *generate_study(), seed=0)


@pytest.mark.parametrize(
    ("build_module", "options", "message"),
    [
        (nn.Linear(1, 1), {}, "got an instance of Linear"),
        (StatefulModule, {"parameters": {"depth": Parameter(1)}}, "unexpected keyword argument 'depth'"),
        (lambda sizes, width: None, {}, "missing a required argument: 'width'"),
        (StatefulModule, {"parameters": {"width": 8}}, "must map names to Parameter objects"),
        (StatefulModule, {"inputs": "diagnoses"}, "input names; got 'diagnoses'"),
    ],
)
def test_from_torch_rejects_invalid_arguments(build_module, options, message):
    with pytest.raises(UserError, match=message):
        from_torch(build_module, name="invalid", **options)


@pytest.mark.parametrize(
    ("build_module", "parameters", "message"),
    [
        (lambda sizes: StatefulModule(sizes, width=9), {}, "size mismatch"),
        (StatefulModule, {"width": Parameter(8)}, r"its parameters are \['width'\]"),
    ],
)
def test_load_rejects_a_changed_module(build_module, parameters, message):
    files = fit_model(STATEFUL_SPEC, {"max_epochs": 1}, *generate_study(), seed=0).predictor.to_files()
    changed_spec = from_torch(build_module, name="stateful", parameters=parameters, inputs=["medications"])
    with pytest.raises(UserError, match=f"differs from the one that was fitted: {message}"):
        Predictor.from_files(files, {"stateful": changed_spec})


def test_from_torch_imports_no_heavy_library():
    script = (
        "import sys; from mehpan_ray import from_torch; from_torch(lambda sizes: None, name='light'); "
        "print(*{'torch', 'numba', 'scipy', 'ray', 'duckdb'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
