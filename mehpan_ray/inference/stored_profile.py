"""Loads a saved model's input profile, or derives one for a model that was saved without it."""

import json

import numpy as np
import pandas as pd

from mehpan_ray.checksums import read_arrays
from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.errors import DamagedFileError
from mehpan_ray.evaluation.results import Results, read_parquet
from mehpan_ray.inference.profile import InputProfile, build_profile, build_profile_from_counts
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.run_layout import CACHE_DIRECTORY, COHORT_TABLE, PROFILE_JSON, VALIDATION_TABLE, get_model_directory

_CACHE_FILE = "cohort.npz"  # this name and the keys below are those of the releases that saved no profile
_CACHE_COLUMNS = ("offsets", "code", "kind", "days", "duration", "vocabulary")


def load_profile(results: Results, predictor: Predictor) -> InputProfile:
    directory = get_model_directory(predictor.model)
    profile_name = f"{directory}/{PROFILE_JSON}"
    if results.files.has_file(profile_name):
        try:
            return InputProfile.from_bytes(results.files.read_bytes(profile_name))
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedFileError(results.directory / profile_name) from error
    saved_study = results.run["cohort"]["study"]
    if not (results.directory / COHORT_TABLE).is_file():
        empty_counts = pd.DataFrame(columns=list(results.schema.table_names), dtype=int)
        return build_profile_from_counts(predictor, empty_counts, saved_study)
    histories = _read_cached_histories(results)
    validation_name = f"{directory}/{VALIDATION_TABLE}"
    if histories is None or not results.files.has_file(validation_name):
        return build_profile_from_counts(predictor, results.cohort, saved_study)
    is_held_out = results.cohort["patient_id"].isin(read_parquet(results.files, validation_name)["patient_id"])
    return build_profile(predictor, histories, np.flatnonzero(is_held_out), saved_study)


def _read_cached_histories(results: Results) -> Histories | None:
    """Return None unless the run's cache is readable and holds the cohort that the run was fitted on."""
    try:
        arrays = read_arrays(results.directory / CACHE_DIRECTORY / _CACHE_FILE)
        if json.loads(arrays["rest"].item())["fingerprint"] != results.run["cohort"]["fingerprint"]:
            return None
        events_by_table = {
            table: Events(**{column: arrays[f"histories.{table}.{column}"] for column in _CACHE_COLUMNS})
            for table in results.schema.table_names
        }
    except (DamagedFileError, KeyError):
        return None
    return Histories({}, **events_by_table)
