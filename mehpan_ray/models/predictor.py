"""A fitted model with its vocabulary, calibration and threshold, and its saved form."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logit, softmax

from mehpan_ray.data.codes.shipped_sets import DEFAULT_OUTCOMES
from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import EventTable, Schema
from mehpan_ray.errors import UserError
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.kernels.threads import use_serial_arithmetic
from mehpan_ray.models.explanation import Ablation
from mehpan_ray.models.registry import get_shipped_specs
from mehpan_ray.models.spec import ModelSpec
from mehpan_ray.run_layout import EQUATION_JSON, MODEL_JSON, PROFILE_JSON, THRESHOLDS_JSON, VALIDATION_TABLE
from mehpan_ray.training.calibration import Calibration
from mehpan_ray.training.equation import Equation, LinearScorer
from mehpan_ray.training.fit_inputs import RiskScorer, SavedScorer, Scorer, Scores

FORMAT_VERSION = 4
# A run writes these into the model's directory.
_RESERVED_FILE_NAMES = MODEL_JSON, PROFILE_JSON, VALIDATION_TABLE, EQUATION_JSON, THRESHOLDS_JSON
_FILE_NAME_PATTERN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_SCHEMA_BEFORE_FORMAT_3 = Schema(outcomes=DEFAULT_OUTCOMES, horizon_days=None)  # the horizon was not stored


def _select_tables(schema: Schema, input_names: tuple[str, ...]) -> tuple[EventTable, ...]:
    tables = {table.name: table for table in schema.tables}
    return tuple(tables[name] for name in input_names if name in tables)


@dataclass(frozen=True, kw_only=True, eq=False)
class Predictor:
    """Its methods accept histories with any inputs, and pass the scorer only those of `input_names`."""

    spec: ModelSpec
    schema: Schema
    input_names: tuple[str, ...]  # the tables and static features that it reads
    scorer: Scorer
    vocabulary: Vocabulary
    calibration: Calibration
    threshold: float
    recalibration: Calibration | None = None  # from another extract; it follows `calibration`, and moves yearly risks

    @property
    def model(self) -> str:
        return self.spec.name

    @property
    def table_names(self) -> tuple[str, ...]:
        """The tables that the model reads."""
        return tuple(name for name in self.input_names if name in self.schema.table_names)

    @property
    def known_codes(self) -> tuple[np.ndarray, ...]:
        """The sorted training codes of each of `table_names`."""
        return self.vocabulary.codes

    @property
    def known_codes_by_table(self) -> dict[str, np.ndarray]:
        return dict(zip(self.table_names, self.known_codes, strict=True))

    def select_inputs(self, histories: Histories) -> Histories:
        for name in self.input_names:
            if name not in histories.input_names:
                noun = "table" if name in self.table_names else "input"
                raise UserError(f"{self.model} reads the {noun} {name!r}, which the data does not have.")
        return histories.select_inputs(self.input_names)

    def get_equation(self) -> Equation | None:
        """Return the equation of the calibrated logit, or None if the model is not linear."""
        equation = self.scorer.get_equation(self.vocabulary) if isinstance(self.scorer, LinearScorer) else None
        equation = equation and equation.apply_calibration(self.calibration)
        return equation.apply_calibration(self.recalibration) if equation and self.recalibration else equation

    def compute_logit(self, histories: Histories, rows: np.ndarray, thread_count: int = 1) -> np.ndarray:
        """Return the calibrated logit of any outcome."""
        if not isinstance(self.scorer, RiskScorer):
            return self._compute_scores(histories, rows, thread_count).logit
        with use_serial_arithmetic(is_model_loaded=True):
            risk_logit = self.scorer.compute_risk_logit(
                self.select_inputs(histories), self.vocabulary, rows, thread_count
            )
        risk_logit = self.calibration(risk_logit)
        return self.recalibration(risk_logit) if self.recalibration else risk_logit

    def _compute_scores(self, histories: Histories, rows: np.ndarray, thread_count: int) -> Scores:
        histories = self.select_inputs(histories)
        with use_serial_arithmetic(is_model_loaded=True):
            scores = self.scorer.compute_scores(histories, self.vocabulary, rows, thread_count)
        scores = scores._replace(logit=self.calibration(scores.logit))
        if update := self.recalibration:
            return scores._replace(logit=update(scores.logit), yearly_risks=expit(update(logit(scores.yearly_risks))))
        return scores

    def predict(
        self, histories: Histories, rows: np.ndarray | None = None, *, thread_count: int = 1
    ) -> dict[str, np.ndarray]:
        """Return the columns of a table of scores. The outcomes' probabilities add up to `probability`."""
        scores = self._compute_scores(histories, np.arange(len(histories)) if rows is None else rows, thread_count)
        probability = expit(scores.logit)
        fractions = softmax(scores.outcome_logits, 1)
        return {
            "probability": probability,
            **{f"p_{name}": probability * fractions[:, index] for index, name in enumerate(self.schema.outcomes)},
            **{f"risk_year_{year}": risk for year, risk in enumerate(scores.yearly_risks.T, 1)},
        }

    def create_ablation(self, histories: Histories, typical_values: Mapping[str, float], thread_count: int) -> Ablation:
        from mehpan_ray.models.linear_ablation import LinearAblation, get_linear_terms  # these import Numba

        arguments = (
            partial(self.compute_logit, thread_count=thread_count),
            self.select_inputs(histories),
            typical_values,
        )
        if (terms := get_linear_terms(self.scorer)) is None:
            return Ablation(*arguments)
        encoder, coefficients = terms
        slope = self.calibration.slope * (self.recalibration.slope if self.recalibration else 1)
        return LinearAblation(*arguments, encoder, slope * coefficients)

    def explain(
        self,
        histories: Histories,
        rows: np.ndarray,
        *,
        typical_values: Mapping[str, float] | None = None,
        thread_count: int = 1,
    ) -> tuple[dict[str, np.ndarray], ...]:
        """Return, for each table of `histories`, the `attention` and `contribution` at `get_event_indices(rows)`.

        In a table that the model does not read, attention is NaN and every contribution is 0.
        """
        selected = self.select_inputs(histories)
        attention = self.scorer.compute_attention(selected, self.vocabulary, rows)
        attention_by_table = {} if attention is None else dict(zip(self.table_names, attention, strict=True))
        ablation = self.create_ablation(selected.select_patients(rows), typical_values or {}, thread_count)
        contributions = {
            name: ablation.compute_event_contributions(name, attention_by_table.get(name)) for name in self.table_names
        }
        event_counts = {name: events.get_lengths(rows).sum() for name, events in histories.events_by_table.items()}
        return tuple(
            {
                "attention": attention_by_table.get(name, np.full(event_count, np.nan)),
                "contribution": contributions.get(name, np.zeros(event_count)),
            }
            for name, event_count in event_counts.items()
        )

    def to_files(self) -> dict[str, bytes]:
        settings, files = self.scorer.save()
        for name in files:
            if name in _RESERVED_FILE_NAMES or not _FILE_NAME_PATTERN.fullmatch(name):
                raise UserError(
                    f"{self.model} cannot save a file named {name!r}. A name must match {_FILE_NAME_PATTERN.pattern}, "
                    f"and must not be {' or '.join(_RESERVED_FILE_NAMES)}."
                )
        metadata = {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "revision": self.spec.revision,
            "schema": self.schema.to_json(),
            "inputs": self.input_names,
            "threshold": self.threshold,
            "calibration": {"slope": self.calibration.slope, "intercept": self.calibration.intercept},
            "recalibration": self.recalibration and vars(self.recalibration),
            "settings": settings,
            **self.vocabulary.to_json(),
        }
        if equation := self.get_equation():
            content = {"intercept": equation.intercept, "terms": [term._asdict() for term in equation.terms]}
            files = files | {EQUATION_JSON: json.dumps(content).encode()}
        return {MODEL_JSON: json.dumps(metadata).encode(), **files}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], plugin_specs: Mapping[str, ModelSpec] | None = None) -> "Predictor":
        """Invert `to_files`. A user's model is loaded only if its spec is in `plugin_specs`."""
        metadata = json.loads(files[MODEL_JSON])
        if metadata["format_version"] > FORMAT_VERSION:
            raise UserError("This model was saved by a later release of mehpan-ray. Upgrade to use it.")
        schema = Schema.from_json(metadata["schema"]) if "schema" in metadata else _SCHEMA_BEFORE_FORMAT_3
        spec = get_shipped_specs(schema).get(metadata["model"]) or _get_plugin_spec(
            metadata, schema, plugin_specs or {}
        )
        input_names = tuple(metadata.get("inputs", schema.table_names))
        vocabulary = Vocabulary.from_json(metadata, _select_tables(schema, input_names))
        saved = SavedScorer(
            settings=metadata["settings"],
            files=files,
            vocabulary=vocabulary,
            schema=schema,
            format_version=metadata["format_version"],
        )
        return cls(
            spec=spec,
            schema=schema,
            input_names=input_names,
            scorer=spec.load(saved),
            vocabulary=vocabulary,
            calibration=Calibration(metadata["calibration"]["slope"], metadata["calibration"]["intercept"]),
            threshold=metadata["threshold"],
            recalibration=Calibration(**update) if (update := metadata.get("recalibration")) else None,
        )


def _get_plugin_spec(metadata: Mapping[str, Any], schema: Schema, plugin_specs: Mapping[str, ModelSpec]) -> ModelSpec:
    """Return the spec that saved `metadata`. Unlike a shipped model, a plugin loads only its current revision."""
    name = metadata["model"]
    if name not in plugin_specs:
        detail = f" The plugins given define only: {', '.join(plugin_specs)}." if plugin_specs else ""
        raise UserError(
            f"The saved model {name!r} is not a shipped model. Give --plugin the file or module that defines it."
            + detail
        )
    spec = plugin_specs[name]
    if spec.revision != metadata["revision"]:
        raise UserError(
            f"The model {name!r} was saved at revision {metadata['revision']}, but the plugin defines revision "
            f"{spec.revision}. Give --plugin the version that trained it."
        )
    input_names = list(spec.get_input_names(schema))
    if input_names != metadata["inputs"]:
        raise UserError(
            f"The model {name!r} was saved with the inputs {metadata['inputs']}, but the plugin declares "
            f"{input_names}. Give --plugin the version that trained it."
        )
    return spec
