"""The sparse model's design matrix, stored by term, and the coordinate ascent pass over the terms' effects."""

from typing import NamedTuple

import numpy as np

from mehpan_ray.kernels.simd import LANES, add, compile_inline, compile_kernel, load, store, sum_lanes, zeros

MEASURE_COUNT = 32
FIXED_POINT_SCALE = 20  # in training, a measure is stored as a uint8 multiple of 1 / FIXED_POINT_SCALE
MAX_MEASURE = 63
PRIOR_SCALES = 0.15, 0.4, 1.0  # prior standard deviations of a nonzero effect
GRADIENT, NEGATIVE_HESSIAN, SCORE, LOWER_BOUND, UPPER_BOUND, WEIGHT = range(6)  # the columns of `Likelihood.state`
STATE_COLUMN_COUNT = 6
_MAX_STEP = 3  # in one patient's logit
_MAX_LINEARIZED_STEP = 0.05  # after a step up to this size, the gradient is extrapolated instead of recomputed


class Entries(NamedTuple):
    """Rows of measures, ordered by patient, and the terms that each row is added to."""

    patient: np.ndarray  # [entry]
    terms: np.ndarray  # [entry, any number]
    days: np.ndarray  # [entry]
    measures: np.ndarray  # float32 [entry, MEASURE_COUNT]


class TermColumns(NamedTuple):
    """A compressed sparse column matrix, with one entry for each term and each patient who has it."""

    offsets: np.ndarray  # [term + 1]
    patient: np.ndarray  # [entry]
    days: np.ndarray  # [entry], since the term's last event
    measures: np.ndarray  # uint8 [entry, MEASURE_COUNT]


@compile_kernel
def scatter_entries(entries: Entries, first_patient: int, ends: np.ndarray, columns: TermColumns) -> None:
    """Append `entries` to each term's column at `ends[term]`. If `columns` is empty, only advance `ends`."""
    last_patient = np.full(len(ends), -1)
    for i, patient in enumerate(entries.patient):
        for term in entries.terms[i]:
            is_new = last_patient[term] != patient
            last_patient[term] = patient
            ends[term] += is_new
            if len(columns.patient):
                entry = ends[term] - 1
                if is_new:  # a patient's entries are ordered newest first
                    columns.patient[entry] = first_patient + patient
                    columns.days[entry] = entries.days[i]
                for j in range(MEASURE_COUNT):
                    total = columns.measures[entry, j] + np.int32(entries.measures[i, j] * FIXED_POINT_SCALE + 0.5)
                    columns.measures[entry, j] = min(total, 255)


@compile_inline
def _update_patient_derivatives(state: np.ndarray, patient: int, shift: float) -> None:
    """Differentiate the log probability that the score plus logistic noise is within the patient's bounds.

    The derivatives are evaluated at `score + shift`, where `shift` is the pending change of the intercept. The
    gradient is then extrapolated back to `score`.
    """
    score = state[patient, SCORE] + shift
    weight = state[patient, WEIGHT]
    lower_cdf = 1 / (1 + np.exp(score - state[patient, LOWER_BOUND]))
    upper_cdf = 1 / (1 + np.exp(score - state[patient, UPPER_BOUND]))
    state[patient, NEGATIVE_HESSIAN] = weight * (lower_cdf * (1 - lower_cdf) + upper_cdf * (1 - upper_cdf) + 1e-6)
    state[patient, GRADIENT] = weight * (lower_cdf + upper_cdf - 1) + state[patient, NEGATIVE_HESSIAN] * shift


@compile_kernel
def update_derivatives(state: np.ndarray) -> None:
    for patient in range(len(state)):
        _update_patient_derivatives(state, patient, 0.0)


@compile_inline
def _compute_dot_product(measures: np.ndarray, entry: int, effects: np.ndarray, row: int) -> np.float32:
    products = zeros()
    for j in range(0, MEASURE_COUNT, LANES):
        products += load(measures, entry, j) * load(effects, row, j)
    return sum_lanes(products) * np.float32(1 / FIXED_POINT_SCALE)


