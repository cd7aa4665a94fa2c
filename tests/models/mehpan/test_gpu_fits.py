"""The plain PyTorch path for GPUs, which runs on the CPU too, and whole fits on a GPU where there is one."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from torch.utils._python_dispatch import TorchDispatchMode

from mehpan_ray.data.packed import Fold
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.features.padding import DeviceInputs, draw_bucket_order, round_step_counts, sort_into_buckets
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.mehpan.dropout import compute_dropout_factors
from mehpan_ray.models.mehpan.initialization import build_network
from mehpan_ray.models.mehpan.numba_trainer import NumbaTrainer
from mehpan_ray.models.mehpan.spec import PAPER_NETWORKS
from mehpan_ray.models.mehpan.torch_trainer import TorchTrainer
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.training.calibration import Calibration, find_best_threshold
from mehpan_ray.training.cuda import StepRunner, open_step_runner
from mehpan_ray.training.epochs import TrainingContext
from mehpan_ray.training.fit_inputs import DivergenceError, FitInputs
from tests.models.cohorts import IDENTITY_TOKENS, make_edge_case_histories

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def relabel_cases(outcomes, outcome_count):
    """Assign the cases to `outcome_count` outcomes in turn."""
    schema = replace(outcomes.schema, outcomes=tuple(f"outcome_{index}" for index in range(outcome_count)))
    case_labels = 1 + np.arange(len(outcomes.label)) % outcome_count
    label = np.select([outcomes.is_case, outcomes.is_censored], [case_labels, schema.censored_label])
    return replace(outcomes, label=label.astype(np.int8), schema=schema)


def build_trainer_inputs(cohort, fold, model, device="cpu", outcome_count=2):
    sizes = {"embedding_size": 8, "dropout": 0, "onset_weight": 0.5, "batch_size": 24}
    parameters = get_model_spec(model).complete_parameters(sizes | ({"gru_width": 6} if model == "r_mehpan" else {}))
    data = {"histories": cohort.histories, "outcomes": relabel_cases(cohort.outcomes, outcome_count), "fold": fold}
    inputs = FitInputs(model=model, parameters=parameters, device=device, **data)
    context = TrainingContext.from_inputs(inputs)
    return inputs, context, build_network(inputs, context)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("model", "outcome_count"), list(zip(PAPER_NETWORKS, (2, 1, 3, 8), strict=True)))
def test_torch_trainer_matches_numba_trainer(cohort, fold, model, outcome_count, device):
    """An epoch is one partial batch, so both take the same steps. A GPU replays a graph from the second step on."""
    inputs = build_trainer_inputs(cohort, fold, model, device, outcome_count)
    rows = np.arange(21)
    with open_step_runner(torch.device(device)) as runner:
        trainers = NumbaTrainer(*inputs), TorchTrainer(*inputs, runner)
        initial = trainers[0].compute_outputs(fold.test)
        for trainer in trainers:
            for _ in range(5):
                trainer.train_epoch(rows, np.random.default_rng(0))
        expected, actual = (trainer.compute_outputs(fold.test) for trainer in trainers)
    assert (expected - initial).abs().max() > 0.01
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 if device == "cpu" else 5e-3)


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__.split(".")[0])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("model", ["r_mehpan", "c_mehpan_weighted"])
def test_torch_trainer_step_does_not_synchronize(cohort, fold, model):
    trainer = TorchTrainer(*build_trainer_inputs(cohort, fold, model), StepRunner())
    with OperationRecorder() as recorder:
        trainer._run_step((256, 256))
    assert "_fused_adamw_" in recorder.names
    assert not recorder.names & {"_local_scalar_dense", "item", "nonzero", "masked_select", "_unique2", "lift_fresh"}


def test_device_inputs_uploads_once_and_pads_with_token_zero():
    histories = make_edge_case_histories()
    first, second = (DeviceInputs(histories, IDENTITY_TOKENS, torch.device("cpu")) for _ in range(2))
    assert first.cohort is second.cohort
    diagnoses, _ = first.build_batch(torch.tensor([3, 0]), (4, 1))
    assert diagnoses.token.tolist() == [[*histories["diagnoses"].code[1:3], 0, 0], [0, 0, 0, 0]]
    assert diagnoses.length.tolist() == [2, 0]


def test_sort_into_buckets_returns_a_permutation_with_little_padding():
    lengths = np.random.default_rng(0).lognormal([3.2, 4.1], 1, (12_800, 2)).clip(0, 256).astype(int)
    order = sort_into_buckets(lengths, 128)
    assert sorted(order) == list(range(12_800))
    assert 128 * lengths[order].reshape(100, 128, 2).max(1).sum() < 1.35 * lengths.sum()


def test_round_step_counts_returns_powers_of_two():
    assert round_step_counts(np.array([[0, 17], [0, 64]])) == (16, 64)
    assert round_step_counts(np.array([[65, 256]])) == (128, 256)


def test_draw_bucket_order_balances_consecutive_buckets():
    order = draw_bucket_order(100, np.random.default_rng(0))
    assert sorted(order) == list(range(100))
    assert np.abs(np.convolve(order, np.ones(5) / 5, "valid") - 49.5).max() < 15


def test_dropout_factors_are_independent_bernoulli_draws():
    factors = np.stack([compute_dropout_factors(seed, 0.25, 128, 64) for seed in range(40)])
    assert set(np.unique(factors)) == {0, np.float32(4 / 3)}
    dropped = factors == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.003)
    for axis in range(3):
        assert (dropped & np.roll(dropped, 1, axis)).mean() == pytest.approx(0.25**2, abs=0.002)


def test_calibration_and_threshold_come_from_the_scorer_not_the_gpu(cohort, fold, monkeypatch):
    compute_outputs = TorchTrainer.compute_outputs
    monkeypatch.setattr(
        TorchTrainer, "compute_outputs", lambda *arguments: compute_outputs(*arguments).bfloat16().float()
    )
    parameters = {"embedding_size": 65, "conv_layers": 1, "kernel_size": 1, "max_epochs": 1}
    device = "cuda" if torch.cuda.is_available() else "cpu:0"  # any name but "cpu" selects the GPU path
    predictor = fit_model(
        "c_mehpan_last", parameters, cohort.histories, cohort.outcomes, fold, seed=0, device=device
    ).predictor
    rows = fold.validation[fold.weight[fold.validation] > 0]
    labels_and_weights = cohort.outcomes.is_case[rows], fold.weight[rows].astype(np.float64)
    logit = predictor.scorer.compute_scores(cohort.histories, predictor.vocabulary, rows, 1).logit
    assert predictor.calibration == Calibration.fit(logit, *labels_and_weights)
    assert predictor.threshold == find_best_threshold(expit(predictor.calibration(logit)), *labels_and_weights)


def test_fits_in_threads_share_no_random_state(cohort, fold):
    fold = replace(fold, train=fold.train[:96], validation=fold.validation[:40])

    def fit_curve(seed):
        parameters = {"embedding_size": 65, "conv_layers": 1, "kernel_size": 1, "max_epochs": 1, "dropout": 0.5}
        parameters["batch_size"] = 24
        return fit_model(
            "c_mehpan_last", parameters, cohort.histories, cohort.outcomes, fold, seed=seed, device="cpu:0"
        ).curve

    with ThreadPoolExecutor(3) as executor:
        expected = [fit_curve(seed) for seed in range(3)]
        assert list(executor.map(fit_curve, range(3))) == expected
    assert expected[0] != expected[1]


@pytest.fixture(scope="module")
def large_study():
    cohort = simulate(10_000).cohort()
    rows = np.arange(10_000)
    fold = Fold(train=rows[:7000], validation=rows[7000:8000], test=rows[8000:], weight=np.ones(10_000, np.float32))
    return cohort.histories, cohort.outcomes, fold


def predict_test_patients(study, model, parameters, device="cuda"):
    histories, _, fold = study
    predictor = fit_model(model, parameters, *study, seed=0, device=device).predictor
    return predictor.predict(histories, fold.test)["probability"]


@needs_gpu
@pytest.mark.parametrize("model", PAPER_NETWORKS)
def test_gpu_fit_matches_cpu_auroc(large_study, model):
    _, outcomes, fold = large_study
    gpu_auroc, cpu_auroc = (
        roc_auc_score(outcomes.is_case[fold.test], predict_test_patients(large_study, model, {}, device))
        for device in ("cuda", "cpu")
    )
    assert gpu_auroc > 0.72
    assert gpu_auroc == pytest.approx(cpu_auroc, abs=0.005)


@pytest.fixture
def memory_limit():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, 7 * 2**30 / torch.cuda.mem_get_info()[1]))
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@needs_gpu
def test_concurrent_fits_match_sequential_fits_while_others_fail(large_study, memory_limit):
    triton_jobs = [(model, {"embedding_size": size, "max_epochs": 4}) for model in PAPER_NETWORKS for size in (16, 32)]
    plain_jobs = [(model, {"embedding_size": 80, "max_epochs": 2}) for model in ("r_mehpan", "c_mehpan_sum")]
    diverging = "r_mehpan", {"learning_rate": 1e3, "weight_decay": 1e3}
    oversized = "c_mehpan_sum", {"embedding_size": 1024, "batch_size": 8192, "conv_layers": 1}  # 8 GiB a tensor
    with ThreadPoolExecutor(12) as executor:
        expected = [predict_test_patients(large_study, *job) for job in triton_jobs + plain_jobs]
        futures = [
            executor.submit(predict_test_patients, large_study, *job)
            for job in [diverging, oversized, *triton_jobs, *plain_jobs]
        ]
    assert isinstance(futures[0].exception(), DivergenceError)
    assert isinstance(futures[1].exception(), torch.OutOfMemoryError)
    for index, (future, probability) in enumerate(zip(futures[2:], expected, strict=True)):
        tolerance = 0 if index < len(triton_jobs) else 1e-3  # cuDNN's sums are not deterministic
        np.testing.assert_allclose(future.result(), probability, atol=tolerance, rtol=0)
