"""A random forest that scikit-learn fits, stored as plain arrays that do not depend on its version."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse
from scipy.special import logit

from mehpan_ray.kernels.threads import get_parallel_map
from mehpan_ray.models.parameters import AUTO
from mehpan_ray.training.arrays import deserialize_arrays, serialize_arrays
from mehpan_ray.training.cross_fitting import EstimatorSettings, TrainingData

if TYPE_CHECKING:
    from sklearn.tree import DecisionTreeRegressor

_MIN_PROBABILITY = 1e-3
_BAG_SIZE = 3000
_MIN_BAG_CASES = 150
_MIN_LEAF_CASES = 1.5  # expected at the base rate
_MAX_LEAF_FRACTION = 0.025


def _convert_to_logit(risk: np.ndarray) -> np.ndarray:
    return logit(risk.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))


@dataclass(frozen=True, eq=False)
class Forest:
    """The nodes of all trees, concatenated."""

    roots: np.ndarray  # [tree]
    children: np.ndarray  # [node, 2]: for a value at or below the threshold, and above it; -1 at a leaf
    feature: np.ndarray  # [node]
    threshold: np.ndarray  # [node]
    risk: np.ndarray  # [node]
    outputs_logit = True

    @classmethod
    def fit(cls, data: TrainingData, settings: EstimatorSettings) -> tuple["Forest", np.ndarray]:
        """Return the forest and its out-of-bag logits. Each tree is grown on a subsample, without replacement."""
        from sklearn.tree import DecisionTreeRegressor

        row_count = len(data.is_case)
        rows_per_case = row_count / data.information
        bag_size = max(1, min(row_count // 2, max(_BAG_SIZE, int(_MIN_BAG_CASES * rows_per_case))))
        min_leaf = settings.parameters["forest_min_leaf"]
        if min_leaf == AUTO:
            min_leaf = 1 + int(min(_MIN_LEAF_CASES * rows_per_case, _MAX_LEAF_FRACTION * bag_size))
        out_of_bag_sums, out_of_bag_counts = np.zeros((2, row_count))
        features = data.features

        def fit_tree(index: int) -> tuple[DecisionTreeRegressor, np.ndarray, np.ndarray]:
            rng = np.random.default_rng([settings.seed, index])
            bag = np.sort(rng.choice(row_count, bag_size, replace=False))
            # The squared error of a binary target is the Gini impurity.
            tree = DecisionTreeRegressor(
                min_samples_leaf=min_leaf,
                max_features="sqrt",
                random_state=rng.integers(2**31),
            )
            tree.fit(features[bag].tocsc(), data.is_case[bag], data.weight[bag])
            return tree, bag, tree.predict(features, check_input=False)

        trees = []
        for tree, bag, risk in get_parallel_map(settings.thread_count)(
            fit_tree, range(settings.parameters["forest_trees"])
        ):
            is_held_out = np.ones(row_count, bool)
            is_held_out[bag] = False
            out_of_bag_sums += is_held_out * risk
            out_of_bag_counts += is_held_out
            trees.append(tree)
        risk = np.where(out_of_bag_counts > 0, out_of_bag_sums / out_of_bag_counts.clip(1), data.base_rate)
        return cls.from_trees(trees), _convert_to_logit(risk)

    @classmethod
    def from_trees(cls, estimators: Sequence["DecisionTreeRegressor"]) -> "Forest":
        trees = [estimator.tree_ for estimator in estimators]
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        children = []
        for tree, root in zip(trees, roots, strict=True):
            local_children = np.stack([tree.children_left, tree.children_right], 1)
            children.append(np.where(local_children < 0, -1, local_children + root))
        return cls(
            roots=roots,
            children=np.concatenate(children),
            feature=np.concatenate([tree.feature for tree in trees]),
            threshold=np.concatenate([tree.threshold for tree in trees]),
            risk=np.concatenate([tree.value[:, 0, 0] for tree in trees]),
        )

    def decision_function(self, counts: sparse.csr_array) -> np.ndarray:
        from mehpan_ray.models.baselines.forest_kernel import average_leaf_risks

        matrix = counts.indptr.astype(np.int64), counts.indices.astype(np.int64), counts.data, counts.shape[1]
        risk = average_leaf_risks(matrix, self.roots, self.children, self.feature, self.threshold, self.risk)
        return _convert_to_logit(risk)

    def to_bytes(self) -> bytes:
        return serialize_arrays(
            roots=self.roots, children=self.children, feature=self.feature, threshold=self.threshold, risk=self.risk
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> "Forest":
        arrays = deserialize_arrays(data)
        return cls(arrays["roots"], arrays["children"], arrays["feature"], arrays["threshold"], arrays["risk"])
