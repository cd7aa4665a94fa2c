"""On a GPU the kernels are compiled; elsewhere they run under Triton's interpreter."""

import json
import os
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu:0"  # any name but "cpu" selects the GPU path
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton")

from mehpan_ray.models.mehpan import network as plain_network  # noqa: E402
from mehpan_ray.models.mehpan import self_check  # noqa: E402
from mehpan_ray.models.mehpan.fit import open_trainer  # noqa: E402
from mehpan_ray.models.mehpan.initialization import build_network  # noqa: E402
from mehpan_ray.models.mehpan.numba_trainer import NumbaTrainer  # noqa: E402
from mehpan_ray.models.mehpan.spec import PAPER_NETWORKS  # noqa: E402
from mehpan_ray.models.mehpan.torch_trainer import TorchTrainer  # noqa: E402
from mehpan_ray.models.mehpan.triton_kernels.adamw import update_weights  # noqa: E402
from mehpan_ray.models.mehpan.triton_trainer import TritonTrainer  # noqa: E402
from mehpan_ray.models.registry import get_model_spec  # noqa: E402
from mehpan_ray.training.cuda import StepRunner, open_step_runner  # noqa: E402
from mehpan_ray.training.epochs import TrainingContext  # noqa: E402
from mehpan_ray.training.fit_inputs import FitInputs  # noqa: E402
from mehpan_ray.training.synthetic import generate_cohort  # noqa: E402

ARCHITECTURES = [  # model, parameters, outcome count
    ("r_mehpan", {"embedding_size": 5, "gru_width": 19}, 1),
    ("c_mehpan_weighted", {"embedding_size": 19, "kernel_size": 4}, 2),
    ("c_mehpan_last", {"kernel_size": 2, "onset_weight": 1}, 8),
]
if HAS_GPU:
    ARCHITECTURES += [
        *(
            ("r_mehpan", {"embedding_size": size, "gru_width": width}, 2)
            for size, width in ((16, 16), (64, 64), (64, 16))
        ),
        *(("c_mehpan_sum", {"embedding_size": size, "conv_layers": 3, "kernel_size": 5}, 2) for size in (1, 32, 64)),
        ("c_mehpan_last", {"conv_layers": 1, "kernel_size": 1, "onset_weight": 1}, 2),
        ("c_mehpan_sum", {"embedding_size": 64, "onset_weight": 1}, 8),
    ]


def build_trainer_inputs(model, parameters, lengths=(0, 1, 4, 2, 3), outcome_count=2, year_count=5):
    histories, outcomes, fold = generate_cohort(lengths, year_count * 365, outcome_count)
    parameters = get_model_spec(model).complete_parameters(parameters)
    inputs = FitInputs(
        model=model, parameters=parameters, histories=histories, outcomes=outcomes, fold=fold, device=DEVICE
    )
    context = TrainingContext.from_inputs(inputs)
    return inputs, context, build_network(inputs, context)


@pytest.mark.parametrize(("model", "parameters", "outcome_count"), ARCHITECTURES)
def test_outputs_gradients_and_update_match_plain_pytorch(model, parameters, outcome_count, monkeypatch):
    if model == "r_mehpan" and not HAS_GPU:
        monkeypatch.setattr(self_check, "_LENGTHS", (0, 1, 6, 3))  # the interpreter runs a GRU step in 20 ms
    inputs, _, network = build_trainer_inputs(model, parameters, outcome_count=outcome_count)
    errors = self_check.measure_kernel_errors(inputs, network.config)
    assert errors.keys() == {"outputs", "update", *dict(network.named_parameters())}
    assert max(errors.values()) < (self_check.TOLERANCE / 2 if HAS_GPU else 1e-3), errors


@pytest.mark.parametrize("model", PAPER_NETWORKS if HAS_GPU else ["c_mehpan_sum"])
def test_epochs_match_the_numba_path_with_dropout(model):
    """On a GPU an epoch has a whole graph of steps and a shorter one, and both are replayed."""
    lengths = np.random.default_rng(0).integers(150, size=43) if HAS_GPU else (0, 1, 4, 2, 3)
    parameters = {"embedding_size": 7, "dropout": 0.4, "onset_weight": 0.5, "batch_size": 4 if HAS_GPU else 3}
    inputs, context, network = build_trainer_inputs(model, parameters, lengths, outcome_count=3)
    with open_step_runner(torch.device(DEVICE)) as runner:
        trainers = TritonTrainer(inputs, context, network, runner), NumbaTrainer(inputs, context, network)
        initial = trainers[1].compute_outputs(context.rows)
        for trainer in trainers:
            rng = np.random.default_rng(0)
            for _ in range(3 if HAS_GPU else 2):
                trainer.train_epoch(context.rows, rng)
        actual, expected = (trainer.compute_outputs(context.rows) - initial for trainer in trainers)
    assert (actual - expected).norm() < (0.03 if HAS_GPU else 1e-3) * expected.norm()


