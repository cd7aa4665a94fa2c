"""The thresholds of a stored run's fits at an operating point."""

from collections.abc import Mapping

from mehpan_ray import run_layout
from mehpan_ray.errors import DamagedFileError, UserError
from mehpan_ray.evaluation.results import Results
from mehpan_ray.operating_point import OperatingPoint
from mehpan_ray.training.threshold_table import ThresholdTable


def describe_missing_thresholds(models: list[str], point: OperatingPoint) -> str:
    return (
        f"{point.format_option()} cannot be applied to {', '.join(models)}: an earlier release made the fits, and "
        "stored only the threshold with the best F1. Give --risk, or repeat the sweep with a new --out."
    )


def read_saved_threshold_table(results: Results, model: str) -> bytes | None:
    """Return the `ThresholdTable.to_bytes()` of a saved model, or None if an earlier release saved it."""
    name = f"{run_layout.get_model_directory(model)}/{run_layout.THRESHOLDS_JSON}"
    return results.files.read_bytes(name) if results.files.has_file(name) else None


def get_saved_threshold(results: Results, model: str, point: OperatingPoint) -> float:
    """Return a saved model's threshold at `point`. Raise UserError if the run did not store what `point` needs."""
    if point.criterion == "risk":
        return point.value
    if (data := read_saved_threshold_table(results, model)) is None:
        raise UserError(describe_missing_thresholds([model], point))
    return _parse_threshold(results, data, point)


def get_split_thresholds(results: Results, point: OperatingPoint | None) -> Mapping[tuple[str, int], float]:
    """Return the threshold of each model and split that can give one at `point`."""
    fits = results.splits.set_index(["model", "split"])
    if point is None:
        return fits["threshold"].to_dict()
    if point.criterion == "risk":
        return dict.fromkeys(fits.index, point.value)
    if not results.files.has_file(run_layout.THRESHOLDS_TABLE):
        return {}
    tables = results.threshold_tables.itertuples(index=False)
    return {(model, split): _parse_threshold(results, data, point) for model, split, data in tables}


def _parse_threshold(results: Results, data: bytes, point: OperatingPoint) -> float:
    try:
        return ThresholdTable.from_bytes(data).get_threshold(point)
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedFileError(results.directory / run_layout.PRIVATE_DIRECTORY) from error
