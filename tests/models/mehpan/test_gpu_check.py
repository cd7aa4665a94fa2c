from unittest import mock

import pytest
import torch

import mehpan_ray
from mehpan_ray.data.cohort.splits import FINAL, make_splits
from mehpan_ray.errors import UserError
from mehpan_ray.models.mehpan import fit
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.training import gpu_check
from mehpan_ray.tuning.job_runner import JobRunner


def test_run_sweep_rejects_more_gpus_than_are_visible_before_any_output(tmp_path):
    pytest.importorskip("duckdb")
    pytest.importorskip("optuna")
    with mock.patch("torch.cuda.device_count", return_value=0), pytest.raises(UserError) as raised:
        mehpan_ray.run_sweep(gpus=1, out=tmp_path / "run")
    assert str(raised.value).startswith("--gpus is 1, but PyTorch sees none")
    assert "\n" not in str(raised.value)
    assert not (tmp_path / "run").exists()


def test_check_gpu_runs_an_operation_on_a_gpu_that_reports_itself_available():
    with (
        mock.patch.object(gpu_check, "configure_gpu_process"),
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.get_device_name", return_value="Tesla V100"),
        mock.patch("torch.ones", side_effect=torch.AcceleratorError("no kernel image is available")),
        pytest.raises(RuntimeError, match="no kernel image"),
    ):
        gpu_check.check_gpu()


def test_measure_rates_returns_seconds_per_unit_of_cost(cohort):
    model = "c_mehpan_last"
    runner = JobRunner(histories=cohort.histories, outcomes=cohort.outcomes, splits=make_splits(cohort))
    # An embedding_size of 65 is too large for the Triton kernels.
    parameters = get_model_spec(model).complete_parameters({"embedding_size": 65, "conv_layers": 1, "kernel_size": 1})
    seconds_by_device = {"cpu": 2.0, "cpu:0": 8.0}
    measure_epoch_seconds = fit.measure_epoch_seconds

    def measure_fixed_seconds(inputs):
        assert measure_epoch_seconds(inputs) > 0
        return seconds_by_device[inputs.device]

    with mock.patch.object(fit, "measure_epoch_seconds", measure_fixed_seconds):
        rates = runner.measure_rates(model, parameters, "cpu:0")
    epoch_cost = runner.estimate_cost(model, parameters | {"max_epochs": 1}, runner.splits.fits[FINAL])
    assert rates.speedup == pytest.approx(0.25)
    assert rates.core * epoch_cost == pytest.approx(2)
