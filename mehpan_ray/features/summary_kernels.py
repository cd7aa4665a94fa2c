"""One pass over a batch of patients' events, which writes their features as the arrays of a CSR matrix.

`column_map[token, statistic]` is a feature's column, or -1 if it is not needed. Zeros are not written.
"""

import numpy as np

from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.kernels.simd import compile_kernel

DAYS_PER_MONTH = 30
DECAY_DAYS = 180
MAX_DECAY_DAYS = 2 * DAYS_PER_YEAR  # older events have no recency weight, which keeps the matrix sparse
COUNT_STATISTIC_COUNT = 5
VALUE_STATISTIC_COUNT = 7
_NONZERO = 1e-6  # stands for a known value of 0, since an absent entry is a missing value
_DECAY_WEIGHTS = np.append(np.exp(-np.arange(MAX_DECAY_DAYS + 1) / DECAY_DAYS), 0)

CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]


@compile_kernel
def summarize_counts(
    offsets: np.ndarray,
    code: np.ndarray,
    kind: np.ndarray,
    days: np.ndarray,
    severity: np.ndarray,
    code_tokens: np.ndarray,
    kind_tokens: np.ndarray,
    column_map: np.ndarray,
) -> CsrArrays:
    """Return log(1 + the sum of a weight) by token. The weights: 1, in a month, in a year, recency and `severity`.

    An event counts towards each of `code_tokens[code]` and `kind_tokens[kind]` that is not negative.
    """
    tokens_per_event = code_tokens.shape[1] + kind_tokens.shape[1]
    token_limits = np.minimum(np.diff(offsets) * tokens_per_event, len(column_map))
    values = np.empty(token_limits.sum() * COUNT_STATISTIC_COUNT, np.float32)  # only the written pages are resident
    columns = np.empty(len(values), np.int32)
    row_offsets = np.zeros(len(offsets), np.int32)
    sums = np.zeros((len(column_map), COUNT_STATISTIC_COUNT), np.float32)
    seen_tokens = np.empty(len(column_map), np.int32)
    size = 0
    for row in range(len(offsets) - 1):
        seen_count = 0
        for event in range(offsets[row], offsets[row + 1]):
            recency = _DECAY_WEIGHTS[min(max(days[event], 0), MAX_DECAY_DAYS + 1)]
            for index in range(tokens_per_event):
                level = index - kind_tokens.shape[1]
                token = kind_tokens[kind[event], index] if level < 0 else code_tokens[code[event], level]
                if token < 0:
                    continue
                if sums[token, 0] == 0:
                    seen_tokens[seen_count] = token
                    seen_count += 1
                sums[token, 0] += 1
                sums[token, 1] += days[event] <= DAYS_PER_MONTH
                sums[token, 2] += days[event] <= DAYS_PER_YEAR
                sums[token, 3] += recency
                sums[token, 4] += severity[event]
        for token in seen_tokens[:seen_count]:
            for statistic in range(COUNT_STATISTIC_COUNT):
                if sums[token, statistic] > 0 and column_map[token, statistic] >= 0:
                    values[size] = np.log(np.float32(1) + sums[token, statistic])
                    columns[size] = column_map[token, statistic]
                    size += 1
                sums[token, statistic] = 0
        row_offsets[row + 1] = size
    return values[:size].copy(), columns[:size].copy(), row_offsets


@compile_kernel
def summarize_values(
    offsets: np.ndarray, token: np.ndarray, days: np.ndarray, score: np.ndarray, column_map: np.ndarray
) -> CsrArrays:
    """Return by token: taken, log count, recency, and the latest, mean, range and yearly trend of `score`.

    Scores that are NaN are skipped, and the latest score is the mean of the last day's.
    """
    values = np.empty(len(token) * VALUE_STATISTIC_COUNT, np.float32)
    columns = np.empty(len(values), np.int32)
    row_offsets = np.zeros(len(offsets), np.int32)
    statistics = np.empty(VALUE_STATISTIC_COUNT)
    size = 0
    for row in range(len(offsets) - 1):
        events = offsets[row] + np.argsort(token[offsets[row] : offsets[row + 1]], kind="mergesort")
        end = 0
        while end < len(events):
            start = end
            count = last_count = 0
            last_day = -1
            last_sum = score_sum = year_sum = year_square_sum = product_sum = 0.0
            low, high = np.inf, -np.inf
            while end < len(events) and token[events[end]] == token[events[start]]:
                event = events[end]
                end += 1
                if np.isnan(score[event]):
                    continue
                if days[event] != last_day:
                    last_day, last_count, last_sum = days[event], 0, 0.0
                year = -days[event] / DAYS_PER_YEAR
                count += 1
                last_count += 1
                last_sum += score[event]
                score_sum += score[event]
                year_sum += year
                year_square_sum += year * year
                product_sum += year * score[event]
                low, high = min(low, score[event]), max(high, score[event])
            statistics[:] = 0
            statistics[0] = 1
            statistics[1] = np.log(end - start)
            statistics[2] = _DECAY_WEIGHTS[min(max(days[events[end - 1]], 0), MAX_DECAY_DAYS + 1)]
            if count > 0:
                statistics[3] = last_sum / last_count or _NONZERO
                statistics[4] = score_sum / count or _NONZERO
            if count > 1:
                statistics[5] = high - low or _NONZERO
            if count > last_count:
                # The 1 shrinks the slope between close dates, which is mostly noise.
                slope = (product_sum - year_sum * score_sum / count) / (1 + year_square_sum - year_sum**2 / count)
                statistics[6] = slope or _NONZERO
            for statistic in range(VALUE_STATISTIC_COUNT):
                if statistics[statistic] != 0 and column_map[token[events[start]], statistic] >= 0:
                    values[size] = statistics[statistic]
                    columns[size] = column_map[token[events[start]], statistic]
                    size += 1
        row_offsets[row + 1] = size
    return values[:size].copy(), columns[:size].copy(), row_offsets
