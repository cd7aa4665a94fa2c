"""The options of a sweep."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path

from mehpan_ray.arguments import require_paths, require_type
from mehpan_ray.data.cohort.splits import MAX_SPLIT_COUNT, Validation
from mehpan_ray.data.data_argument import Data, normalize_data
from mehpan_ray.errors import UserError
from mehpan_ray.models.registry import DEFAULT_SPACE
from mehpan_ray.operating_point import OperatingPoint
from mehpan_ray.tuning.space import MAX_TRIAL_COUNT

DEFAULT_SPLIT_COUNT = 10
_INTEGER_RANGES = {
    "trials": (0, MAX_TRIAL_COUNT),
    "splits": (1, MAX_SPLIT_COUNT),
    "seed": (0, 2**63 - 1),
    "lag": (1, 1_000_000),
    "cores": (1, 4096),
    "gpus": (0, 256),
}


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """The fields are the options of `python -m mehpan_ray.sweep`. None selects an option's default."""

    space: str | Path = DEFAULT_SPACE
    data: Data = "simulated"
    out: str | Path | None = None
    trials: int | None = None
    splits: int | None = None
    seed: int = 0
    nested: bool = False
    temporal: bool = False
    split_by: str | None = None
    lag: int | None = None
    time_budget: float | None = None  # minutes
    address: str | None = None
    cores: int | None = None
    gpus: int | None = None
    risk: float | None = None
    sensitivity: float | None = None
    top_fraction: float | None = None

    def __post_init__(self) -> None:
        require_paths(space=self.space, out="" if self.out is None else self.out)
        object.__setattr__(self, "data", normalize_data(self.data))
        require_type("address", self.address, str | None, "HOST:PORT or auto")
        require_type("nested", self.nested, bool, "True or False")
        require_type("temporal", self.temporal, bool, "True or False")
        require_type("split_by", self.split_by, str | None, "the name of a column of `patients`")
        require_type("seed", self.seed, Integral, "an integer")
        for name, (low, high) in _INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None:
                require_type(name, value, Integral, "an integer")
                _require_range(name, value, low, high)
                object.__setattr__(self, name, int(value))  # a NumPy integer has another repr, and so another seed
        if self.time_budget is not None:
            require_type("time_budget", self.time_budget, Real, "a number of minutes")
            _require_range("time-budget", self.time_budget, 0, math.inf)
        if self.nested and self.temporal:
            raise UserError("Give --nested or --temporal, not both. A temporal search already excludes test patients.")
        if self.split_by is not None and not self.split_by.strip():
            raise UserError("--split-by takes the name of a column of `patients`; got an empty one.")
        if self.split_by and (self.nested or self.temporal or self.splits):
            raise UserError(
                "--split-by makes one split for each value of the column, with its own search. "
                "Leave --splits, --nested and --temporal out."
            )
        if self.address and "://" in self.address:
            raise UserError(f"--address takes HOST:PORT or auto, not a Ray Client address; got {self.address}.")
        _ = self.operating_point  # validates its options

    @property
    def operating_point(self) -> OperatingPoint | None:
        return OperatingPoint.from_options(risk=self.risk, sensitivity=self.sensitivity, top_fraction=self.top_fraction)

    @property
    def validation(self) -> Validation:
        if self.split_by:
            return "group"
        if self.nested:
            return "nested"
        return "temporal" if self.temporal else "pool"

    @property
    def split_count(self) -> int:
        return self.splits or (1 if self.temporal or self.split_by else DEFAULT_SPLIT_COUNT)

    def get_trial_count(self, space_trial_count: int) -> int:
        """With a time budget, the count is only an upper limit."""
        if self.trials is not None:
            return self.trials
        return space_trial_count if self.time_budget is None else MAX_TRIAL_COUNT


def _require_range(option: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        limit = f"at most {high:,}" if value > high else f"at least {low}"
        raise UserError(f"--{option} must be {limit}; got {value}.")
