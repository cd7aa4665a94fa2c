"""Oversized and mistyped input is refused quickly, without printing it."""

import resource
import subprocess
import sys

import pandas as pd
import pytest

import mehpan_ray
from mehpan_ray.errors import UserError
from mehpan_ray.settings import read_yaml
from tests.stored_runs import NEW_PATIENTS


def create_alias_chain(template, first="[x, x]", level_count=12):
    lines = [f"a{i + 1}: &a{i + 1} {template.format(', '.join([f'*a{i}'] * 9))}" for i in range(level_count)]
    return "\n".join([f"a0: &a0 {first}", *lines])


INVALID_YAML = {
    "aliases": (create_alias_chain("[{}]"), "expands to more than"),
    "merges": (create_alias_chain("{{<<: [{}]}}", "{x: y}"), "expands to more than"),
    "long aliased text": (create_alias_chain("[{}]", "x" * 100_000, 3), "expands to more than"),
    "cycle": ("missing: &a [*a]", "contains it"),
    "nested lists": ("missing: " + "[" * 50_000, "nested more than 20 deep"),
    "nested blocks": ("".join(" " * depth + "a:\n" for depth in range(1500)), "nested more than 20 deep"),
    "nested aliases": ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(2000)), "nested more"),
    "tag": ("max_events: !!timestamp x", "is not supported"),
    "NUL": ('source: "a\\0b"', "NUL"),
    "size": ("#" * 2_000_001, "too large"),
}


def limit_resources():
    resource.setrlimit(resource.RLIMIT_AS, (500 * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (5, 5))


@pytest.mark.parametrize("name", INVALID_YAML)
def test_read_yaml_enforces_limits_within_500_mb_and_5_seconds(tmp_path, name):
    text, expected = INVALID_YAML[name]
    (tmp_path / "study.yaml").write_text(text)
    script = "import pathlib, sys; from mehpan_ray import settings; settings.read_yaml(pathlib.Path(sys.argv[1]))"
    command = [sys.executable, "-c", script, tmp_path / "study.yaml"]
    process = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_resources, timeout=60)
    message = process.stderr.splitlines()[-1]
    assert message.startswith(f"mehpan_ray.errors.UserError: {tmp_path / 'study.yaml'}")
    assert expected in message


def test_read_yaml_accepts_aliases_and_merges(tmp_path):
    (tmp_path / "study.yaml").write_text("a: &a {code: [I10, 250.00]}\nb: {<<: *a, date: !!str day}")
    assert read_yaml(tmp_path / "study.yaml", as_text=True)["b"] == {"code": ["I10", "250.00"], "date": "day"}


@pytest.mark.parametrize("value", [-1, 10**23])
@pytest.mark.parametrize("option", ["trials", "splits", "seed", "lag", "cores", "gpus"])
def test_run_sweep_rejects_out_of_range_option(tmp_path, option, value):
    with pytest.raises(UserError, match=f"--{option} must be at (least|most)"):
        mehpan_ray.run_sweep(out=tmp_path, **{option: value})


def test_predict_at_max_as_of_marks_every_patient_stale(upgraded_run_template):
    patients = mehpan_ray.predict_risk(upgraded_run_template, NEW_PATIENTS, as_of="2999-12-31").patients
    assert patients["status"].tolist() == ["stale"] * 60
    assert patients["probability"].isna().all()


@pytest.mark.parametrize(
    ("function", "parameter"),
    [
        *(("predict_risk", name) for name in ("run", "data", "model", "as_of")),
        *(("validate_run", name) for name in ("run", "data", "out")),
        *(("run_sweep", name) for name in ("space", "data", "out")),
    ],
)
def test_type_error_omits_dataframe_argument(upgraded_run_template, tmp_path, function, parameter):
    defaults = {"run": upgraded_run_template, "data": NEW_PATIENTS, "out": tmp_path}
    defaults.pop({"predict_risk": "out", "run_sweep": "run"}.get(function), None)
    table = pd.DataFrame({"patient_id": ["MRN-4711"], "code": ["I10"]})
    with pytest.raises(UserError, match=f"^{parameter} must be .* of type DataFrame.$"):
        getattr(mehpan_ray, function)(**defaults | {parameter: table})
