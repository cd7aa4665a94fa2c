"""The points of the ROC, precision-recall, calibration and decision curves, from groups of patients only."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from mehpan_ray.evaluation.metrics import is_case
from mehpan_ray.evaluation.privacy import find_group_starts

# Groups are divided at round risks, so that no point lies at a patient's own score.
RISK_BOUNDARIES = np.concatenate([np.arange(100) / 10_000, np.arange(10, 1000) / 1000])


def _merge_groups(groups: pd.DataFrame, max_group_count: int) -> pd.DataFrame:
    starts = find_group_starts(groups["cases"].to_numpy(), groups["controls"].to_numpy(), max_group_count)
    return pd.DataFrame(np.add.reduceat(groups.to_numpy(), starts), groups.index[starts], groups.columns)


def group_by_risk(predictions: pd.DataFrame) -> pd.DataFrame:
    """Group one model's test patients, each from the first split that tested them. The index is the lowest risk."""
    patients = predictions[predictions["weight"] > 0].drop_duplicates("patient_id")
    case, weight, risk = is_case(patients), patients["weight"].to_numpy(), patients["probability"].to_numpy()
    bin_indices = np.searchsorted(RISK_BOUNDARIES, risk, side="right") - 1
    sums = {"cases": case, "controls": ~case, "weight": weight, "observed": weight * case, "expected": weight * risk}
    sums["squared_weight"] = weight**2
    bins = pd.DataFrame(
        {name: np.bincount(bin_indices, values, len(RISK_BOUNDARIES)) for name, values in sums.items()}, RISK_BOUNDARIES
    )
    return _merge_groups(bins, 100)


def compute_threshold_curves(groups: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each threshold, from 0, at which every patient is positive."""
    tail_sums = groups[::-1].cumsum()[::-1]
    true_positives, false_positives, threshold = (
        tail_sums["observed"],
        tail_sums["weight"] - tail_sums["observed"],
        groups.index.to_numpy(),
    )
    return pd.DataFrame(
        {
            "recall": true_positives / true_positives.iloc[0],
            "false_positive_rate": false_positives / false_positives.iloc[0],
            "precision": true_positives / tail_sums["weight"],
            "net_benefit": (true_positives - false_positives * threshold / (1 - threshold))
            / tail_sums["weight"].iloc[0],
        }
    )


def compute_calibration_curve(groups: pd.DataFrame) -> pd.DataFrame:
    """Return about ten unions of `groups`, since two unrelated groupings could be subtracted from each other.

    `low` and `high` are Wilson's 95% limits of `observed`, at the group's effective size.
    """
    deciles = _merge_groups(groups, 10)
    curve = deciles[["expected", "observed"]].div(deciles["weight"], axis="index")
    observed, ratio = curve["observed"], ndtri(0.975) ** 2 * deciles["squared_weight"] / deciles["weight"] ** 2
    center, half_width = observed + ratio / 2, np.sqrt(ratio * observed * (1 - observed) + ratio**2 / 4)
    return curve.assign(low=(center - half_width) / (1 + ratio), high=(center + half_width) / (1 + ratio))


def compute_risk_histogram(groups: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the density of each of `groups`, and their edges. The last bin is centered on its mean risk."""
    last = groups.iloc[-1]
    last_width = max(2 * (last["expected"] / last["weight"] - groups.index[-1]), RISK_BOUNDARIES[1])
    edges = np.append(groups.index, min(1, groups.index[-1] + last_width))
    return (groups["weight"] / groups["weight"].sum()).to_numpy() / np.diff(edges), edges
