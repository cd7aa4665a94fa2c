"""95% intervals: corrected for the overlap of repeated splits, or by bootstrap where there is one split."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from mehpan_ray.data.cohort.splits import TEST_FRACTION
from mehpan_ray.evaluation.metrics import MetricValues, get_metric_bounds, is_ranking_metric

RESAMPLE_COUNT = 1000
_RESAMPLES_PER_BATCH = 25
MAX_FULL_BOOTSTRAP_SIZE = 10_000  # test patients
_SUBSET_PATIENTS_PER_LABEL = 4000
# All splits train on much the same patients, so their spread misses part of the error of a model's ranking. The factor
# was set on simulated cohorts. Most of that error cancels in a difference between two models.
_RANKING_VARIANCE_FACTOR = 1.2
_MAX_DEGREES = 1e6
_UPPER_QUANTILE = 0.975
_ROUNDING_ERROR = 1e-9
Statistic = Callable[[pd.DataFrame, np.ndarray], MetricValues]


@dataclass(frozen=True, kw_only=True, eq=False)
class SplitSamples:
    """One model's metrics over several splits, a column each. Two models share splits, so a difference is paired."""

    by_split: pd.DataFrame
    at_mean_threshold: pd.DataFrame  # `by_split`, had every split had the same threshold
    label_shifts: pd.DataFrame  # the change when one label's count rises by its standard error, with a row a label
    test_ratio: float  # n_test / (n_eligible - n_test)
    ranking_factor: float = _RANKING_VARIANCE_FACTOR

    def __sub__(self, other: "SplitSamples") -> "SplitSamples":
        return replace(
            self,
            by_split=self.by_split - other.by_split,
            at_mean_threshold=self.at_mean_threshold - other.at_mean_threshold,
            label_shifts=self.label_shifts - other.label_shifts,
            ranking_factor=1,
        )

    def compute_limits(self) -> tuple[pd.Series, pd.Series]:
        """Nadeau and Bengio's interval, with the error of the label counts, which stratified splits hold constant.

        Each split chooses its threshold on other validation patients, so that error averages out over the splits.
        """
        split_count, variance = self.by_split.count(), self.by_split.var()
        test_variance = self.at_mean_threshold.var().reindex(variance.index).fillna(variance).clip(upper=variance)
        factors = np.where(variance.index.map(is_ranking_metric), self.ranking_factor, 1)
        split_variance = variance / split_count + factors * self.test_ratio * test_variance
        total_variance = split_variance + (self.label_shifts**2).sum().reindex(variance.index, fill_value=0)
        # Satterthwaite's degrees of freedom: only `split_variance` is estimated from the few splits.
        degrees = (split_count - 1) * ((total_variance / split_variance).fillna(1) ** 2).clip(upper=_MAX_DEGREES)
        half_width = stdtrit(degrees, _UPPER_QUANTILE) * np.sqrt(total_variance)
        return self.by_split.mean() - half_width, self.by_split.mean() + half_width


@dataclass(frozen=True, kw_only=True, eq=False)
class BootstrapSamples:
    """One model's metrics on one split, a column each. Two models share resamples, so a difference is paired."""

    by_split: pd.DataFrame
    by_resample: pd.DataFrame

    def __sub__(self, other: "BootstrapSamples") -> "BootstrapSamples":
        return BootstrapSamples(
            by_split=self.by_split - other.by_split, by_resample=self.by_resample - other.by_resample
        )

    def compute_limits(self) -> tuple[pd.Series, pd.Series]:
        return self.by_resample.quantile(1 - _UPPER_QUANTILE), self.by_resample.quantile(_UPPER_QUANTILE)


MetricSamples = SplitSamples | BootstrapSamples


def compute_estimates(samples: MetricSamples, *, is_difference: bool = False) -> pd.DataFrame:
    """Return `mean`, `sd`, `low` and `high` for each metric. Unless `is_difference`, limits stay within its bounds."""
    low, high = samples.compute_limits()
    mean = samples.by_split.mean()
    estimates = pd.DataFrame({"mean": mean, "sd": samples.by_split.std(), "low": low, "high": high}, index=mean.index)
    if is_difference:
        return estimates
    floors, ceilings = np.transpose([get_metric_bounds(metric) for metric in estimates.index])
    low, high = estimates["low"].clip(lower=floors), estimates["high"].clip(upper=ceilings)
    # A proportion that is 0 in every sample, or 1 in every sample, has an error that their spread does not measure.
    is_at_bound = (high <= floors + _ROUNDING_ERROR) | (low >= ceilings - _ROUNDING_ERROR)
    is_unknown = is_at_bound & ~np.array([is_ranking_metric(metric) for metric in estimates.index])
    return estimates.assign(low=low.mask(is_unknown), high=high.mask(is_unknown))


