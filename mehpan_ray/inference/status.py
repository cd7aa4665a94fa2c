"""Each patient's status: whether there is a score, and whether it applies."""

import numpy as np

from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.data.unlabelled import UnlabelledPatients
from mehpan_ray.inference.profile import INACTIVE_DAYS, InputProfile

MAX_UNOBSERVED_DAYS = DAYS_PER_YEAR
UNSCORED_STATUSES = ("dead", "no_records", "stale")
STATUS_NOTES = {
    "dead": "have died, and have no score",
    "no_records": "have no usable record on or before the date of scoring, and have no score",
    "stale": "have no recent record or observation as of --as-of, and have no score. Try an earlier date",
    "prior_outcome": "already have an outcome code: their scores do not apply",
    "no_entry": "have no entry code, so are unlike the study's patients: their scores do not apply",
    "excluded": "meet the study's `exclude`: their scores do not apply",
    "short_observation": "were observed for less than the study's washout_days: their scores do not apply",
    "age_out_of_range": "are outside the study's age limits, or of unknown age: their scores do not apply",
}


def assign_statuses(patients: UnlabelledPatients, inactive_days: np.ndarray, profile: InputProfile) -> np.ndarray:
    """Return the first status that holds. `inactive_days` counts from the last event, and is NaN with none."""
    is_stale = patients.unobserved_days > MAX_UNOBSERVED_DAYS
    if quantiles := profile.quantiles.get(INACTIVE_DAYS):
        is_stale |= inactive_days > max(MAX_UNOBSERVED_DAYS, 2 * quantiles.p99)
    conditions = {
        "dead": patients.is_dead,
        "no_records": np.isnan(inactive_days) & ~patients.has_entry,  # the entry need not be among the inputs
        "stale": is_stale,
        "prior_outcome": patients.has_outcome,
        "no_entry": ~patients.has_entry,
    }
    return np.select(
        list(conditions.values()), list(conditions), np.where(patients.unmet_rule == "", "ok", patients.unmet_rule)
    )
