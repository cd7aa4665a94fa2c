"""A difference between the patients to score and a model's study, and the limits that all input checks share."""

from typing import NamedTuple

from scipy.special import bdtr

MIN_PATIENT_COUNT = 10  # fewer patients may all be atypical by chance
MIN_COVERAGE_RATIO = 2 / 3  # of the extract's coverage to the study's
MAX_P_VALUE = 1e-3


class Mismatch(NamedTuple):
    """`message` has no value of a single patient. A mismatch that is not conclusive is a warning."""

    message: str
    is_conclusive: bool


def is_coverage_low(present_count: int, patient_count: int, expected_coverage: float) -> bool:
    return bool(
        present_count < MIN_COVERAGE_RATIO * expected_coverage * patient_count
        and bdtr(present_count, patient_count, expected_coverage) <= MAX_P_VALUE
    )