@compile_kernel
def compute_entry_contributions(columns: TermColumns, effects: np.ndarray) -> np.ndarray:
    """Return what each entry adds to its patient's logit."""
    contributions = np.empty(len(columns.patient), np.float32)
    for term in range(len(effects)):
        for entry in range(columns.offsets[term], columns.offsets[term + 1]):
            contributions[entry] = _compute_dot_product(columns.measures, entry, effects, term)
    return contributions


@compile_inline
def _compute_posterior(
    gradients: np.ndarray, precisions: np.ndarray, prior: np.ndarray, evidence: np.ndarray, mean: np.ndarray
) -> None:
    """Write the posterior `mean`, and the unnormalized `evidence` for zero and for each scale and measure."""
    max_exponent = np.max(gradients**2 / (precisions + 1 / PRIOR_SCALES[-1] ** 2)) / 2
    evidence[0] = np.exp(-max_exponent)
    mean[:] = 0
    for scale_index, scale in enumerate(PRIOR_SCALES):
        for j in range(MEASURE_COUNT):
            variance = 1 / (precisions[j] + 1 / scale**2)
            component = 1 + scale_index * MEASURE_COUNT + j
            evidence[component] = np.exp(gradients[j] ** 2 * variance / 2 - max_exponent) * np.sqrt(variance) / scale
            mean[j] += prior[component] * evidence[component] * gradients[j] * variance
    mean /= np.sum(prior * evidence)


@compile_kernel
def run_coordinate_ascent_pass(
    columns: TermColumns,
    order: np.ndarray,
    prior: np.ndarray,
    state: np.ndarray,
    effects: np.ndarray,
    evidence: np.ndarray,
) -> None:
    """Set the effect of each term in `order` to its posterior mean, given the other terms and a free intercept."""
    offsets, patients, _, measures = columns
    total_gradient = state[:, GRADIENT].astype(np.float64).sum()
    total_hessian = state[:, NEGATIVE_HESSIAN].astype(np.float64).sum()
    sums = np.empty((3, MEASURE_COUNT), np.float32)  # of x * gradient, x * hessian and x² * hessian
    step = np.empty((1, MEASURE_COUNT), np.float32)
    score_changes = np.empty(len(state), np.float32)
    for term in order:
        start, stop = offsets[term], offsets[term + 1]
        gradient_without_term = total_gradient
        sums[:] = 0
        for entry in range(start, stop):
            gradient = state[patients[entry], GRADIENT]
            hessian = state[patients[entry], NEGATIVE_HESSIAN]
            explained = hessian * _compute_dot_product(measures, entry, effects, term)
            gradient_without_term += explained
            for j in range(0, MEASURE_COUNT, LANES):
                value = load(measures, entry, j) * (1 / FIXED_POINT_SCALE)
                add(sums, 0, j, value * (gradient + explained))
                add(sums, 1, j, value * hessian)
                add(sums, 2, j, value * value * hessian)
        means = sums[1] / total_hessian
        precisions = np.maximum(sums[2] - means * sums[1], 0)
        gradients = sums[0] - sums[1] * (gradient_without_term / total_hessian)
        _compute_posterior(gradients, precisions, prior[term], evidence[term], step[0])

        max_change = np.float32(_MAX_STEP)
        for j in range(0, MEASURE_COUNT, LANES):
            store(step, 0, j, load(step, 0, j) - load(effects, term, j))
        for entry in range(start, stop):
            score_changes[entry - start] = _compute_dot_product(measures, entry, step, 0)
            max_change = max(max_change, abs(score_changes[entry - start]))
        step_size = np.float32(_MAX_STEP) / max_change
        effects[term] += step_size * step[0]
        shift = (total_gradient - step_size * np.sum(step[0] * sums[1])) / total_hessian
        for entry in range(start, stop):
            patient = patients[entry]
            change = step_size * score_changes[entry - start]
            gradient = state[patient, GRADIENT]
            hessian = state[patient, NEGATIVE_HESSIAN]
            state[patient, SCORE] += change
            state[patient, GRADIENT] -= hessian * change
            if abs(change) > _MAX_LINEARIZED_STEP:
                _update_patient_derivatives(state, patient, shift)
            total_gradient += state[patient, GRADIENT] - gradient
            total_hessian += state[patient, NEGATIVE_HESSIAN] - hessian
