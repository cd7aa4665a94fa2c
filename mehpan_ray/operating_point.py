"""The operating point, and the options that name it in every command."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Literal

from typer import Option

from mehpan_ray.arguments import require_type
from mehpan_ray.errors import UserError

LEVEL_COUNT = 1000  # a sensitivity or a top fraction is a multiple of 1 / LEVEL_COUNT
Criterion = Literal["risk", "sensitivity", "top_fraction"]

RiskOption = Annotated[float | None, Option(help="Operating point: flag a risk at or above this, such as 0.1.")]
SensitivityOption = Annotated[
    float | None, Option(help="Operating point: flag enough patients to find this fraction of cases, such as 0.8.")
]
TopFractionOption = Annotated[
    float | None, Option(help="Operating point: flag this fraction of patients, at the highest risk, such as 0.05.")
]


@dataclass(frozen=True)
class OperatingPoint:
    """The rule that sets a threshold. Wherever one is optional, None means the threshold with the best F1."""

    criterion: Criterion
    value: float

    def __post_init__(self) -> None:
        option = f"--{self.criterion.replace('_', '-')}"
        require_type(option, self.value, Real, "a number")
        if not 0 < self.value < 1:
            raise UserError(f"{option} must be a fraction above 0 and below 1, such as 0.2 for 20%; got {self.value}.")
        level = min(max(self.level_index + 1, 1), LEVEL_COUNT - 1) / LEVEL_COUNT
        if self.criterion != "risk" and abs(self.value / level - 1) > 1e-6:
            raise UserError(f"{option} must be a multiple of {1 / LEVEL_COUNT}; got {self.value}.")
        object.__setattr__(self, "value", float(self.value))

    @property
    def level_index(self) -> int:
        return round(self.value * LEVEL_COUNT) - 1

    @classmethod
    def from_options(
        cls, *, risk: float | None = None, sensitivity: float | None = None, top_fraction: float | None = None
    ) -> "OperatingPoint | None":
        options: dict[Criterion, float | None] = {
            "risk": risk,
            "sensitivity": sensitivity,
            "top_fraction": top_fraction,
        }
        points = [cls(criterion, value) for criterion, value in options.items() if value is not None]
        if len(points) > 1:
            names = " and ".join(point.format_option() for point in points)
            raise UserError(f"Give one of --risk, --sensitivity and --top-fraction; got {names}.")
        return points[0] if points else None

    @classmethod
    def from_json(cls, content: Mapping[str, Any] | None) -> "OperatingPoint | None":
        return cls.from_options(**(content or {}))

    def to_json(self) -> dict[str, float]:
        return {self.criterion: self.value}

    def format_option(self) -> str:
        return f"--{self.criterion.replace('_', '-')} {self.value:g}"


def describe_operating_point(point: OperatingPoint | None) -> str:
    """Return a noun phrase that can follow "at"."""
    if point is None:
        return "the threshold with the best F1"
    templates = {
        "risk": "a risk threshold of {}",
        "sensitivity": "a threshold set for {} sensitivity",
        "top_fraction": "a threshold set to flag the top {} of patients",
    }
    return templates[point.criterion].format(f"{100 * point.value:g}%")
