"""Disclosure control: outside private/, no count is under MIN_CELL_SIZE, and no such count follows by subtraction."""

import numpy as np

MIN_CELL_SIZE = 10


def _is_small(counts: np.ndarray) -> np.ndarray:
    return (counts > 0) & (counts < MIN_CELL_SIZE)


def _suppress_next_smallest(mask: np.ndarray, counts: np.ndarray) -> bool:
    """Add the smallest visible nonzero count to `mask`. Return False if there is none."""
    visible = np.flatnonzero(~mask & (counts > 0))
    mask[visible[np.argsort(counts[visible], kind="stable")[:1]]] = True
    return len(visible) > 0


def suppress_marginals(counts: np.ndarray) -> np.ndarray:
    """Return the mask of the parts of a known total to suppress; the suppressed parts sum to MIN_CELL_SIZE or more."""
    mask = _is_small(counts)
    while 0 < counts[mask].sum() < MIN_CELL_SIZE and _suppress_next_smallest(mask, counts):
        pass
    return mask


def suppress_cells(counts: np.ndarray) -> np.ndarray:
    """Return the mask of a cross table's cells to suppress, given `suppress_marginals` on its margins.

    The mask is a rectangle whose rows and columns each sum to MIN_CELL_SIZE or more, so no cell is determined.
    """
    rows = _is_small(counts).any(1) | suppress_marginals(counts.sum(1))
    columns = _is_small(counts).any(0) | suppress_marginals(counts.sum(0))

    def extend_mask(line_mask: np.ndarray, other_mask: np.ndarray, table: np.ndarray) -> bool:
        is_sufficient = line_mask.sum() >= 2 and (table[line_mask][:, other_mask].sum(0) >= MIN_CELL_SIZE).all()
        return not is_sufficient and _suppress_next_smallest(line_mask, table.sum(1))

    while rows.any() and (extend_mask(rows, columns, counts) | extend_mask(columns, rows, counts.T)):
        pass
    return np.outer(rows, columns)


def suppress_flow_counts(patients: np.ndarray) -> np.ndarray:
    """Return the mask of a decreasing flow's counts to suppress, so that no visible difference is small."""
    mask, next_count = np.zeros(len(patients), bool), 0
    for step in reversed(range(len(patients))):
        mask[step] = 0 < patients[step] - next_count < MIN_CELL_SIZE
        next_count = next_count if mask[step] else patients[step]
    return mask


def find_group_starts(cases: np.ndarray, controls: np.ndarray, max_group_count: int) -> np.ndarray:
    """Merge adjacent bins into up to about `max_group_count` groups, each with MIN_CELL_SIZE cases and controls."""
    totals = np.column_stack([cases, controls, cases + controls]).cumsum(0)
    minimums = np.array([MIN_CELL_SIZE, MIN_CELL_SIZE, 0.9 * totals[-1, 2] / max_group_count])
    starts, previous_totals = [0], np.zeros(3)
    for index, running_totals in enumerate(totals):
        if (running_totals - previous_totals >= minimums).all() and (totals[-1] - running_totals >= minimums).all():
            starts.append(index + 1)
            previous_totals = running_totals
    return np.array(starts)