def _stack_values(parts: list[MetricValues]) -> pd.DataFrame:
    """Return a row for each draw of each of `parts`, which have the same metrics."""
    return pd.DataFrame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def _resample_patients(test: pd.DataFrame, statistic: Statistic) -> pd.DataFrame:
    rng, batches = np.random.default_rng(0), []
    for _ in range(RESAMPLE_COUNT // _RESAMPLES_PER_BATCH):
        draws = rng.integers(len(test), size=(_RESAMPLES_PER_BATCH, len(test)))
        batches.append(statistic(test, np.stack([np.bincount(row, minlength=len(test)) for row in draws])))
    return _stack_values(batches)


def _resample_subsets(test: pd.DataFrame, statistic: Statistic, estimates: pd.Series) -> pd.DataFrame:
    """A bag of little bootstraps, whose cost does not grow with the number of patients.

    Each batch draws `len(test)` patients from another subset, which has every patient of a rare label. Its deviations
    from that subset's own values are added to `estimates`.
    """
    rng, batches = np.random.default_rng(0), []
    strata = list(test.groupby("label", observed=True).indices.values())
    sizes = [min(len(stratum), _SUBSET_PATIENTS_PER_LABEL) for stratum in strata]
    expected_counts = np.repeat(np.array([len(stratum) for stratum in strata]) / sizes, sizes)
    for _ in range(RESAMPLE_COUNT // _RESAMPLES_PER_BATCH):
        rows = np.concatenate([rng.choice(s, size, replace=False) for s, size in zip(strata, sizes, strict=True)])
        counts = rng.multinomial(len(test), expected_counts / expected_counts.sum(), _RESAMPLES_PER_BATCH)
        values = statistic(test.iloc[rows], np.vstack([expected_counts, counts]))
        batches.append({name: draws[1:] - draws[0] for name, draws in values.items()})
    return _stack_values(batches) + estimates


def compute_metric_samples(
    predictions: pd.DataFrame, statistic: Statistic, test_ratio: float | None, superset: pd.DataFrame | None = None
) -> MetricSamples:
    """Apply `statistic` to one model's predictions. A `test_ratio` of None means a run of one split.

    If `predictions` is a subgroup, `superset` holds all of the model's predictions.
    """
    tests = dict(list(predictions.groupby("split")))
    by_split = _stack_values([statistic(test, np.ones((1, len(test)))) for test in tests.values()]).set_axis(
        list(tests)
    )
    if test_ratio is None:
        if len(predictions) > MAX_FULL_BOOTSTRAP_SIZE:
            by_resample = _resample_subsets(predictions, statistic, by_split.iloc[0])
        else:
            by_resample = _resample_patients(predictions, statistic)
        return BootstrapSamples(by_split=by_split, by_resample=by_resample)
    superset = predictions if superset is None else superset
    label_counts = superset["label"].value_counts() / superset["split"].nunique() / TEST_FRACTION
    label_counts = label_counts[label_counts > 0].rename(index=str)
    labels, relative_errors = label_counts.index.to_numpy(str), 1 / np.sqrt(label_counts.to_numpy())
    mean_threshold = np.mean([test["threshold"].iloc[0] for test in tests.values()])
    unshifted, shifts = [], []
    for test in tests.values():
        increments = (test["label"].to_numpy(str) == labels[:, None]) * relative_errors[:, None]
        values = statistic(test.assign(threshold=mean_threshold), 1 + np.vstack([np.zeros(len(test)), increments]))
        unshifted.append({name: draws[:1] for name, draws in values.items()})
        shifts.append({name: draws[1:] - draws[0] for name, draws in values.items()})
    return SplitSamples(
        by_split=by_split,
        at_mean_threshold=_stack_values(unshifted).set_axis(list(tests)),
        label_shifts=_stack_values(shifts).groupby(np.tile(labels, len(tests))).mean(),
        test_ratio=test_ratio,
    )
