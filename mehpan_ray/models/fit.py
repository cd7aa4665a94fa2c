"""One fit of any model. It reads the fold's training and validation patients, and nothing of its test patients."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from mehpan_ray.data.packed import Fold, Histories, Outcomes
from mehpan_ray.errors import UserError
from mehpan_ray.kernels.threads import use_serial_arithmetic
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.models.spec import ModelSpec, ParameterValues
from mehpan_ray.training.calibration import Calibration, find_best_threshold
from mehpan_ray.training.fit_inputs import DivergenceError, FitInputs, TrainOutput
from mehpan_ray.training.synthetic import generate_cohort


class OutOfSampleRisks(NamedTuple):
    """The uncensored patients that the calibration and the threshold were fitted to."""

    rows: np.ndarray  # the validation patients, after the training patients if the model was cross-fitted
    probability: np.ndarray  # calibrated, and from a model that was not trained on the row
    is_case: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True, kw_only=True, eq=False)
class FitResult:
    predictor: Predictor
    out_of_sample: OutOfSampleRisks
    score: float  # the model's validation log loss before calibration; not always the minimum of `curve`
    curve: list[float]  # the validation log loss after each epoch, before calibration
    pruned: bool
    patients_seen: int  # training patients times epochs
    train_seconds: float  # wall time of `ModelSpec.fit`: features, training and validation passes

    @property
    def epochs(self) -> int:
        return len(self.curve)

    def predict_out_of_sample(
        self, histories: Histories, rows: np.ndarray, *, thread_count: int = 1
    ) -> dict[str, np.ndarray]:
        """Return `predictor.predict`, with each risk rescaled to `out_of_sample` for the rows that are in it."""
        columns = self.predictor.predict(histories, rows, thread_count=thread_count)
        probability = np.empty(len(histories))
        probability[rows] = columns["probability"]
        probability[self.out_of_sample.rows] = self.out_of_sample.probability
        ratio = probability[rows] / columns["probability"].clip(np.finfo(float).tiny)
        rescaled = {name: np.minimum(values * ratio, 1) for name, values in columns.items()}
        return rescaled | {"probability": probability[rows]}


def fit_model(
    model: str | ModelSpec,
    parameters: ParameterValues,
    histories: Histories,
    outcomes: Outcomes,
    fold: Fold,
    *,
    seed: int,
    device: str = "cpu",
    thread_count: int | Callable[[], int] = 1,
    should_continue: Callable[[list[float]], bool] | None = None,
) -> FitResult:
    """Train `model`, then fit its calibration and threshold on all the out-of-sample logits that it returns.

    `thread_count`, a number or a function that returns the current number, affects the speed but not the result.
    `should_continue(validation losses so far)` can prune a model that has `can_prune`.
    """
    spec = get_model_spec(model) if isinstance(model, str) else model
    if reason := spec.describe_unavailability(histories, outcomes.schema):
        raise UserError(reason)
    input_names = spec.get_input_names(outcomes.schema)
    inputs = FitInputs(
        model=spec.name,
        parameters=spec.complete_parameters(parameters),
        histories=histories.select_inputs(input_names),
        outcomes=outcomes,
        fold=fold,
        seed=seed % 2**31,
        device=device,
        get_thread_count=thread_count if callable(thread_count) else lambda: thread_count,
        should_continue=should_continue or FitInputs.should_continue,
    )
    with use_serial_arithmetic():
        start_time = time.perf_counter()
        output = spec.fit(inputs)
        train_seconds = time.perf_counter() - start_time
        _validate_output(output, inputs)
        rows, logit = inputs.validation_rows, output.validation_logit
        if output.train_logit is not None:
            rows, logit = np.append(inputs.train_rows, rows), np.append(output.train_logit, logit)
        is_case, weight = inputs.get_labels_and_weights(rows)
        calibration = Calibration.fit(logit, is_case, weight)
    probability = expit(calibration(logit))
    predictor = Predictor(
        spec=spec,
        schema=outcomes.schema,
        input_names=input_names,
        scorer=output.scorer,
        vocabulary=output.vocabulary,
        calibration=calibration,
        threshold=find_best_threshold(probability, is_case, weight),
    )
    return FitResult(
        predictor=predictor,
        out_of_sample=OutOfSampleRisks(rows, probability, is_case, weight),
        score=float(min(output.curve) if output.score is None else output.score),
        curve=[float(loss) for loss in output.curve],
        pruned=output.pruned,
        patients_seen=int(output.patients) * len(output.curve),
        train_seconds=train_seconds,
    )


def _validate_output(output: TrainOutput, inputs: FitInputs) -> None:
    if not isinstance(output, TrainOutput):
        raise UserError(f"The fit of {inputs.model} must return a TrainOutput; got {type(output).__name__}.")
    if len(output.curve) == 0:
        raise UserError(f"The curve of {inputs.model} must hold at least one validation loss; got none.")
    parts = {"validation": (output.validation_logit, inputs.validation_rows)}
    if output.train_logit is not None:
        parts["train"] = output.train_logit, inputs.train_rows
    for part, (logit, rows) in parts.items():
        if np.shape(logit) != rows.shape:
            raise UserError(
                f"The {part}_logit of {inputs.model} must have one value for each of FitInputs.{part}_rows, "
                f"shape {rows.shape}; got {np.shape(logit)}."
            )
        if not np.isfinite(logit).all():
            raise DivergenceError(f"{inputs.model} returned a {part}_logit that is not finite")


def compile_kernels(spec: ModelSpec) -> None:
    """Compile the model's kernels, or load them from the cache, by fitting a few synthetic patients."""
    if spec.has_compiled_kernels:
        fit_model(spec, {"max_epochs": 1} if "max_epochs" in spec.parameters else {}, *generate_cohort([1] * 4), seed=0)
