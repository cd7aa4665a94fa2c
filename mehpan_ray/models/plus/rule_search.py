"""The greedy search for rules, which adds and removes one code at a time.

Each code is penalized by the prior log odds against selecting it, and a rule is retained only if its gain in log
likelihood exceeds its penalties. So data without interactions yields no rules.
"""

from dataclasses import dataclass
from math import lgamma
from typing import NamedTuple

import numpy as np

from mehpan_ray.models.plus.kernels.effects import TermColumns
from mehpan_ray.models.plus.kernels.rules import (
    HAS_BOTH,
    HAS_FIRST,
    HAS_SECOND,
    ORDER,
    RULE_FEATURE_COUNT,
    MainEffects,
    RuleState,
    compute_toggle_gains,
    find_two_latest_days,
)
from mehpan_ray.models.plus.likelihood import Likelihood
from mehpan_ray.models.plus.rule_initialization import RuleCandidateGenerator, RuleGroups
from mehpan_ray.models.plus.sparse_model import compute_rule_features
from mehpan_ray.models.plus.terms import rank_terms

_MAX_INITIAL_CODES = 200  # of each table, by frequency: the codes that can start a rule
_MAX_MEMBER_CODES = 1500  # likewise, those that can join one
_MAX_PASSES = 8
_MAX_TOGGLES_PER_PASS = 4
_EFFECT_VARIANCE = 0.5
_FEATURE_SUBSETS = [HAS_BOTH], [ORDER], [HAS_FIRST, HAS_SECOND, HAS_BOTH], [HAS_FIRST, HAS_SECOND, HAS_BOTH, ORDER]


@dataclass(eq=False)
class Rule:
    groups: RuleGroups
    effects: np.ndarray  # [RULE_FEATURE_COUNT]
    contribution: np.ndarray  # to each training patient's score, centered
    offset: float = 0.0  # the mean that centering subtracted
    complexity_penalty: float = 0.0  # of its effects, in log likelihood


class _SubsetFit(NamedTuple):
    log_evidence: float
    effects: np.ndarray
    complexity_penalty: float


def _fit_subset(subset: list[int], gradient: np.ndarray, precision: np.ndarray) -> _SubsetFit:
    """Return the Laplace approximation for a rule that has only the features in `subset`."""
    precision = precision[np.ix_(subset, subset)]
    effects = np.zeros(RULE_FEATURE_COUNT, np.float32)
    effects[subset] = np.linalg.solve(precision, gradient[subset])
    log_determinant_term = np.linalg.slogdet(precision * _EFFECT_VARIANCE)[1] / 2
    return _SubsetFit(
        log_evidence=gradient @ effects / 2 - log_determinant_term,
        effects=effects,
        complexity_penalty=log_determinant_term + effects @ effects / _EFFECT_VARIANCE / 2,
    )


def _swap_groups(effects: np.ndarray) -> np.ndarray:
    """Return the effects of the same rule with its two groups exchanged."""
    return np.array([effects[HAS_SECOND], effects[HAS_FIRST], effects[HAS_BOTH], -effects[ORDER]])


