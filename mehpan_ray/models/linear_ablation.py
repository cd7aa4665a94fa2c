"""The ablation of a linear model on counts, in time proportional to the number of events. `Ablation` is its twin."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.features.encoder import FeatureEncoder
from mehpan_ray.models.explanation import Ablation, LogitFunction, list_patient_codes
from mehpan_ray.training.count_model import CountScorer
from mehpan_ray.training.fit_inputs import Scorer
from mehpan_ray.training.logistic import LogisticModel


def get_linear_terms(scorer: Scorer) -> tuple[FeatureEncoder, np.ndarray] | None:
    """Return the encoder and the coefficients of the scorer's logit, or None if it is not linear in such features."""
    if not isinstance(scorer, CountScorer):
        return None
    if isinstance(scorer.encoder, FeatureEncoder) and isinstance(scorer.estimator, LogisticModel):
        return scorer.encoder, scorer.scale.slope * scorer.estimator.coefficients
    return None


class LinearAblation(Ablation):
    """`coefficients` are those of the calibrated logit, for the columns of `encoder`."""

    def __init__(
        self,
        compute_logit: LogitFunction,
        histories: Histories,
        typical_values: Mapping[str, float],
        encoder: FeatureEncoder,
        coefficients: np.ndarray,
    ) -> None:
        super().__init__(compute_logit, histories, typical_values)
        self._encoder = encoder
        self._coefficients = coefficients

    def compute_decreases(self, table_name: str, patients: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Each input adds its own term to the logit, so the other inputs' features are not computed."""
        encoder, coefficients = self._select_columns(table_name)
        events = self.histories[table_name]
        histories = self._isolate_table(table_name, events)
        if not len(coefficients) or not len(patients):
            return np.zeros(len(patients))
        if events.value is not None:
            return self._create_term_ablation(table_name, histories).compute_decreases(table_name, patients, codes)

        # A count feature is log(1 + a sum over events), so one code's part of the sum is that of its events alone.
        pair_patients, pair_codes, pair_index = list_patient_codes(events)
        pair_offsets = np.append(0, np.cumsum(np.bincount(pair_index)))
        pairs = self._isolate_table(
            table_name, events.select_events(pair_offsets, np.argsort(pair_index, kind="stable"))
        )
        code_count = len(events.vocabulary)
        requested_pairs = np.searchsorted(pair_patients * code_count + pair_codes, patients * code_count + codes)
        parts = encoder.transform(pairs, requested_pairs)
        totals = encoder.transform(histories, np.arange(len(histories))).sorted_indices()
        pair = np.repeat(np.arange(len(patients)), np.diff(parts.indptr))
        total = totals[patients[pair], parts.indices].astype(np.float64)
        remainder = np.log1p(np.maximum(np.expm1(total) - np.expm1(parts.data, dtype=np.float64), 0))
        return np.bincount(pair, coefficients[parts.indices] * (total - remainder), len(patients))

    def compute_static_contributions(self) -> dict[str, np.ndarray]:
        return {
            name: self._create_term_ablation(name, Histories({name: values})).compute_static_contributions()[name]
            for name, values in self.histories.static_features.items()
        }

    def _create_term_ablation(self, input_name: str, histories: Histories) -> Ablation:
        encoder, coefficients = self._select_columns(input_name)
        return Ablation(lambda *inputs: encoder.transform(*inputs) @ coefficients, histories, self.typical_values)

    def _isolate_table(self, table_name: str, events: Events) -> Histories:
        """Return `events` as the table `table_name`, with the other tables empty."""
        no_events = events.select_events(np.zeros_like(events.offsets), np.zeros(0, np.int64))
        tables = dict.fromkeys(self.histories.events_by_table, replace(no_events, vocabulary=events.vocabulary[:0]))
        return Histories({}, **tables | {table_name: events})

    def _select_columns(self, input_name: str) -> tuple[FeatureEncoder, np.ndarray]:
        """Return the encoder and the coefficients of the input's columns whose coefficient is not 0."""
        blocks, candidates, columns = [], [], []
        start = 0
        for block, block_candidates in zip(self._encoder.blocks, self._encoder.candidates, strict=True):
            if block.input_name == input_name:
                indices = np.flatnonzero(self._coefficients[start : start + len(block_candidates)])
                blocks.append(block)
                candidates.append(block_candidates[indices])
                columns.append(start + indices)
            start += len(block_candidates)
        selected = np.concatenate(columns)
        statistics = self._encoder.patient_counts[selected], self._encoder.standard_deviations[selected]
        return FeatureEncoder(blocks, candidates, *statistics), self._coefficients[selected]
