"""A fitted `mehpan_plus`, and its saved form."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from mehpan_ray.data.packed import Histories
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.kernels.threads import get_parallel_map
from mehpan_ray.models.plus.migrations import CountTrees, migrate_saved_scorer
from mehpan_ray.models.plus.network import PlusNetwork, PlusNetworkConfig
from mehpan_ray.models.plus.sparse_model import SparseModel
from mehpan_ray.models.plus.stack import Stack
from mehpan_ray.models.plus.terms import HistoryEncoder
from mehpan_ray.training import one_vs_rest
from mehpan_ray.training.batches import split_batches
from mehpan_ray.training.epochs import load_network, serialize_weights
from mehpan_ray.training.fit_inputs import SavedScorer, Scores
from mehpan_ray.training.loss import BINARY_INDEX, convert_outputs_to_scores

STACK_ALONE = [0.0, 1.0, 0.0]  # the blend weights


@dataclass(frozen=True, kw_only=True, eq=False)
class PlusScorer:
    sparse_model: SparseModel
    stack: Stack | CountTrees
    network: PlusNetwork
    blend_weights: list[float]  # of those three components' logits
    outcome_classifiers: list[SparseModel]

    def compute_scores(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, thread_count: int
    ) -> Scores:
        stack_logit = self.stack.compute_logit(histories, vocabulary, rows, thread_count)
        encoder = HistoryEncoder(histories, vocabulary)
        is_stack_alone = self.blend_weights == STACK_ALONE and not self.network.config.output_layout.year_count
        sparse_models = self.outcome_classifiers + ([] if is_stack_alone else [self.sparse_model])

        @torch.no_grad()
        def score_batch(batch: np.ndarray) -> tuple[list[np.ndarray], np.ndarray | None]:
            items = encoder.build_items(batch)
            logits = [model.compute_logit(items, encoder.terms) for model in sparse_models]
            return logits, None if is_stack_alone else self.network(encoder.encode_items(batch, items)).numpy()

        logit_batches, output_batches = zip(
            *get_parallel_map(thread_count)(score_batch, split_batches(rows)), strict=True
        )
        sparse_logits = list(np.concatenate(logit_batches, -1))
        outcome_logits = one_vs_rest.combine_classifier_logits(
            sparse_logits[: len(self.outcome_classifiers)], len(rows)
        )
        if is_stack_alone:
            return Scores(stack_logit, outcome_logits, np.empty((len(rows), 0)))
        outputs = np.concatenate(output_batches, dtype=np.float64)
        network_logit = outputs[:, BINARY_INDEX]
        logit = np.dot(self.blend_weights, [sparse_logits[-1], stack_logit, network_logit])
        # The onset head is conditioned on the blend's logit instead of the network's.
        outputs = outputs + np.outer(logit - network_logit, self.network.risk_mask)
        network_scores = convert_outputs_to_scores(torch.from_numpy(outputs), self.network.config.output_layout)
        return Scores(logit, outcome_logits, network_scores.yearly_risks)

    def compute_risk_logit(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, thread_count: int
    ) -> np.ndarray:
        if self.blend_weights == STACK_ALONE:
            return self.stack.compute_logit(histories, vocabulary, rows, thread_count)
        return replace(self, outcome_classifiers=[]).compute_scores(histories, vocabulary, rows, thread_count).logit

    def compute_attention(self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray) -> None:
        return None

    def save(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        names = one_vs_rest.list_classifier_files(len(self.outcome_classifiers))
        files = {
            **serialize_weights(self.network),
            "risk": self.sparse_model.to_bytes(),
            **self.stack.to_files(),
            **{name: model.to_bytes() for name, model in zip(names, self.outcome_classifiers, strict=True)},
        }
        settings = {"shape": self.network.config.to_json(), "shares": self.blend_weights}
        return settings | self.stack.to_settings(), files

    @classmethod
    def load(cls, saved: SavedScorer) -> "PlusScorer":
        saved = migrate_saved_scorer(saved)
        outcome_count = len(saved.schema.outcomes)
        config = PlusNetworkConfig.from_json(saved.settings["shape"], outcome_count)
        names = one_vs_rest.list_classifier_files(one_vs_rest.count_classifiers(outcome_count))
        return cls(
            sparse_model=SparseModel.from_bytes(saved.files["risk"]),
            stack=Stack.load(saved) if "is_pretrained" in saved.settings else CountTrees.load(saved),
            network=load_network(PlusNetwork, config, saved.files),
            blend_weights=saved.settings["shares"],
            outcome_classifiers=[SparseModel.from_bytes(saved.files[name]) for name in names],
        )
