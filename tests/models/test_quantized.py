import numpy as np
import pytest

from mehpan_ray.kernels.quantized import add_weight_gradient, apply_training_affine, prepare_weights

SHAPES = [(1, 48, 48), (7, 64, 192), (97, 192, 64), (200, 528, 80), (5, 16, 48)]  # rows, inputs, outputs
GENERATORS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "constant": lambda rng, shape: np.full(shape, -3.0),  # the largest possible integer sums
    "one entry": lambda rng, shape: np.eye(*shape) * 1e4,  # the largest possible integers
    "tiny": lambda rng, shape: rng.normal(size=shape) * 1e-9,
    "zero": lambda rng, shape: np.zeros(shape),
}


def generate_matrices(name, *shapes):
    rng = np.random.default_rng(0)
    return [GENERATORS[name](rng, shape).astype(np.float32) for shape in shapes]


def assert_close_to_product(actual, left, right, addend):
    product = left.astype(np.float64) @ right
    np.testing.assert_allclose(actual, product + addend, rtol=0, atol=2e-3 * np.abs(product).max())


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize(("row_count", "input_count", "output_count"), SHAPES)
def test_training_products_match_numpy(name, row_count, input_count, output_count):
    shapes = (row_count, input_count), (input_count, output_count), (row_count, output_count)
    inputs, weights, d_outputs = generate_matrices(name, *shapes)
    bias = inputs[:1] @ weights
    outputs = np.empty_like(d_outputs)
    apply_training_affine(outputs, inputs, prepare_weights(weights), bias, outputs[:0])
    assert_close_to_product(outputs, inputs, weights, bias)
    initial_gradient = inputs[:1].T @ d_outputs[:1]
    gradient = initial_gradient.copy()
    add_weight_gradient(gradient, inputs, d_outputs)
    assert_close_to_product(gradient, inputs.T, d_outputs, initial_gradient)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand_index", [0, 1])
def test_nonfinite_operand_is_not_hidden(value, operand_index):
    inputs, weights = operands = generate_matrices("normal", (64, 64), (64, 64))
    operands[operand_index][3, 5] = value
    outputs, gradient = np.zeros((2, 64, 64), np.float32)
    apply_training_affine(outputs, inputs, prepare_weights(weights), outputs, outputs[:0])
    add_weight_gradient(gradient, inputs, weights)
    assert not np.isfinite(outputs).all()
    assert not np.isfinite(gradient).all()
