"""The dense layers, forward and backward, in NumPy: at the default sizes, autograd would cost more than they do."""

import numpy as np

from mehpan_ray.models.mehpan.flat_layout import ArraysByName

_LAYERS = "first", "second", "output"


class NumpyHead:
    def __init__(self, weights: ArraysByName, gradients: ArraysByName) -> None:
        self._weights, self._gradients = (
            [(arrays[f"{layer}.weight"], arrays[f"{layer}.bias"]) for layer in _LAYERS]
            for arrays in (weights, gradients)
        )

    def forward(self, contexts: np.ndarray) -> np.ndarray:
        self._inputs = [contexts]
        *hidden_layers, (output_matrix, output_bias) = self._weights
        for matrix, bias in hidden_layers:
            values = self._inputs[-1] @ matrix.T + bias
            self._inputs.append(np.maximum(values, np.exp(np.minimum(values, 0)) - 1))  # ELU
        return self._inputs[-1] @ output_matrix.T + output_bias

    def backward(self, d_values: np.ndarray) -> np.ndarray:
        """Add to the weights' gradients, and return the gradient of the contexts."""
        for index in reversed(range(len(_LAYERS))):
            d_matrix, d_bias = self._gradients[index]
            d_matrix += d_values.T @ self._inputs[index]
            d_bias += d_values.sum(0)
            d_values = d_values @ self._weights[index][0]
            if index:
                d_values *= np.minimum(self._inputs[index] + 1, 1)  # ELU's derivative, from its result
        return d_values
