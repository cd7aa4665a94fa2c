"""Standard scores of measurements and static features, which are robust to outliers and skew."""

from typing import NamedTuple

import numpy as np

MAX_STANDARD_SCORE = 4
_TAIL_FRACTION = 0.01  # of each tail, winsorized before the mean and the standard deviation are estimated
_MIN_LOG_SKEW = 1.5  # the ratio of the upper tail's length to the lower one's, above which logs are taken
_SIGNIFICANT_DIGITS = 4  # of each constant, so that a printed equation is exact


class ValueScaler(NamedTuple):
    """Each field is float64 [token]. A token whose `scale` is NaN has no score."""

    log_offset: np.ndarray  # NaN, or x is replaced by log(x + `log_offset`)
    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, token: np.ndarray, value: np.ndarray, token_count: int) -> "ValueScaler":
        """Token 0 is for unknown codes, whose values are not comparable."""
        is_valid = np.isfinite(value) & (token > 0)
        token, value = token[is_valid], value[is_valid]
        groups = np.split(value[np.argsort(token, kind="stable")], np.bincount(token, minlength=token_count).cumsum())
        return cls(*np.array([_fit_constants(values.astype(np.float64)) for values in groups[:-1]]).T)

    def transform(self, token: np.ndarray, value: np.ndarray) -> np.ndarray:
        """Return float32 scores within `MAX_STANDARD_SCORE`, and NaN for NaN."""
        score = (_apply_log(value, self.log_offset[token]) - self.center[token]) / self.scale[token]
        return score.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE).astype(np.float32)

    def describe_score(self, token: int) -> str:
        offset, center, scale = (field[token] for field in self)
        value = "x" if np.isnan(offset) else f"ln(x {_format_addend(offset)})" if offset else "ln(x)"
        return f"z = ({value} {_format_addend(-center)}) / {scale:.10g}, limited to ±{MAX_STANDARD_SCORE}"


def _format_addend(value: float) -> str:
    return f"{'-' if value < 0 else '+'} {abs(value):.10g}"


def _round_constant(value: float) -> float:
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")


def _apply_log(value: np.ndarray, offset: np.ndarray | float) -> np.ndarray:
    return np.where(np.isnan(offset), value, np.log(np.maximum(value + offset, np.finfo(float).tiny)))


def _fit_constants(values: np.ndarray) -> tuple[float, float, float]:
    if not len(values):
        return np.nan, np.nan, np.nan
    low, median, high = np.quantile(values, [_TAIL_FRACTION, 0.5, 1 - _TAIL_FRACTION], method="nearest")
    offset = np.nan
    if low >= 0 and high - median > _MIN_LOG_SKEW * (median - low) and len(np.unique(values)) > 2:
        offset = 0.0 if low > 0 else _round_constant(high / 100)
    transformed = _apply_log(values.clip(low, high) if low < high else values, offset)
    scale = _round_constant(transformed.std() if np.ptp(transformed) else abs(transformed[0]) or 1)
    return offset, round(transformed.mean(), _SIGNIFICANT_DIGITS - 1 - int(np.floor(np.log10(scale)))), scale
