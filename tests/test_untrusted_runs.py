"""No command executes code that a run names, unpickles its arrays or follows its names out of its directory.

Each modified file gets a valid checksum, so that the reader parses it.
"""

import contextlib
import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mehpan_ray
from mehpan_ray.checksums import compute_checksum, compute_file_checksum, read_arrays, read_json, write_json
from mehpan_ray.errors import DamagedFileError, UserError
from mehpan_ray.evaluation.report.build import build_report
from mehpan_ray.inference.saved_models import load_predictor
from mehpan_ray.manifest import Manifest, load_manifest
from tests.stored_runs import NEW_PATIENTS, extract_released_run, sweep_into

OTHER_HOSPITAL = "simulated:150:seed1"
MARKER = Path("executed")
CANARY_SOURCE = f"open({str(MARKER)!r}, 'w').close()"
REFERENCES = ["canary", "canary:MODEL", "canary.py:MODEL", "../../../outside"]


class PickleCanary:
    def __reduce__(self):
        return open, (str(MARKER), "w")


@pytest.fixture(autouse=True)
def canary(tmp_path, monkeypatch):
    """Provide a module that creates MARKER, importable and beside the run, and require that nothing executes it."""
    (tmp_path / "canary.py").write_text(CANARY_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("canary", None)
    assert not MARKER.exists()
    assert not list(tmp_path.glob("outside*"))


def replace_file(run, name, data):
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).write_bytes(data)
    Manifest(load_manifest(run).files | {name: compute_checksum(data)}).save(run)


def edit_json(run, name, edit):
    content = json.loads((run / name).read_bytes())
    edit(content)
    replace_file(run, name, json.dumps(content).encode())


def edit_checksummed_json(path, edit):
    format_version = json.loads(path.read_bytes())["format_version"]
    content = read_json(path, format_version=format_version)
    edit(content)
    write_json(path, content, format_version=format_version)


def rename_model(run, name):
    """Rename `logistic` in run.json and in the tables."""
    replace_file(run, "run.json", (run / "run.json").read_text().replace('"logistic"', json.dumps(name)).encode())
    for path in [*run.glob("*.parquet"), *run.glob("private/*.parquet")]:
        table = pd.read_parquet(path).replace({"model": {"logistic": name}, "reference": {"logistic": name}})
        replace_file(run, path.relative_to(run).as_posix(), table.to_parquet())


def pickle_arrays(path):
    """Return the archive `path` with each array replaced by a pickled object."""
    archive = io.BytesIO()
    np.savez(archive, **{name: np.array([PickleCanary()]) for name in read_arrays(path)})
    return archive.getvalue()


def test_canaries_detect_execution(upgraded_run):
    with np.load(io.BytesIO(pickle_arrays(upgraded_run / "private/cache/cohort.npz")), allow_pickle=True) as archive:
        archive[archive.files[0]].item().close()
    assert MARKER.exists()
    for plugin in ("canary", "canary.py"):
        MARKER.unlink()
        with pytest.raises(UserError, match="defines no ModelSpec"):
            mehpan_ray.predict_risk(upgraded_run, NEW_PATIENTS, plugins=[plugin])
        assert MARKER.exists()
    MARKER.unlink()


@pytest.mark.parametrize("reference", REFERENCES)
def test_model_name_in_results_is_not_resolved(upgraded_run, reference):
    rename_model(upgraded_run, reference)
    (upgraded_run / "canary.py").write_text(CANARY_SOURCE)
    assert reference in repr(mehpan_ray.load_results(upgraded_run))
    with pytest.raises(UserError, match=r"has no saved model|name must consist of"):
        mehpan_ray.predict_risk(upgraded_run, NEW_PATIENTS, model=reference)


@pytest.mark.usefixtures("draft_reports")
def test_validate_and_report_do_not_import_model_name(upgraded_run):
    for path in upgraded_run.glob("private/models/logistic/*"):
        data = path.read_bytes().replace(b'"model": "logistic"', b'"model": "canary"')
        replace_file(upgraded_run, f"private/models/canary/{path.name}", data)
    rename_model(upgraded_run, "canary")
    assert build_report(upgraded_run).exists()
    assert mehpan_ray.validate_run(upgraded_run, OTHER_HOSPITAL, "validation").run["models_left_out"] == ["canary"]


@pytest.mark.usefixtures("draft_reports")
def test_validate_and_report_reject_model_name_outside_run(upgraded_run):
    rename_model(upgraded_run, "../../../outside")
    with pytest.raises(UserError, match=r"\.\./outside"):
        build_report(upgraded_run)
    with pytest.raises(UserError, match=r"\.\./outside"):
        mehpan_ray.validate_run(upgraded_run, OTHER_HOSPITAL, "validation")


