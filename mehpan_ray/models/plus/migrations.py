"""Opening the models that earlier revisions saved, with the same scores."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from safetensors.torch import load, save

from mehpan_ray.data.packed import Histories
from mehpan_ray.features.counts import count_features
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.models.plus.kernels.events import EVENT_FEATURE_COUNT
from mehpan_ray.models.plus.network import EVENT_UNIT_COUNT, build_standardization_matrix
from mehpan_ray.models.plus.terms import count_terms_by_block
from mehpan_ray.training.arrays import deserialize_arrays, serialize_arrays
from mehpan_ray.training.boosting import LightGBMModel
from mehpan_ray.training.epochs import WEIGHTS_FILE_NAME
from mehpan_ray.training.fit_inputs import SavedScorer

_FORMAT_1_EMBEDDING_SIZE = 16


@dataclass(frozen=True, eq=False)
class CountTrees:
    """What revisions 1 and 2 have instead of a `Stack`."""

    trees: LightGBMModel

    def compute_logit(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, thread_count: int = 1
    ) -> np.ndarray:
        return self.trees.decision_function(count_features(histories, vocabulary, rows, "timed"))

    def to_settings(self) -> dict[str, bool]:
        return {}

    def to_files(self) -> dict[str, bytes]:
        return {"trees": self.trees.to_bytes()}

    @classmethod
    def load(cls, saved: SavedScorer) -> "CountTrees":
        return cls(LightGBMModel.from_bytes(saved.files["trees"]))


def _convert_sparse_model(data: bytes, term_count: int) -> bytes:
    """Format 1 has no class terms."""
    arrays = deserialize_arrays(data)
    for key in ("effects", "groups"):
        array = arrays[key]
        arrays[key] = np.concatenate([array, np.zeros((term_count - len(array), *array.shape[1:]), array.dtype)])
    return serialize_arrays(**arrays)


def _convert_network(data: bytes, term_count: int) -> bytes:
    """Format 1 has no event layer and a linear gate, which x = softplus(x) - softplus(-x) gives at twice the size."""
    weights = load(data)
    embedding, means, scales = (weights.pop(key) for key in ("embedding", "centre", "spread"))
    row_count, size = embedding.shape
    new_rows = torch.zeros(term_count - row_count, 2 * size)
    weights["embedding"] = torch.cat([torch.cat([embedding, -embedding], 1), new_rows])
    for table_index, name in enumerate(("diagnosis_gate", "medication_gate")):
        gate = weights.pop(f"gates.{table_index}")
        weights |= {
            f"{name}.from_features": torch.cat([gate, -gate], 1),
            f"{name}.item_scales": build_standardization_matrix(means[table_index], scales[table_index]),
            f"{name}.event_scales": torch.eye(EVENT_FEATURE_COUNT),
            f"{name}.to_units": torch.zeros(EVENT_FEATURE_COUNT, EVENT_UNIT_COUNT),
            f"{name}.from_units": torch.zeros(EVENT_UNIT_COUNT, 2 * size),
        }
    for key in ("direct.weight", "hidden.0.weight"):
        blocks = weights[key].split([size, size, 1] * 2, 1)
        weights[key] = torch.cat([block.repeat(1, 2) if block.shape[1] == size else block for block in blocks], 1)
    return save(weights)


def migrate_saved_scorer(saved: SavedScorer) -> SavedScorer:
    if saved.format_version != 1:
        return saved
    term_count = int(count_terms_by_block(saved.vocabulary).sum())
    shape = saved.settings["shape"] | {"terms": term_count, "width": 2 * _FORMAT_1_EMBEDDING_SIZE}
    files = {
        **saved.files,
        **{name: _convert_sparse_model(saved.files[name], term_count) for name in ("risk", "disease")},
        WEIGHTS_FILE_NAME: _convert_network(saved.files[WEIGHTS_FILE_NAME], term_count),
    }
    return replace(saved, settings={**saved.settings, "shape": shape}, files=files)
