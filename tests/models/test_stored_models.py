"""Models saved in each format must score the same in every later release. The archives are never regenerated."""

import json
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.errors import UserError
from mehpan_ray.models.predictor import FORMAT_VERSION, Predictor

EVENTS = Events(
    offsets=np.array([0, 4, 4, 7]),
    code=np.array([0, 1, 0, 3, 2, 1, 2], np.int32),
    kind=np.array([1, 2, 1, 3, 1, 1, 0], np.uint8),
    days=np.array([400, 40, 10, 0, 700, 5, 0], np.int32),
    duration=np.array([6, 3.7, 2.4, 1, 6.5, 1.8, 1], np.float32),
    vocabulary=np.array(["C00", "C01", "C07", "NEW"]),
)
HISTORIES = Histories(diagnoses=EVENTS, medications=replace(EVENTS))
FULL_HISTORIES = Histories(
    {"age": np.array([71, np.nan, 45], np.float32), "sex": np.array([1, 0, np.nan], np.float32)},
    diagnoses=replace(EVENTS, vocabulary=np.array(["25000", "E119", "I10", "N183"])),
    medications=EVENTS,
    procedures=EVENTS,
    measurements=replace(
        EVENTS,
        kind=EVENTS.kind % 3,
        vocabulary=np.array(["egfr|mL/min/1.73m2", "hdl|mg/dL", "sbp|mmHg", "total_cholesterol|mg/dL"]),
        value=np.array([80, 45, 52, np.nan, 130, 61, 155], np.float32),
    ),
)
MIN_MODEL_COUNTS = {1: 10, 2: 10, 3: 10, 4: 6}


def read_stored_models(version):
    """Yield each model's files, and the scores that it gave for the histories above when it was saved."""
    with ZipFile(Path(__file__).with_name(f"models_format_{version}.zip")) as archive:
        for model, scores in json.loads(archive.read("scores.json")).items():
            names = [name for name in archive.namelist() if name.startswith(f"{model}/")]
            yield {name.partition("/")[2]: archive.read(name) for name in names}, scores


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_models_reproduce_their_scores(version):
    models = list(read_stored_models(version))
    assert len(models) >= MIN_MODEL_COUNTS[version]
    for files, expected in models:
        actual = Predictor.from_files(files).predict(HISTORIES if version < 4 else FULL_HISTORIES)
        for name, scores in expected.items():
            np.testing.assert_allclose(actual[name], scores, atol=1e-5)


def test_from_files_rejects_later_format():
    with pytest.raises(UserError, match="later release"):
        Predictor.from_files({"model.json": json.dumps({"format_version": FORMAT_VERSION + 1}).encode()})
