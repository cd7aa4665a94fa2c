"""A sweep's jobs and their results, and the JSON form in which a run stores them."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

# Of a stored result. Version 1 has no checksums, version 2 no fold scores, and version 3 no comparison folds.
FORMAT_VERSION = 4
Arrays = dict[str, np.ndarray]
MODEL_FILE_PREFIX = "file:"  # in a final fit's arrays, marks the files of the saved model
RANKING_KEY = "ranking"  # in a final fit's arrays, the code ranking as Parquet


@dataclass(frozen=True, kw_only=True)
class Job:
    """A search trial or, if `trial` is None, the fit of one split or comparison fold, or the final fit."""

    model: str
    part: str  # a key of `Splits.searches` for a trial, and an argument of `Splits.get_fold` for a fit
    trial: int | None
    seed: int
    parameters: dict[str, Any]
    best_fold_losses: list[float] = field(default_factory=list)  # of the best earlier trial; the pruning thresholds
    ranks_codes: bool = False  # a final fit also computes the report's code ranking

    @property
    def key(self) -> str:
        if self.trial is not None:
            return f"{self.model}.{self.part}.trial-{self.trial}"
        # Further trials can change the best parameters, and a fit with other parameters is another job.
        digest = hashlib.sha256(json.dumps(self.parameters, sort_keys=True).encode()).hexdigest()
        return f"{self.model}.{self.part}.{digest[:12]}"

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "part": self.part,
            "trial": self.trial,
            "seed": self.seed,
            "parameters": self.parameters,
            "bars": self.best_fold_losses,
            "ranks_codes": self.ranks_codes,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Job":
        return cls(
            model=content["model"],
            part=content["part"],
            trial=content["trial"],
            seed=content["seed"],
            parameters=content["parameters"],
            best_fold_losses=content["bars"],
            ranks_codes=content["ranks_codes"],
        )


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """`fold_scores` and `epochs` default to each curve's minimum and the curves' total length."""

    job: Job
    state: Literal["complete", "pruned", "diverged", "failed"]
    cause: str = ""  # of a divergence or failure
    curves: list[list[float]] = field(default_factory=list)  # validation log loss, by inner fold and epoch
    fold_scores: list[float] = field(default_factory=list)  # `FitResult.score`, by inner fold
    epochs: int = 0  # summed over inner folds
    threshold: float | None = None
    has_profile: bool = False  # the saved model's files include its input profile
    patients_seen: int = 0
    train_seconds: float = 0.0
    start_time: float = 0.0  # Unix time
    seconds: float = 0.0
    node: str = ""
    device: str = ""

    def __post_init__(self) -> None:
        if not self.fold_scores:
            object.__setattr__(self, "fold_scores", [min(curve) for curve in self.curves])
            object.__setattr__(self, "epochs", sum(map(len, self.curves)))

    @property
    def score(self) -> float:
        return sum(self.fold_scores) / len(self.fold_scores) if self.fold_scores else math.nan

    def to_json(self) -> dict[str, Any]:
        return {
            "job": self.job.to_json(),
            "state": self.state,
            "cause": self.cause,
            "curves": self.curves,
            "fold_scores": self.fold_scores,
            "epochs": self.epochs,
            "threshold": self.threshold,
            "has_profile": self.has_profile,
            "patients_seen": self.patients_seen,
            "train_seconds": self.train_seconds,
            "started": self.start_time,
            "seconds": self.seconds,
            "node": self.node,
            "device": self.device,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "JobResult":
        """Formats 1 and 2 have no `fold_scores`, `epochs` or `has_profile`."""
        return cls(
            job=Job.from_json(content["job"]),
            state=content["state"],
            cause=content["cause"],
            curves=content["curves"],
            fold_scores=content.get("fold_scores", []),
            epochs=content.get("epochs", 0),
            threshold=content["threshold"],
            has_profile=content.get("has_profile", False),
            patients_seen=content["patients_seen"],
            train_seconds=content["train_seconds"],
            start_time=content["started"],
            seconds=content["seconds"],
            node=content["node"],
            device=content["device"],
        )


def extract_model_files(arrays: Arrays) -> dict[str, bytes]:
    """Return the saved model's files, by name, from a final fit's arrays."""
    return {
        key.removeprefix(MODEL_FILE_PREFIX): data.tobytes()
        for key, data in arrays.items()
        if key.startswith(MODEL_FILE_PREFIX)
    }
