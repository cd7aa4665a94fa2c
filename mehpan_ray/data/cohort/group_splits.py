"""The test sets of --split-by: one for each value of a `patients` column that has enough cases and controls."""

import numpy as np

from mehpan_ray.data.packed import Cohort
from mehpan_ray.data.schema import MIN_CLASS_COUNT, NONE
from mehpan_ray.errors import UserError

MAX_TEST_GROUP_COUNT = 100
MIN_GROUP_CLASS_COUNT = 10  # of cases, and of controls, for a value to be tested
UNKNOWN_GROUP = ""


def select_test_groups(cohort: Cohort, column: str) -> list[str]:
    """Return the tested values in ascending order. Patients with any other known value only train."""
    values, indices = np.unique(cohort.groups[column], return_inverse=True)
    masks = cohort.outcomes.is_case, cohort.outcomes.label == NONE
    counts = np.stack([np.bincount(indices[mask], minlength=len(values)) for mask in masks], axis=1)
    counts[values == UNKNOWN_GROUP] = 0
    is_tested = counts.min(1) >= MIN_GROUP_CLASS_COUNT
    if not 2 <= is_tested.sum() <= MAX_TEST_GROUP_COUNT:
        raise UserError(
            f"--split-by needs 2 to {MAX_TEST_GROUP_COUNT} values with at least {MIN_GROUP_CLASS_COUNT} cases and "
            f"{MIN_GROUP_CLASS_COUNT} controls each. Of the {(values != UNKNOWN_GROUP).sum():,} values of {column}, "
            f"{is_tested.sum():,} have them. Give a column with fewer, larger groups, or use the default splits."
        )
    for value, (case_count, control_count) in zip(values[is_tested], counts.sum(0) - counts[is_tested], strict=True):
        if min(case_count, control_count) < MIN_CLASS_COUNT:
            raise UserError(
                f"--split-by {column} leaves {case_count:,} cases and {control_count:,} controls to train on when "
                f"{str(value)!r} is tested, and needs {MIN_CLASS_COUNT} of each. Use the default splits."
            )
    return values[is_tested].tolist()


def describe_untested_patients(cohort: Cohort, column: str, test_groups: list[str]) -> list[str]:
    """Return a sentence for each kind of patient that no split tests. It holds no count of patients."""
    untested = set(np.unique(cohort.groups[column]).tolist()) - set(test_groups)
    sentences = []
    if small_group_count := len(untested - {UNKNOWN_GROUP}):
        sentences.append(
            f"Values of {column} with fewer than {MIN_GROUP_CLASS_COUNT} cases or controls are trained on and never "
            f"tested ({small_group_count:,} of {small_group_count + len(test_groups):,} values)."
        )
    if UNKNOWN_GROUP in untested:
        sentences.append(f"Patients with no {column} may belong to any value, so only the final fit uses them.")
    return sentences
