"""`check_model_spec`: tests of the behavior that a sweep and `predict` require of every model."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import EVENT_TABLES, MAX_OUTCOME_COUNT, SCORE_PREFIX, STATIC_FEATURES, Schema
from mehpan_ray.errors import UserError
from mehpan_ray.kernels.threads import use_serial_arithmetic
from mehpan_ray.models.contract_cohort import (
    ContractCohort,
    clear_table,
    generate_contract_cohort,
    perturb_test_patients,
    remove_onset_dates,
)
from mehpan_ray.models.fit import FitResult, fit_model
from mehpan_ray.models.pickle_detection import contains_pickle
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.models.registry import SHIPPED_SPECS
from mehpan_ray.models.spec import ModelSpec, ParameterValues
from mehpan_ray.training.calibration import compute_log_loss
from mehpan_ray.training.fit_inputs import Scores

_SEED = 3
_TOLERANCE = 1e-5  # for float32 sums whose order depends on the batch
_MAX_SCORE_EXCESS = 0.1  # a cross-fitted score can exceed the in-sample loss by this much
_MIN_AUROC = 0.35


class ContractError(UserError):
    """`failures` maps the name of each failed check to its message."""

    def __init__(self, model: str, failures: dict[str, str]) -> None:
        super().__init__(model, failures)
        self.model = model
        self.failures = failures

    def __str__(self) -> str:
        lines = [f"- {name}: {message}" for name, message in self.failures.items()]
        return "\n".join([f"{self.model} violates the model contract:", *lines])


class _ViolationError(Exception):
    pass


def _require(condition: object, message: str) -> None:
    if not condition:
        raise _ViolationError(message)


@dataclass(frozen=True, eq=False)
class _Fixture:
    """The spec under test, and its reference fit on a cohort with two outcomes."""

    spec: ModelSpec
    parameters: ParameterValues
    cohort: ContractCohort

    def fit_cohort(self, cohort: ContractCohort, **options: Any) -> FitResult:
        return fit_model(self.spec, self.parameters, *cohort, seed=_SEED, **options)

    @cached_property
    def result(self) -> FitResult:
        return self.fit_cohort(self.cohort)

    @property
    def predictor(self) -> Predictor:
        return self.result.predictor


def _generate_full_cohort(spec: ModelSpec, outcome_count: int) -> ContractCohort:
    """Return a cohort with every table, age, sex, and any score that `spec` names."""
    names = (*spec.get_input_names(Schema(outcomes=("any",), horizon_days=None)), *spec.optional_inputs)
    scores = (name for name in names if name.startswith(SCORE_PREFIX))
    return generate_contract_cohort(outcome_count, EVENT_TABLES, (*STATIC_FEATURES, *scores))


def check_model_spec(spec: ModelSpec, parameters: ParameterValues | None = None) -> None:
    """Fit `spec` about five times on 480 synthetic patients, and raise a `ContractError` that lists every violation.

    `parameters` overrides defaults, for example to reduce the number of epochs. The checks run on the CPU.
    """
    if not isinstance(spec, ModelSpec):
        raise UserError(f"check_model_spec needs a ModelSpec; got {type(spec).__name__}.")
    fixture = _Fixture(spec, spec.complete_parameters(parameters or {}), _generate_full_cohort(spec, outcome_count=2))
    failures = {}
    first_error = None
    for name, run_check in _CHECKS.items():
        try:
            run_check(fixture)
        except _ViolationError as violation:
            failures[name] = str(violation)
        except Exception as error:  # noqa: BLE001 - the user's code can raise anything; the first is chained below
            failures[name] = f"raised {type(error).__name__}: {error}"
            first_error = first_error or error
        if "fit" in failures:  # all later checks need a valid fit
            break
    if failures:
        raise ContractError(spec.name, failures) from first_error


def _compute_raw_scores(predictor: Predictor, histories: Histories, rows: np.ndarray) -> Scores:
    histories = predictor.select_inputs(histories)
    with use_serial_arithmetic():
        return predictor.scorer.compute_scores(histories, predictor.vocabulary, rows, 1)


def _validate_scores(predictor: Predictor, histories: Histories, rows: np.ndarray) -> None:
    scores = _compute_raw_scores(predictor, histories, rows)
    _require(isinstance(scores, Scores), f"compute_scores must return Scores; got {type(scores).__name__}.")
    logit, outcome_logits, yearly_risks = scores
    _require(logit.shape == rows.shape, f"Scores.logit must have shape {rows.shape}; got {logit.shape}.")
    expected_shape = len(rows), len(predictor.schema.outcomes)
    _require(
        outcome_logits.shape == expected_shape,
        f"Scores.outcome_logits must have shape {expected_shape}, with one column for each of schema.outcomes, so "
        f"that the outcomes' probabilities add up to the risk; got {outcome_logits.shape}.",
    )
    _require(
        yearly_risks.ndim == 2 and len(yearly_risks) == len(rows),
        f"Scores.yearly_risks must have shape ({len(rows)}, years), with 0 years if none; got {yearly_risks.shape}.",
    )
    for name, values in scores._asdict().items():
        _require(np.isfinite(values).all(), f"Scores.{name} contains NaN or infinite values.")
    _require(
        (np.diff(yearly_risks, prepend=0, append=1) >= -_TOLERANCE).all(),
        "Scores.yearly_risks must be cumulative: non-decreasing by year, and between 0 and 1.",
    )


def _are_predictions_equal(first: dict[str, np.ndarray], second: dict[str, np.ndarray], tolerance: float = 0) -> bool:
    return first.keys() == second.keys() and all(
        np.allclose(first[name], second[name], rtol=0, atol=tolerance, equal_nan=True) for name in first
    )


def _check_declaration(fixture: _Fixture) -> None:
    spec = fixture.spec
    _require(SHIPPED_SPECS.get(spec.name, spec) is spec, f"{spec.name!r} is the name of a shipped model.")
    json.dumps(spec.to_metadata())
    estimates = {
        "estimate_seconds": spec.estimate_seconds(fixture.parameters, 1e6),
        "estimate_bytes": spec.estimate_bytes(fixture.parameters, 1e6, 1e4),
    }
    for name, estimate in estimates.items():
        _require(0 < estimate < math.inf, f"{name} must return a positive finite number; got {estimate!r}.")


def _check_fit(fixture: _Fixture) -> None:
    result = fixture.result
    _require(np.isfinite([result.score, *result.curve]).all(), "TrainOutput.curve and .score must be finite.")
    _require(not result.pruned, "TrainOutput.pruned is True, although should_continue never returned False.")
    _validate_scores(fixture.predictor, fixture.cohort.histories, fixture.cohort.fold.train[1:20])


def _check_score(fixture: _Fixture) -> None:
    histories, outcomes, fold = fixture.cohort
    rows = fold.validation
    logit = _compute_raw_scores(fixture.predictor, histories, rows).logit
    out_of_sample, calibration = fixture.result.out_of_sample, fixture.predictor.calibration
    if np.isin(out_of_sample.rows, fold.train).any():  # cross-fitted: the scorer has seen the validation patients
        is_validation = np.isin(out_of_sample.rows, rows)
        rows = out_of_sample.rows[is_validation]
        logit = (special.logit(out_of_sample.probability[is_validation]) - calibration.intercept) / calibration.slope
    loss = compute_log_loss(logit, outcomes.is_case[rows], fold.weight[rows].astype(np.float64))
    score = fixture.result.score
    _require(
        loss - _TOLERANCE <= score <= loss + _MAX_SCORE_EXCESS,
        f"the fit's score is {score:.5f}, but its scorer's weighted validation log loss is {loss:.5f}. Compute "
        "TrainOutput.curve with FitInputs.compute_validation_loss, and return the scorer of the best epoch.",
    )


def _check_direction(fixture: _Fixture) -> None:
    from sklearn.metrics import roc_auc_score

    histories, outcomes, fold = fixture.cohort
    probability = fixture.predictor.predict(histories, fold.test)["probability"]
    auroc = roc_auc_score(outcomes.is_case[fold.test], probability, sample_weight=fold.weight[fold.test])
    _require(auroc >= _MIN_AUROC, f"the test AUROC is {auroc:.2f}. A higher Scores.logit must mean a higher risk.")


def _check_reproducibility(fixture: _Fixture) -> None:
    """One refit changes both the test patients and the thread count. Further refits only identify the cause."""
    cohort = fixture.cohort
    expected = fixture.predictor.predict(cohort.histories)

    def matches_reference(result: FitResult) -> bool:
        predictor = result.predictor
        return (
            result.curve == fixture.result.curve
            and predictor.threshold == fixture.predictor.threshold
            and all(map(np.array_equal, predictor.known_codes, fixture.predictor.known_codes))
            and _are_predictions_equal(predictor.predict(cohort.histories), expected)
        )

    if matches_reference(fixture.fit_cohort(perturb_test_patients(cohort), thread_count=3)):
        return
    _require(
        matches_reference(fixture.fit_cohort(cohort)),
        "two fits with the same seed differ. Seed every random number generator from FitInputs.seed.",
    )
    _require(
        matches_reference(fixture.fit_cohort(cohort, thread_count=3)),
        "the fit depends on the thread count, which must affect only its speed.",
    )
    raise _ViolationError(
        "the fit changed when only the test patients changed. Learn everything, including the vocabulary and any "
        "scaling, from FitInputs.train_rows and FitInputs.validation_rows."
    )


def _check_row_independence(fixture: _Fixture) -> None:
    histories, _, fold = fixture.cohort
    expected = fixture.predictor.predict(histories, fold.test)
    for indices in (np.array([7]), np.arange(30)[::-1]):
        actual = fixture.predictor.predict(histories, fold.test[indices], thread_count=2)
        _require(
            _are_predictions_equal(actual, {name: values[indices] for name, values in expected.items()}, _TOLERANCE),
            "a patient's scores depend on which other rows are scored, on their order, or on random numbers.",
        )


def _check_unknown_codes(fixture: _Fixture) -> None:
    histories, _, fold = fixture.cohort
    renumbered = perturb_test_patients(fixture.cohort).histories
    _validate_scores(fixture.predictor, renumbered, fold.test)
    expected = fixture.predictor.predict(histories, fold.validation)
    _require(
        _are_predictions_equal(fixture.predictor.predict(renumbered, fold.validation), expected, _TOLERANCE),
        "a patient's scores changed in an extract with additional codes. Events.code is an index into that "
        "extract's Events.vocabulary: convert it with Vocabulary.map_tokens.",
    )


def _check_empty_histories(fixture: _Fixture) -> None:
    histories, _, fold = fixture.cohort
    for table_name in fixture.predictor.table_names:
        histories = clear_table(histories, table_name)
        _validate_scores(fixture.predictor, histories, fold.test)


def _check_explanations(fixture: _Fixture) -> None:
    histories, _, fold = fixture.cohort
    rows = fold.test[:3]
    predictor = fixture.predictor
    selected = predictor.select_inputs(histories)
    attention = predictor.scorer.compute_attention(selected, predictor.vocabulary, rows)
    expected_shapes = [(events.lengths[rows].sum(),) for events in selected.tables]
    _require(
        attention is None or [weights.shape for weights in attention] == expected_shapes,
        "compute_attention must return None, or one weight for each event of each table.",
    )
    for explanation in predictor.explain(histories, rows):
        _require(np.isfinite(explanation["contribution"]).all(), "an event's contribution is not finite.")


def _validate_round_trip(predictor: Predictor, histories: Histories) -> None:
    files = predictor.to_files()
    for name, data in files.items():
        _require(isinstance(data, bytes), f"the saved file {name!r} must be bytes; got {type(data).__name__}.")
        _require(
            not contains_pickle(data),
            f"the saved file {name!r} contains a pickle, which can execute code when a run from another site is "
            "opened. Use safetensors, skops, JSON or numpy.save with allow_pickle=False.",
        )
    loaded = Predictor.from_files(files, {predictor.model: predictor.spec})
    _require(
        _are_predictions_equal(loaded.predict(histories), predictor.predict(histories)),
        "the model that ModelSpec.load restored scores differently from the one that was saved.",
    )


def _check_saving(fixture: _Fixture) -> None:
    _validate_round_trip(fixture.predictor, fixture.cohort.histories)


def _validate_fit_on(fixture: _Fixture, cohort: ContractCohort) -> None:
    predictor = fixture.fit_cohort(cohort).predictor
    _validate_scores(predictor, cohort.histories, cohort.fold.test)
    _validate_round_trip(predictor, cohort.histories)


def _check_minimal_study(fixture: _Fixture) -> None:
    """The study has only the paper's tables, and events in only one of them, as far as the model allows."""
    histories, outcomes, fold = generate_contract_cohort(outcome_count=1)
    if fixture.spec.describe_unavailability(histories, outcomes.schema):
        histories, outcomes, fold = _generate_full_cohort(fixture.spec, outcome_count=1)
    for table_name in filter(histories.input_names.__contains__, fixture.predictor.table_names[1:]):
        cleared = clear_table(histories, table_name)
        histories = histories if fixture.spec.describe_unavailability(cleared, outcomes.schema) else cleared
    _validate_fit_on(fixture, ContractCohort(histories, remove_onset_dates(outcomes), fold))


