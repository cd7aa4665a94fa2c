"""LightGBM whose tree size and count are chosen by cross-validation. The model is the mean of the folds' boosters.

The folds advance together until their out-of-fold loss stops falling, first with small trees and then with larger
ones. Each screens the columns on its own training rows, so that its out-of-fold logits are not optimistic.
"""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from mehpan_ray.kernels.threads import get_parallel_map
from mehpan_ray.training.arrays import deserialize_arrays, serialize_arrays
from mehpan_ray.training.batches import split_batches
from mehpan_ray.training.boosting import LightGBMModel
from mehpan_ray.training.cross_fitting import EstimatorSettings, TrainingData, assign_folds
from mehpan_ray.training.screening import screen_columns

if TYPE_CHECKING:
    import lightgbm

_MAX_TREE_COUNT = 3000
_EARLY_STOPPING_ROUNDS = 20
_COLUMN_COUNT = 600
_LARGE_COLUMN_COUNT = 1200  # with many cases, and no offset that already holds the weaker columns' effects
_MAX_SMALL_INFORMATION = 1000  # of `TrainingData`; with more cases, fewer folds and larger trees are as accurate
_thread_state = threading.local()


@dataclass(frozen=True, eq=False)
class BoostedEnsemble:
    members: list[LightGBMModel]
    columns: list[np.ndarray]  # that each member reads
    outputs_logit = True

    def decision_function(self, features: sparse.csr_array) -> np.ndarray:
        pairs = zip(self.members, self.columns, strict=True)
        return np.mean([member.decision_function(features[:, columns]) for member, columns in pairs], 0)

    def to_bytes(self) -> bytes:
        trees = {
            f"trees_{index}": np.frombuffer(member.to_bytes(), np.uint8) for index, member in enumerate(self.members)
        }
        return serialize_arrays(columns=np.array(self.columns), **trees)

    @classmethod
    def from_bytes(cls, data: bytes) -> "BoostedEnsemble":
        arrays = deserialize_arrays(data)
        columns = list(arrays["columns"])
        return cls(
            [LightGBMModel.from_bytes(arrays[f"trees_{index}"].tobytes()) for index in range(len(columns))], columns
        )


def _build_options(data: TrainingData, settings: EstimatorSettings) -> dict[str, Any]:
    parameters = settings.parameters
    rate = parameters["boost_rate"]
    return {
        "objective": "binary",
        "learning_rate": np.clip(0.0033 * data.information**0.5, 0.08, 0.2) if rate == "auto" else rate,
        "min_data_in_leaf": parameters["boost_min_leaf"],
        "feature_fraction_bynode": parameters["boost_feature_share"],
        "lambda_l2": parameters["boost_l2"],
        "extra_trees": True,  # random thresholds smooth the model
        "max_bin": 63 if data.is_score.any() else 15,
        "bin_construct_sample_cnt": 8000,
        "zero_as_missing": bool(data.is_score.any()),
        "feature_pre_filter": False,
        "enable_bundle": False,
        "seed": settings.seed,
        "deterministic": True,
        "force_row_wise": True,
        "num_threads": 1,  # the order of the histogram sums depends on the thread count
        "verbosity": -1,
    }


def _select_block(features: sparse.csr_array, row_mask: np.ndarray, columns: np.ndarray) -> sparse.csr_array:
    """Return `features[row_mask][:, columns]`, with no intermediate copy of all those rows."""
    batches = split_batches(np.flatnonzero(row_mask))
    return sparse.vstack([features[rows][:, columns] for rows in batches], format="csr")


def fit_boosted_ensemble(
    data: TrainingData, settings: EstimatorSettings, offset: np.ndarray | None = None
) -> tuple[BoostedEnsemble, np.ndarray]:
    """Return the model, and out-of-fold logits. `settings.parameters` has those of `BOOSTING_PARAMETERS`.

    `offset` is a fixed addend of each row's logit. The logits include it, and the model does not.
    """
    import lightgbm

    leaves = settings.parameters["boost_leaves"]
    is_small = data.information <= _MAX_SMALL_INFORMATION
    fold_count, auto_leaf_counts = (4, (3, 12)) if is_small else (3, (8, 16))
    column_count = _COLUMN_COUNT if is_small or offset is not None else _LARGE_COLUMN_COUNT
    leaf_counts = auto_leaf_counts if leaves == "auto" else (leaves,)
    options = _build_options(data, settings) | {"num_leaves": leaf_counts[0]}
    is_trained = assign_folds(data.is_case, fold_count, settings.seed)[:, None] != np.arange(fold_count)
    fold_columns = screen_columns(data, is_trained, column_count)

    def build_dataset(
        mask: np.ndarray, columns: np.ndarray, reference: "lightgbm.Dataset | None" = None
    ) -> "lightgbm.Dataset":
        """Bin at once, so that only one copy of the features exists at a time."""
        return lightgbm.Dataset(
            sparse.csr_matrix(_select_block(data.features, mask, columns)),
            data.is_case[mask],
            reference=reference,
            weight=data.weight[mask],
            init_score=None if offset is None else offset[mask],
            params=options,
        ).construct()

    boosters = []
    for mask, columns in zip(is_trained.T, fold_columns, strict=True):
        train = build_dataset(mask, columns)
        boosters.append(lightgbm.Booster(options, train).add_valid(build_dataset(~mask, columns, train), "held_out"))
    best_loss = np.inf
    for leaf_count in leaf_counts:
        for booster in boosters:
            booster.reset_parameter({"num_leaves": leaf_count})
        best_loss = _train_until_plateau(boosters, best_loss, settings.thread_count)
    members = [LightGBMModel(lightgbm.Booster(model_str=booster.model_to_string())) for booster in boosters]
    boosters.clear()
    logit = np.zeros(len(data.is_case)) if offset is None else offset.astype(np.float64)
    for member, mask, columns in zip(members, is_trained.T, fold_columns, strict=True):
        logit[~mask] += member.decision_function(_select_block(data.features, ~mask, columns))
    return BoostedEnsemble(members, fold_columns), logit


def _disable_thread_logging() -> None:
    """LightGBM has a log level for each thread, which only a call with parameters sets. `update` has none."""
    import lightgbm

    if not hasattr(_thread_state, "is_logging_disabled"):
        lightgbm.Dataset(np.zeros((1, 1)), params={"verbosity": -1, "num_threads": 1}).construct()
        _thread_state.is_logging_disabled = True


def _train_until_plateau(boosters: list["lightgbm.Booster"], best_loss: float, thread_count: int) -> float:
    """Add trees, remove those after the lowest mean loss, and return that loss."""

    def add_tree(booster: "lightgbm.Booster") -> float:
        _disable_thread_logging()
        booster.update()
        return booster.eval_valid()[0][2]

    best_counts = [booster.current_iteration() for booster in boosters]
    stalled_rounds = 0
    while stalled_rounds < _EARLY_STOPPING_ROUNDS and max(best_counts) < _MAX_TREE_COUNT:
        loss = float(np.mean(list(get_parallel_map(thread_count)(add_tree, boosters))))
        stalled_rounds += 1
        if loss < best_loss:
            best_loss, best_counts, stalled_rounds = loss, [booster.current_iteration() for booster in boosters], 0
    for booster, count in zip(boosters, best_counts, strict=True):
        while booster.current_iteration() > count:
            booster.rollback_one_iter()
    return best_loss
