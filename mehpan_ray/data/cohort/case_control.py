"""Draws the controls' times since entry, so that the length of a record does not reveal the label."""

import numpy as np

MAX_UNMATCHED_FRACTION = 0.05  # of the cases' times since entry, which need no matching control
COUNT_DECAY = 0.9  # of the control count, while too many times stay unmatched


def match_control_times(times: np.ndarray, min_times: np.ndarray, max_times: np.ndarray) -> np.ndarray:
    """Return for each control a time within its limits, or -1, so that together they have the distribution of `times`.

    Independent draws among the times within each control's limits would give the controls shorter records than the
    cases. So quantiles of `times` are assigned, longest first, to as many controls as the limits allow.
    """
    if not len(times):
        return np.full(len(max_times), -1)
    times = np.sort(times)
    required_fraction = 1 - np.arange(len(times)) / len(times) - MAX_UNMATCHED_FRACTION
    eligible_counts = len(max_times) - np.searchsorted(np.sort(max_times), times)
    is_required = required_fraction > 0
    count = int(min(len(max_times), (eligible_counts[is_required] / required_fraction[is_required]).min()))
    while True:
        target_times = times[(2 * np.arange(count) + 1) * len(times) // max(2 * count, 1)][::-1]
        control_times = _assign_times(target_times, min_times, max_times)
        # The first count allows for the upper limits only.
        if not min_times.any() or np.count_nonzero(control_times >= 0) >= (1 - MAX_UNMATCHED_FRACTION) * count:
            return control_times
        count = int(COUNT_DECAY * count)


def _assign_times(target_times: np.ndarray, min_times: np.ndarray, max_times: np.ndarray) -> np.ndarray:
    """Give each of `target_times`, which descend, to a random unassigned control whose limits include it."""
    control_times = np.full(len(max_times), -1)
    pending_controls = np.argsort(max_times, kind="stable").tolist()
    available_controls: list[int] = []
    min_time, max_time = min_times.tolist(), max_times.tolist()
    uniform_samples = np.random.default_rng(0).random(len(target_times)).tolist()
    for time, uniform_sample in zip(target_times.tolist(), uniform_samples, strict=True):
        while pending_controls and max_time[pending_controls[-1]] >= time:
            available_controls.append(pending_controls.pop())
        while available_controls:
            draw = int(uniform_sample * len(available_controls))
            available_controls[draw], available_controls[-1] = available_controls[-1], available_controls[draw]
            if min_time[control := available_controls.pop()] <= time:  # else no later target suits it either
                control_times[control] = time
                break
    return control_times
