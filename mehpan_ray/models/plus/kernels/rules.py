"""The sparse model's rules: the statistics of each pair of codes, and the gain from changing a group's members."""

from typing import NamedTuple

import numpy as np

from mehpan_ray.kernels.simd import compile_inline, compile_kernel, prefetch
from mehpan_ray.models.plus.kernels.effects import GRADIENT, NEGATIVE_HESSIAN, TermColumns

NO_EVENT_DAYS = 10**7
HAS_FIRST, HAS_SECOND, HAS_BOTH, ORDER = range(4)  # a rule's features
RULE_FEATURE_COUNT = 4
# A patient's row in a toggle table: the change in the logit if the toggled code's day is below, at or above the pivot,
# then the pivot and the derivatives. A row is half of a cache line.
_BELOW, _AT, _ABOVE, _PIVOT_DAY, _GRADIENT, _NEGATIVE_HESSIAN = range(6)
_TOGGLE_COLUMN_COUNT = 8
_PREFETCH_DISTANCE = np.uintp(32)  # in entries


class RuleState(NamedTuple):
    """A rule whose first group is being changed."""

    is_member: np.ndarray  # bool [term], of the first group
    first_days: np.ndarray  # `find_two_latest_days` of the first group
    second_days: np.ndarray  # likewise, of the second
    effects: np.ndarray  # [RULE_FEATURE_COUNT]


class MainEffects(NamedTuple):
    """The codes' individual effects, which may change when a code joins or leaves a group."""

    contributions: np.ndarray  # [entry], to its patient's logit
    shift_variance: np.ndarray  # [term]: the prior variance of a change in its effect


@compile_kernel
def find_two_latest_days(columns: TermColumns, members: np.ndarray, patient_count: int) -> np.ndarray:
    """Return [patient, 2]: the days since the latest of the terms `members`, and since the second latest."""
    days = np.full((patient_count, 2), NO_EVENT_DAYS, np.int32)
    for term in members:
        for entry in range(columns.offsets[term], columns.offsets[term + 1]):
            patient = columns.patient[entry]
            day = columns.days[entry]
            days[patient, 1] = min(days[patient, 1], max(days[patient, 0], day))
            days[patient, 0] = min(days[patient, 0], day)
    return days


@compile_inline
def _compute_first_group_effect(effects: np.ndarray, first_day: int, second_day: int) -> np.float32:
    interaction = effects[HAS_BOTH] + effects[ORDER] * np.float32(np.sign(second_day - first_day))
    return np.float32(first_day < NO_EVENT_DAYS) * (
        effects[HAS_FIRST] + np.float32(second_day < NO_EVENT_DAYS) * interaction
    )


@compile_kernel
def _build_toggle_tables(rule: RuleState, state: np.ndarray) -> np.ndarray:
    """Return [2, patient, column]: the table for adding a code to the first group, then that for removing one."""
    _, first_days, second_days, effects = rule
    tables = np.zeros((2, len(state), _TOGGLE_COLUMN_COUNT), np.float32)
    for patient in range(len(state)):
        first_day, second_day = first_days[patient, 0], second_days[patient, 0]
        effect = _compute_first_group_effect(effects, first_day, second_day)
        tables[0, patient, _PIVOT_DAY] = second_day
        for column in (_BELOW, _AT, _ABOVE):
            new_day = min(first_day, second_day + column - _AT)
            tables[0, patient, column] = _compute_first_group_effect(effects, new_day, second_day) - effect
        tables[1, patient, _PIVOT_DAY] = first_day
        tables[1, patient, _AT] = _compute_first_group_effect(effects, first_days[patient, 1], second_day) - effect
        for index in range(2):
            tables[index, patient, _GRADIENT] = state[patient, GRADIENT]
            tables[index, patient, _NEGATIVE_HESSIAN] = state[patient, NEGATIVE_HESSIAN]
    return tables


@compile_kernel
def compute_toggle_gains(
    columns: TermColumns, candidates: np.ndarray, rule: RuleState, state: np.ndarray, main_effects: MainEffects
) -> np.ndarray:
    """Return the second-order gain in log likelihood if each candidate joins the rule's first group, or leaves it.

    A code's main effect may be a proxy for its membership, so the gain is the larger of two: with that effect
    shifted, and with it removed.
    """
    tables = _build_toggle_tables(rule, state)
    patients, days = columns.patient, columns.days
    last_entry = np.uintp(len(patients) - 1)
    contributions, shift_variance = main_effects
    gains = np.empty(len(candidates))
    for index, term in enumerate(candidates):
        table = tables[np.intp(rule.is_member[term])]
        gain = gain_if_removed = gradient_before = gradient_after = information = 0.0
        for entry in range(np.uintp(columns.offsets[term]), np.uintp(columns.offsets[term + 1])):
            prefetch(table, patients[min(entry + _PREFETCH_DISTANCE, last_entry)], 0)
            patient = np.uintp(patients[entry])
            day, pivot_day = np.float32(days[entry]), table[patient, _PIVOT_DAY]
            change = np.float64(table[patient, np.uintp(day >= pivot_day) + np.uintp(day > pivot_day)])
            change_if_removed = change - contributions[entry]
            gradient = np.float64(table[patient, _GRADIENT])
            hessian = np.float64(table[patient, _NEGATIVE_HESSIAN])
            gain += change * (gradient - hessian * change / 2)
            gain_if_removed += change_if_removed * (gradient - hessian * change_if_removed / 2)
            gradient_before += gradient
            gradient_after += gradient - hessian * change
            information += hessian
        shift_gain = (gradient_after**2 - gradient_before**2) / (information + 1 / shift_variance[term]) / 2
        gains[index] = max(gain + shift_gain, gain_if_removed)
    return gains


@compile_kernel
def sum_pair_statistics(
    offsets: np.ndarray, code: np.ndarray, days: np.ndarray, weight: np.ndarray, state: np.ndarray, code_count: int
) -> np.ndarray:
    """Return [code, higher code, 4]: the gradient and negative Hessian for co-occurrence, then for order."""
    sums = np.zeros((code_count, code_count, 4), np.float32)
    for patient in range(len(offsets) - 1):
        for i in range(offsets[patient], offsets[patient + 1]):
            row = sums[code[i]]
            for k in range(i + 1, offsets[patient + 1]):
                sign = np.float32(np.sign(days[k] - days[i]))
                other_code = code[k]
                pair_weight = weight[i] * weight[k]
                gradient = state[patient, GRADIENT] * pair_weight
                hessian = state[patient, NEGATIVE_HESSIAN] * pair_weight * pair_weight
                row[other_code, 0] += gradient
                row[other_code, 1] += hessian
                row[other_code, 2] += gradient * sign
                row[other_code, 3] += hessian * sign * sign
    return sums