@pytest.mark.parametrize("reference", REFERENCES)
def test_model_name_in_model_json_is_not_resolved(upgraded_run, reference):
    edit_json(upgraded_run, "private/models/logistic/model.json", lambda content: content.update(model=reference))
    with pytest.raises(UserError, match="--plugin"):
        mehpan_ray.predict_risk(upgraded_run, NEW_PATIENTS, model="logistic")
    with pytest.raises(UserError, match="--plugin"):
        mehpan_ray.validate_run(upgraded_run, OTHER_HOSPITAL, "validation")


@pytest.mark.parametrize("model", ["logistic", "c_mehpan_last"])
def test_model_settings_are_not_resolved(upgraded_run, model):
    name = f"private/models/{model}/model.json"
    original = (upgraded_run / name).read_bytes()
    for key in json.loads(original)["settings"]:
        content = json.loads(original)
        content["settings"][key] = "canary:MODEL"
        replace_file(upgraded_run, name, json.dumps(content).encode())
        with contextlib.suppress(UserError):  # a setting that scoring does not read is harmless
            load_predictor(mehpan_ray.load_results(upgraded_run), model)
        assert not MARKER.exists()


def test_predict_rejects_model_in_another_models_directory(upgraded_run):
    for path in upgraded_run.glob("private/models/c_mehpan_last/*"):
        replace_file(upgraded_run, f"private/models/logistic/{path.name}", path.read_bytes())
    with pytest.raises(DamagedFileError, match=r"logistic/model\.json"):
        mehpan_ray.predict_risk(upgraded_run, NEW_PATIENTS, model="logistic")


def test_saved_study_cannot_name_a_source_or_query(upgraded_run):
    expected = mehpan_ray.predict_risk(upgraded_run, NEW_PATIENTS).patients
    Path("canary.sql").write_text(f"COPY (SELECT 1) TO '{MARKER}';")
    paths = {"format": str(Path("canary.sql").absolute()), "source": "..", "files": {"diagnoses": "../*"}}
    edit_json(upgraded_run, "run.json", lambda content: content["cohort"]["study"].update(paths))
    pd.testing.assert_frame_equal(mehpan_ray.predict_risk(upgraded_run, NEW_PATIENTS).patients, expected)


@pytest.mark.parametrize("reference", REFERENCES)
def test_resume_does_not_resolve_stored_model_name(upgraded_run, reference):
    def add_model(settings):
        settings["space"][reference] = {}
        settings["finished_models"].append(reference)

    edit_checksummed_json(upgraded_run / "private/settings.json", add_model)
    with pytest.raises(UserError, match="model"):
        sweep_into(upgraded_run)


@pytest.mark.parametrize("reference", ["canary:MODEL", "canary.py:MODEL"])
def test_resume_does_not_load_stored_plugin_reference(upgraded_run, reference):
    def declare_plugin(settings):
        settings["plugins"]["logistic"] = {
            "reference": reference,
            "variable": "MODEL",
            "checksum": compute_file_checksum(Path("canary.py")),
            "defaults": {},
            "metadata": mehpan_ray.load_results(upgraded_run).get_model_metadata("logistic"),
        }

    edit_checksummed_json(upgraded_run / "private/settings.json", declare_plugin)
    with pytest.raises(UserError, match="does not list its plugin"):
        sweep_into(upgraded_run, ["c_mehpan_last"], trials=3)


@pytest.mark.parametrize("name", ["private/models/logistic/../../../../canary.py", "/canary.py"])
def test_manifest_name_outside_run_is_rejected(upgraded_run, name):
    Manifest(load_manifest(upgraded_run).files | {name: None}).save(upgraded_run)
    for command in (mehpan_ray.load_results, build_report, sweep_into):
        with pytest.raises(DamagedFileError, match=r"manifest\.json"):
            command(upgraded_run)


def test_pickled_model_arrays_are_rejected(upgraded_run):
    name = "private/models/logistic/estimator"  # an .npz file
    replace_file(upgraded_run, name, pickle_arrays(upgraded_run / name))
    with pytest.raises(DamagedFileError, match="logistic"):
        mehpan_ray.predict_risk(upgraded_run, NEW_PATIENTS, model="logistic")
    with pytest.raises(DamagedFileError, match="logistic"):
        mehpan_ray.validate_run(upgraded_run, OTHER_HOSPITAL, "validation")


@pytest.mark.usefixtures("draft_reports")
def test_pickled_records_and_cache_are_ignored(tmp_path, upgraded_run_template, started_jobs):
    run = extract_released_run(tmp_path)  # its records have no checksums
    (run / "private/cache").mkdir()
    (run / "private/cache/cohort.npz").write_bytes(pickle_arrays(upgraded_run_template / "private/cache/cohort.npz"))
    [record] = run.glob("private/records/logistic.final.*.npz")
    record.write_bytes(pickle_arrays(record))
    assert "no full input profile" in repr(mehpan_ray.predict_risk(run, NEW_PATIENTS, model="logistic"))
    with pytest.raises(UserError, match="'logistic' was fitted at revision 1"):  # the damaged fit needs that revision
        sweep_into(run)
    assert not record.exists()
    assert not started_jobs
