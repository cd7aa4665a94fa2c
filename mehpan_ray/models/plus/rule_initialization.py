"""Initial groups for the rule search: pairs of codes, and blocks of pairs, with large residual interactions."""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from mehpan_ray.models.plus.kernels.effects import TermColumns
from mehpan_ray.models.plus.kernels.rules import sum_pair_statistics

RuleGroups = tuple[set[int], set[int]]
_MAX_BLOCKS_PER_ROUND = 2  # for each pair of tables
# The model of a block: the mean z-score of its pairs, the size of its groups, and the prior log odds against a member.
_BLOCK_Z_SCORE = 1.2
_BLOCK_SIZE = 5
_MEMBER_PENALTY = 3.5
_MEAN_FIELD_STEP_COUNT = 16
_NORMALIZED_STEP_COUNT = 4  # the first steps rescale the groups, since one code is too little evidence to add others
_MIN_LOG_ODDS = -30


class _Block(NamedTuple):
    log_evidence: float
    row_mask: np.ndarray
    column_mask: np.ndarray


def _find_blocks(z_scores: np.ndarray, *, is_same_table: bool) -> list[_Block]:
    """Return a submatrix with high `z_scores` for each column, by mean-field iteration starting from that column."""
    z_scores = z_scores - z_scores.mean(0)
    gain = _BLOCK_Z_SCORE * (z_scores - z_scores.mean(1, keepdims=True)) - _BLOCK_Z_SCORE**2 / 2
    if is_same_table:
        np.fill_diagonal(gain, _MIN_LOG_ODDS)
    membership = np.eye(z_scores.shape[1], dtype=np.float32)
    log_odds = []
    for step in range(_MEAN_FIELD_STEP_COUNT):
        log_odds.append((gain.T if step % 2 else gain) @ membership - _MEMBER_PENALTY)
        membership = expit(log_odds[-1].clip(_MIN_LOG_ODDS))
        if step < _NORMALIZED_STEP_COUNT:
            membership *= _BLOCK_SIZE / membership.sum(0)
    rows, columns = log_odds[-2:]
    row_terms = np.logaddexp(0, rows) - expit(rows) * (rows + _MEMBER_PENALTY)
    log_evidence = np.logaddexp(0, columns).sum(0) + row_terms.sum(0)
    return list(map(_Block, log_evidence, rows.T > 0, columns.T > 0))


class RuleCandidateGenerator:
    def __init__(self, columns: TermColumns, terms_by_table: list[np.ndarray], patient_count: int) -> None:
        """`terms_by_table` holds the terms of each table's most frequent codes."""
        table_count = len(terms_by_table)
        self._terms = np.concatenate(terms_by_table)
        term_table = np.repeat(np.arange(table_count), [len(terms) for terms in terms_by_table])
        self._indices_by_table = [np.flatnonzero(term_table == table) for table in np.unique(term_table)]
        shape = len(columns.offsets) - 1, patient_count
        self._days = sparse.csr_array((columns.days, columns.patient, columns.offsets), shape)[self._terms].tocsc()
        # A long history has a group regardless of any one of its codes, so its codes get a lower weight.
        entry_patient = np.repeat(np.arange(patient_count), np.diff(self._days.indptr))
        entry_history = entry_patient * table_count + term_table[self._days.indices]
        lengths = np.bincount(entry_history, minlength=patient_count * table_count).reshape(-1, table_count)
        self._weight = (1 / (lengths / lengths.mean(0).clip(1e-3) + 0.5)).astype(np.float32).ravel()[entry_history]
        self._is_proposed = np.eye(len(self._terms), dtype=bool)

    def _propose_block(self, rows: np.ndarray, columns: np.ndarray) -> list[RuleGroups]:
        """Return the block's groups, or none if they overlap or at least half of its pairs were proposed before."""
        is_proposed = self._is_proposed[np.ix_(rows, columns)]
        if 2 * is_proposed.sum() >= is_proposed.size or np.isin(rows, columns).any():
            return []
        self._is_proposed[np.ix_(rows, columns)] = self._is_proposed[np.ix_(columns, rows)] = True
        return [(set(self._terms[rows].tolist()), set(self._terms[columns].tolist()))]

    def generate_candidates(self, state: np.ndarray) -> list[RuleGroups]:
        """Return, for each pair of tables, the best new blocks and the best new pair under `Likelihood.state`."""
        days = self._days
        sums = sum_pair_statistics(days.indptr, days.indices, days.data, self._weight, state, len(self._terms))
        both, order = np.moveaxis(sums[..., 0::2] / np.sqrt(sums[..., 1::2] + 1), 2, 0)
        all_z_scores = np.stack([both + both.T, -both - both.T, order - order.T])
        candidates = []
        for rows, columns in combinations_with_replacement(self._indices_by_table, 2):
            z_scores = all_z_scores[:, rows][:, :, columns]
            blocks = [block for matrix in z_scores for block in _find_blocks(matrix, is_same_table=rows is columns)]
            block_candidates: list[RuleGroups] = []
            for block in sorted(blocks, key=lambda block: -block.log_evidence):
                if len(block_candidates) == _MAX_BLOCKS_PER_ROUND:
                    break
                block_candidates += self._propose_block(rows[block.row_mask], columns[block.column_mask])
            new_z_scores = z_scores.max(0) * ~self._is_proposed[np.ix_(rows, columns)]
            row, column = np.unravel_index(new_z_scores.argmax(), new_z_scores.shape)
            candidates += block_candidates + self._propose_block(rows[[row]], columns[[column]])
        return candidates