@pytest.fixture
def unchecked_kernels(monkeypatch):
    monkeypatch.setattr(self_check, "_failures", {})
    monkeypatch.setattr(self_check, "_LENGTHS", (0, 9, 3))


def select_trainer_type(parameters, **options):
    with open_trainer(*build_trainer_inputs("c_mehpan_sum", {"conv_layers": 1, **parameters}, **options)) as trainer:
        return type(trainer)


def test_kernels_are_the_default_up_to_their_size_limit(unchecked_kernels):
    assert select_trainer_type({}) is TritonTrainer
    assert select_trainer_type({"embedding_size": 65}) is TorchTrainer
    assert select_trainer_type({"onset_weight": 1}, outcome_count=8, year_count=8) is TorchTrainer
    assert self_check.list_fallback_messages() == []


@pytest.mark.skipif(HAS_GPU, reason="compiled products are already in TF32")
@pytest.mark.parametrize("model", ["r_mehpan", "c_mehpan_last"])
def test_self_check_tolerates_tf32_products(model, unchecked_kernels, monkeypatch):
    """Tensor cores ignore the low 13 bits of a float32 operand, and the interpreter does not."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    create_dot = InterpreterBuilder.create_dot

    def create_tf32_dot(builder, left, right, *arguments):
        operands = [
            TensorHandle((operand.data.view(np.uint32) >> 13 << 13).view(np.float32), operand.dtype)
            for operand in (left, right)
        ]
        return create_dot(builder, *operands, *arguments)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_tf32_dot)
    inputs, _, network = build_trainer_inputs(model, {})
    errors = self_check.measure_kernel_errors(inputs, network.config)
    assert 1e-3 < max(errors.values()) < self_check.TOLERANCE / 2


def test_kernels_that_differ_from_the_plain_network_are_not_used(unchecked_kernels, monkeypatch):
    monkeypatch.setattr(plain_network, "SUM_SCALE", 1.2 * plain_network.SUM_SCALE)
    assert select_trainer_type({}) is TorchTrainer
    (message,) = self_check.list_fallback_messages()
    assert "c_mehpan_sum" in message
    assert "differ from the plain network" in message


def test_kernels_that_cannot_compile_are_not_used(unchecked_kernels, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(TritonTrainer, "compute_outputs", raise_error)
    assert select_trainer_type({}) is TorchTrainer
    assert "Failed to find C compiler" in self_check.list_fallback_messages()[0]


@pytest.mark.parametrize("model", ["r_mehpan", "c_mehpan_last"])
def test_steps_with_one_key_launch_the_same_arguments(model, monkeypatch):
    """A CUDA graph replays the grids, addresses and scalars of its capture."""
    launches = []
    launches_by_key = defaultdict(list)

    def record_launch(kernel, *arguments, grid, **options):
        leaves = [leaf.data_ptr() if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(arguments)]
        launches.append((kernel, grid, leaves, options))

    class RecordingRunner(StepRunner):
        def run_step(self, key, step):
            launches.clear()
            step()
            launches_by_key[key].append(launches.copy())

    inputs, context, network = build_trainer_inputs(model, {"batch_size": 2}, lengths=range(37))
    monkeypatch.setattr(type(update_weights), "run", record_launch)
    trainer = TritonTrainer(inputs, context, network, RecordingRunner())
    for seed in range(2):
        trainer.train_epoch(context.rows, np.random.default_rng(seed))
        trainer.compute_outputs(context.rows[seed:])
    assert [len(recordings) for recordings in launches_by_key.values()] == [4, 2, 4, 1, 1]
    for first, *others in launches_by_key.values():
        assert first
        assert all(recording == first for recording in others)


def test_batches_are_concatenated_and_fit_the_buffers():
    inputs, context, network = build_trainer_inputs("c_mehpan_last", {"batch_size": 2}, lengths=(30, 0, 18))
    with open_step_runner(torch.device(DEVICE)) as runner:
        trainer = TritonTrainer(inputs, context, network, runner)
        batches = trainer.network.build_batches(trainer.offsets, np.array([2, 0, 1])).cpu()
    diagnosis_spans, diagnosis_windows = batches[0, :, 0].tolist()
    assert diagnosis_spans == [[30, 18, 0, 2], [0, 30, 18, 0]]
    assert [window[1:3] for window in diagnosis_windows] == [[5, 0], [5, 5]]
    assert batches[1, 0, 1, 1, 1:].tolist() == [0, 0, -1]
    assert trainer.network.buffers.capacity > 48


@pytest.mark.parametrize(("capability", "shared_kibibytes"), [(75, 64), (80, 99), (90, 227)])
def test_largest_kernels_compile_and_fit_shared_memory(capability, shared_kibibytes, tmp_path):
    """sm_86 and sm_89 run the code of sm_80, with the 99 KiB given here."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.models.mehpan.compile_kernels", str(capability), "64"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    shared_bytes = json.loads(process.stdout)
    assert {"run_recurrences", "apply_gates", "run_head", "update_weights"} <= shared_bytes.keys()
    assert max(shared_bytes.values()) <= shared_kibibytes * 1024, shared_bytes