def _check_max_outcomes(fixture: _Fixture) -> None:
    _validate_fit_on(fixture, _generate_full_cohort(fixture.spec, MAX_OUTCOME_COUNT))


def _check_pruning(fixture: _Fixture) -> None:
    if not fixture.spec.can_prune or fixture.result.epochs == 1:
        return
    result = fixture.fit_cohort(fixture.cohort, should_continue=lambda curve: False)
    _require(
        result.pruned and result.curve == fixture.result.curve[:1],
        "with can_prune=True, fit must call FitInputs.should_continue(curve) after each epoch, and if that returns "
        f"False, stop and set TrainOutput.pruned; got pruned={result.pruned} after {result.epochs} epochs.",
    )


_CHECKS: dict[str, Callable[[_Fixture], None]] = {
    "declaration": _check_declaration,
    "fit": _check_fit,
    "score": _check_score,
    "direction": _check_direction,
    "reproducibility": _check_reproducibility,
    "row independence": _check_row_independence,
    "unknown codes": _check_unknown_codes,
    "empty histories": _check_empty_histories,
    "explanations": _check_explanations,
    "saving": _check_saving,
    "one outcome, no onset dates, only one table with events": _check_minimal_study,
    f"{MAX_OUTCOME_COUNT} outcomes, some with no case": _check_max_outcomes,
    "pruning": _check_pruning,
}
