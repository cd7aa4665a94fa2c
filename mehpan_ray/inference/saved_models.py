"""Loads and verifies the models that a sweep saved. A user's model is loaded only through a plugin that they name."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from zipfile import BadZipFile

import joblib
from safetensors import SafetensorError

from mehpan_ray.arguments import require_paths, require_type
from mehpan_ray.checksums import read_arrays
from mehpan_ray.data.cohort.splits import FINAL
from mehpan_ray.errors import DamagedFileError, UserError
from mehpan_ray.evaluation.results import Results
from mehpan_ray.jobs import Job, extract_model_files
from mehpan_ray.manifest import load_manifest
from mehpan_ray.models.plugins import load_plugin_specs
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.models.spec import ModelSpec
from mehpan_ray.run_layout import MODEL_JSON, MODELS_DIRECTORY, RECORDS_DIRECTORY, VALIDATION_TABLE, get_model_directory

THREAD_COUNT = joblib.cpu_count()

Plugin = str | Path | ModelSpec


def load_plugins(plugins: Plugin | Sequence[Plugin]) -> dict[str, ModelSpec]:
    """Return the specs of `plugins` by model name. Each is a `ModelSpec`, a .py file or a module, which is executed."""
    specs: dict[str, ModelSpec] = {}
    for plugin in plugins if isinstance(plugins, list | tuple) else [plugins]:
        require_type("plugins", plugin, str | os.PathLike | ModelSpec, "a list of paths, module names or ModelSpecs")
        if isinstance(plugin, ModelSpec):
            new_specs = {plugin.name: plugin}
        else:
            require_paths(plugins=plugin)
            new_specs = load_plugin_specs(str(plugin))
        for name, spec in new_specs.items():
            if specs.setdefault(name, spec) is not spec:
                raise UserError(f"Two plugins define the model {name!r}. Give --plugin only one of them.")
    return specs


def list_saved_models(results: Results) -> list[str]:
    models = [
        model
        for model in results.run["settings"]["models"]
        if results.files.has_file(f"{get_model_directory(model)}/{MODEL_JSON}")
    ]
    if not models:
        directory = results.directory / MODELS_DIRECTORY
        raise UserError(f"{directory} holds no saved model. Give a sweep's --out directory, with its private/.")
    return models


def load_predictor(
    results: Results, model: str | None = None, plugin_specs: Mapping[str, ModelSpec] | None = None
) -> Predictor:
    """Load and verify `model`, or the recommended model if it is None."""
    saved_models = list_saved_models(results)
    model = model or results.run["recommended_model"]
    if model not in saved_models:
        raise UserError(
            f"{results.directory} has no saved model {model!r}. Give --model one of: {', '.join(saved_models)}."
        )
    directory = results.directory / get_model_directory(model)
    try:
        predictor = Predictor.from_files(_read_model_files(results, model), plugin_specs)
    except (LookupError, TypeError, ValueError, BadZipFile, SafetensorError) as error:
        raise DamagedFileError(directory) from error
    if predictor.model != model or predictor.schema.outcomes != results.schema.outcomes:
        raise DamagedFileError(directory / MODEL_JSON)
    return predictor


def _read_model_files(results: Results, model: str) -> dict[str, bytes]:
    prefix = f"{get_model_directory(model)}/"
    checksums = load_manifest(results.directory).files
    has_checksums = bool(checksums.get(prefix + MODEL_JSON))
    if has_checksums:
        names = [name.removeprefix(prefix) for name in checksums if name.startswith(prefix)]
    else:
        names = [path.name for path in (results.directory / prefix).iterdir() if path.is_file()]
    files = {name: results.files.read_bytes(prefix + name) for name in names if name != VALIDATION_TABLE}
    if not has_checksums:
        for name, expected in _read_recorded_files(results, model).items():
            if files.get(name) != expected:
                raise DamagedFileError(results.directory / prefix / name)
    return files


def _read_recorded_files(results: Results, model: str) -> dict[str, bytes]:
    """Return the copy of `model`'s files in its final fit's record, which has CRCs; empty if it is unreadable."""
    job = Job(model=model, part=FINAL, trial=None, seed=0, parameters=results.run["parameters"].get(model, {}))
    try:
        return extract_model_files(read_arrays(results.directory / RECORDS_DIRECTORY / f"{job.key}.npz"))
    except DamagedFileError:
        return {}
