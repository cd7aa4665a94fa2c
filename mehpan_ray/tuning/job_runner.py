"""Running one job on a worker. This module imports no Ray, and receives no patient id."""

import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from mehpan_ray.data.cohort.splits import FINAL, Splits
from mehpan_ray.data.packed import Fold, Histories, Outcomes
from mehpan_ray.jobs import MODEL_FILE_PREFIX, RANKING_KEY, Arrays, Job, JobResult
from mehpan_ray.models.plugins import PluginModel
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.models.spec import LazyFunction, ModelSpec
from mehpan_ray.run_layout import PROFILE_JSON, THRESHOLDS_JSON
from mehpan_ray.training.threshold_table import THRESHOLD_TABLE_KEY, ThresholdTable
from mehpan_ray.tuning.pruning import should_prune
from mehpan_ray.tuning.resources import ProbedRates

if TYPE_CHECKING:
    from mehpan_ray.models.fit import FitResult
    from mehpan_ray.models.predictor import Predictor

_PROBE_PATIENT_COUNT = 1024


@dataclass(frozen=True, kw_only=True, eq=False)
class JobRunner:
    """The inputs that all jobs have in common. It is put in the object store once, and each node holds one copy."""

    histories: Histories
    outcomes: Outcomes
    splits: Splits
    study: dict[str, Any] | None = None  # `Cohort.study`; if None, a final fit builds no input profile or ranking
    plugins: Mapping[str, PluginModel] = field(default_factory=dict)

    def get_spec(self, model: str) -> ModelSpec:
        return self.plugins[model].load_spec() if model in self.plugins else get_model_spec(model)

    def estimate_cost(self, model: str, parameters: dict[str, Any], fold: Fold) -> float:
        """Estimate a fit's seconds on one core."""
        spec = self.get_spec(model)
        return spec.estimate_seconds(spec.complete_parameters(parameters), self._estimate_event_count(fold))

    def estimate_bytes(self, model: str, parameters: dict[str, Any], fold: Fold) -> float:
        """Estimate a fit's peak memory, excluding the worker's libraries and the object store."""
        return self.get_spec(model).estimate_bytes(parameters, self._estimate_event_count(fold), len(fold.train))

    def import_model(self, model: str) -> None:
        """Import the libraries that a fit of a shipped model needs."""
        import_module("mehpan_ray.models.fit")
        if model not in self.plugins and isinstance(fit := self.get_spec(model).fit, LazyFunction):
            resolve_name(fit.reference)

    def prepare_model(self, model: str) -> None:
        """Check a plugin's version, and compile or load the model's kernels."""
        from mehpan_ray.models.fit import compile_kernels

        if model in self.plugins:
            self.plugins[model].verify_checksum()
        compile_kernels(self.get_spec(model))

    def check_gpu(self) -> str:
        from mehpan_ray.training.gpu_check import check_gpu

        return check_gpu()

    def measure_rates(self, model: str, parameters: dict[str, Any], device: str = "cuda") -> ProbedRates:
        """Time an epoch over a sample of the training patients, on a core and on `device`."""
        from mehpan_ray.training.fit_inputs import FitInputs

        if model in self.plugins:
            self.plugins[model].verify_checksum()
        spec = self.get_spec(model)
        assert spec.gpu is not None
        fold = self.splits.fits[FINAL]
        fold = replace(fold, train=fold.train[:: max(1, len(fold.train) // _PROBE_PATIENT_COUNT)])
        histories = self.histories.select_inputs(spec.get_input_names(self.outcomes.schema))
        inputs = FitInputs(model=model, parameters=parameters, histories=histories, outcomes=self.outcomes, fold=fold)
        one_epoch = {"max_epochs": 1} if "max_epochs" in spec.parameters else {}
        cost = max(self.estimate_cost(model, parameters | one_epoch, fold), 1e-9)
        return ProbedRates(
            core=spec.gpu.measure_epoch_seconds(inputs) / cost,
            gpu=spec.gpu.measure_epoch_seconds(replace(inputs, device=device)) / cost,
        )

    def list_gpu_messages(self, model: str) -> list[str]:
        gpu = self.get_spec(model).gpu
        return gpu.list_messages() if gpu else []

    def run(
        self, job: Job, *, device: str = "cpu", get_thread_count: Callable[[], int] = lambda: 1
    ) -> tuple[JobResult, Arrays]:
        """Return the result and its arrays: none for a trial, the final fit's model, and otherwise test scores."""
        from mehpan_ray.training.fit_inputs import DivergenceError

        try:
            fits = self._fit_folds(job, device, get_thread_count)
        except DivergenceError as error:
            return JobResult(job=job, state="diverged", cause=str(error)), {}
        predictor = fits[-1].predictor
        result = JobResult(
            job=job,
            state="pruned" if fits[-1].pruned else "complete",
            curves=[[float(loss) for loss in fit.curve] for fit in fits],
            fold_scores=[float(fit.score) for fit in fits],
            epochs=sum(int(fit.epochs) for fit in fits),
            threshold=float(predictor.threshold),
            patients_seen=sum(int(fit.patients_seen) for fit in fits),
            train_seconds=sum(fit.train_seconds for fit in fits),
        )
        if job.trial is not None:
            return result, {}
        fold = self.splits.get_fold(job.part)
        thresholds = ThresholdTable.fit(*fits[-1].out_of_sample[1:]).to_bytes()
        if job.part != FINAL:
            arrays = predictor.predict(self.histories, fold.test, thread_count=get_thread_count())
            if job.part not in self.splits.fits:  # a comparison fold
                return result, {"probability": arrays["probability"]}
            return result, arrays | {THRESHOLD_TABLE_KEY: _to_array(thresholds)}
        arrays = fits[-1].predict_out_of_sample(self.histories, fold.validation, thread_count=get_thread_count())
        files = predictor.to_files() | {THRESHOLDS_JSON: thresholds}
        arrays |= {MODEL_FILE_PREFIX + name: _to_array(data) for name, data in files.items()}
        if self.study is not None:
            arrays |= self.summarize_model(predictor, ranks_codes=job.ranks_codes, thread_count=get_thread_count())
        return replace(result, has_profile=self.study is not None), arrays

    def summarize_model(self, predictor: "Predictor", *, ranks_codes: bool, thread_count: int) -> Arrays:
        """Return a final fit's input profile and, if `ranks_codes`, its ranking of the non-baseline codes."""
        from mehpan_ray.inference.baseline_codes import is_baseline_code
        from mehpan_ray.inference.profile import build_profile
        from mehpan_ray.inference.ranking import rank_codes

        assert self.study is not None
        profile = build_profile(predictor, self.histories, self.splits.fits[FINAL].validation, self.study)
        arrays = {MODEL_FILE_PREFIX + PROFILE_JSON: _to_array(profile.to_bytes())}
        if ranks_codes:
            codes = rank_codes(predictor, self.histories, thread_count).assign(model=predictor.model)
            codes = codes[~is_baseline_code(codes, profile.baseline_codes)]
            arrays[RANKING_KEY] = _to_array(codes.to_parquet(index=False))
        return arrays

    def _estimate_event_count(self, fold: Fold) -> float:
        return sum(len(table.code) for table in self.histories.tables) * len(fold.train) / len(self.histories)

    def _fit_folds(self, job: Job, device: str, get_thread_count: Callable[[], int]) -> list["FitResult"]:
        """Fit each of the job's folds, up to and including one that is pruned."""
        from mehpan_ray.models.fit import fit_model

        fits: list[FitResult] = []
        for index, fold in enumerate(get_folds(self.splits, job)):
            fit = fit_model(
                self.get_spec(job.model),
                job.parameters,
                self.histories,
                self.outcomes,
                fold,
                seed=job.seed + index,
                device=device,
                thread_count=get_thread_count,
                should_continue=_build_pruning_callback(job, fold, [fit.score for fit in fits]),
            )
            fits.append(fit)
            if fit.pruned:
                break
        return fits


def get_folds(splits: Splits, job: Job) -> list[Fold]:
    return [splits.get_fold(job.part)] if job.trial is None else splits.searches[job.part]


def add_execution_details(result: JobResult, start_time: float, device: str) -> JobResult:
    """Record when and where the job ran. `start_time` is from `time.time()`."""
    seconds = time.time() - start_time
    return replace(result, start_time=start_time, seconds=seconds, node=socket.gethostname(), device=device)


def _build_pruning_callback(job: Job, fold: Fold, fold_losses: list[float]) -> Callable[[list[float]], bool] | None:
    if not job.best_fold_losses:
        return None
    steps_per_epoch = len(fold.train) / job.parameters["batch_size"]
    return lambda curve: (
        not should_prune(
            curve, steps_per_epoch=steps_per_epoch, fold_losses=fold_losses, best_fold_losses=job.best_fold_losses
        )
    )


def _to_array(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)
