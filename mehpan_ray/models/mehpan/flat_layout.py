"""The mapping between a network's parameters and the flat array, transposed and padded, that kernels read."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mehpan_ray.models.mehpan.config import NetworkConfig
from mehpan_ray.models.mehpan.network import Network

ArraysByName = dict[str, np.ndarray]


class FlatLayout:
    """`arrange_weights` maps the parameters to groups of named arrays, by moving elements and padding with zeros.

    It is applied once, to the elements' indices. Padding has a zero gradient, so it remains zero in training.
    """

    def __init__(
        self, network: Network, arrange_weights: Callable[[ArraysByName, NetworkConfig], list[ArraysByName]]
    ) -> None:
        indices_by_name = {}
        start = 1
        for name, weight in network.named_parameters():
            indices_by_name[name] = np.arange(start, start + weight.numel()).reshape(weight.shape)
            start += weight.numel()
        groups = arrange_weights(indices_by_name, network.config)
        self._shapes = [{name: array.shape for name, array in group.items()} for group in groups]
        # For each element of the flat array, 1 + its index in the parameter vector, or 0 for padding.
        self.source_indices = np.concatenate([array.ravel() for group in groups for array in group.values()])

    def create_views(self, flat: Any) -> list[dict[str, Any]]:
        """Return the groups of `arrange_weights`, as views of the array or tensor `flat`."""
        groups = []
        start = 0
        for shapes in self._shapes:
            group = {}
            for name, shape in shapes.items():
                group[name] = flat[start : start + math.prod(shape)].reshape(shape)
                start += math.prod(shape)
            groups.append(group)
        return groups

    def to_flat(self, parameter_vector: np.ndarray) -> np.ndarray:
        return np.concatenate([np.zeros(1, parameter_vector.dtype), parameter_vector])[self.source_indices]

    def to_parameter_vector(self, flat: np.ndarray) -> np.ndarray:
        vector = np.empty(self.source_indices.max() + 1, flat.dtype)
        vector[self.source_indices] = flat
        return vector[1:]