class RuleSearch:
    def __init__(
        self, columns: TermColumns, terms_by_table: list[np.ndarray], likelihood: Likelihood, max_rules: int
    ) -> None:
        """`terms_by_table` holds the terms of each table's codes."""
        self.rules: list[Rule] = []
        self._columns = columns
        self._likelihood = likelihood
        self._max_rules = max_rules
        self._patient_count = len(likelihood.score)
        patient_counts = np.diff(columns.offsets)
        ranked = [rank_terms(terms, patient_counts) for terms in terms_by_table]
        self._term_penalty = np.full(len(patient_counts), np.inf)
        for terms in ranked:
            self._term_penalty[terms] = np.log(8 * (np.arange(len(terms)) + 15))
        self._candidates = np.concatenate([terms[:_MAX_MEMBER_CODES] for terms in ranked])
        initial_terms = [terms[:_MAX_INITIAL_CODES] for terms in ranked]
        self._generator = RuleCandidateGenerator(columns, initial_terms, self._patient_count)

    def update_rules(self, main_effects: MainEffects, *, can_add_rules: bool) -> None:
        self.rules = [rule for rule in self.rules if self._optimize_rule(rule, main_effects)]
        if not can_add_rules:
            return
        for groups in self._generator.generate_candidates(self._likelihood.state):
            rule = Rule(groups, np.zeros(RULE_FEATURE_COUNT, np.float32), np.zeros(self._patient_count, np.float32))
            if len(self.rules) < self._max_rules and self._optimize_rule(rule, main_effects):
                self.rules.append(rule)

    def _find_latest_days(self, group: set[int]) -> np.ndarray:
        return find_two_latest_days(self._columns, np.array(list(group)), self._patient_count)

    def _refit_effects(self, rule: Rule) -> None:
        """Take one Newton step, with the subset of features that has the highest evidence."""
        likelihood = self._likelihood
        features = compute_rule_features(*(self._find_latest_days(group)[:, 0] for group in rule.groups))
        centered = likelihood.center_values(features)
        gradient = centered @ (likelihood.gradient + likelihood.negative_hessian * rule.contribution)
        prior_precision = np.eye(RULE_FEATURE_COUNT) / _EFFECT_VARIANCE
        precision = (centered * likelihood.negative_hessian) @ centered.T + prior_precision
        fits = [_fit_subset(subset, gradient, precision) for subset in _FEATURE_SUBSETS]
        _, rule.effects, rule.complexity_penalty = max(fits, key=lambda fit: fit.log_evidence)
        contribution = rule.effects @ centered
        likelihood.shift_scores(contribution - rule.contribution)
        rule.contribution = contribution
        rule.offset = float(rule.effects @ (features[:, 0] - centered[:, 0]))

    def _toggle_members(self, rule: Rule, group_index: int, main_effects: MainEffects) -> bool:
        """Add or remove the codes with the highest gains in one group. Return whether it changed."""
        group = rule.groups[group_index]
        other_group = rule.groups[1 - group_index]
        candidates = self._candidates[~np.isin(self._candidates, list(other_group))]
        for toggle_count in range(_MAX_TOGGLES_PER_PASS):
            state = RuleState(
                is_member=np.isin(np.arange(len(self._term_penalty)), list(group)),
                first_days=self._find_latest_days(group),
                second_days=self._find_latest_days(other_group),
                effects=_swap_groups(rule.effects) if group_index else rule.effects,
            )
            gains = compute_toggle_gains(self._columns, candidates, state, self._likelihood.state, main_effects)
            is_addition = ~state.is_member[candidates]
            gains -= np.where(is_addition, 1, -1) * (self._term_penalty[candidates] - np.log(len(group) + is_addition))
            ranked = np.argsort(-gains, kind="stable")
            candidates = candidates[ranked[(gains[ranked] > 0) & (is_addition[ranked] | (len(group) > 1))]]
            if not len(candidates):
                return toggle_count > 0
            group ^= {int(candidates[0])}
            candidates = candidates[1:]
            self._refit_effects(rule)
        return True

    def _optimize_rule(self, rule: Rule, main_effects: MainEffects) -> bool:
        """Return whether the optimized rule's gain exceeds its penalties. If not, remove it from the scores."""
        self._refit_effects(rule)
        for _ in range(_MAX_PASSES):
            has_changed = [self._toggle_members(rule, group_index, main_effects) for group_index in range(2)]
            if not any(has_changed):
                break
        member_penalty = sum(self._term_penalty[list(group)].sum() - lgamma(len(group) + 1) for group in rule.groups)
        gain = self._likelihood.compute_log_likelihood() - self._likelihood.compute_log_likelihood(-rule.contribution)
        if gain > rule.complexity_penalty + member_penalty:
            return True
        self._likelihood.shift_scores(-rule.contribution)
        return False
