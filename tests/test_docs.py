"""Runs the manual's fenced examples on small simulated extracts, with this process in place of Ray."""

import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import mehpan_ray
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.data.simulator.tables import write_tables
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError
from mehpan_ray.settings import read_yaml, validate_settings
from mehpan_ray.tuning import run as sweep_module
from mehpan_ray.tuning.space import load_space
from tests.documentation import PAGES, read_code_blocks, write_example_files
from tests.stored_runs import run_jobs_in_process, use_draft_reports

EXTENDING = "docs/extending.md"
YAML_PAGES = [page for page in PAGES if any(block.language == "yaml" for block in read_code_blocks(page))]
PYTHON_PAGES = [page for page in PAGES if any(block.language == "python" for block in read_code_blocks(page))]


def run_examples(page):
    """Run the page's Python blocks in one namespace, and the commands in the `sh` blocks of EXTENDING."""
    write_example_files(page, Path())
    namespace = {}
    for block in read_code_blocks(page):
        if block.language == "python" and not block.file_name:
            exec(compile(block.text, page, "exec"), namespace)
        elif block.language == "sh" and page == EXTENDING:
            for line in block.text.splitlines():
                run_command(line)


def run_command(line):
    _python, _option, module, *arguments = shlex.split(line)
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SystemExit) as exit_info:
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        runpy.run_module(module, run_name="__main__")
    assert exit_info.value.code == 0


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The working directory, with the extracts that the manual names. Each sweep has no search and one split."""
    directory = tmp_path_factory.mktemp("manual")
    write_tables(simulate(300), directory / "my_extract")
    write_tables(simulate(40, seed=1), directory / "new_patients")
    write_tables(simulate(200, seed=2), directory / "other_hospital")
    for path in directory.glob("other_hospital/*.parquet"):
        table = pd.read_parquet(path)
        table.assign(patient_id="B" + table["patient_id"].astype(str)).to_parquet(path)
    run_sweep = sweep_module.run_sweep

    def run_small_sweep(*arguments, **options):
        return run_sweep(*arguments, **options | {"trials": 0, "splits": 1})

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.syspath_prepend(directory)
        monkeypatch.setattr(sweep_module, "run_sweep", run_small_sweep)
        run_jobs_in_process(monkeypatch)
        use_draft_reports(monkeypatch)
        yield directory


@pytest.fixture(scope="module")
def default_run(workspace):
    """A run at the default sweep's output path."""
    return shutil.copytree(mehpan_ray.run_sweep(data="my_extract"), "results/simulated-r_mehpan")


@pytest.fixture(scope="module")
def plugin_run(workspace):
    run_examples(EXTENDING)
    return workspace / "results/mine"


@pytest.mark.parametrize("page", YAML_PAGES)
def test_yaml_examples_are_valid_spaces_or_studies(page, tmp_path):
    write_example_files(page, tmp_path)
    path = tmp_path / "example.yaml"
    for text in (block.text for block in read_code_blocks(page) if block.language == "yaml"):
        path.write_text(text)
        if "models" in (content := yaml.safe_load(text)):
            assert len(load_space(path).models) == len(content["models"])
        else:
            assert validate_settings(Study, read_yaml(path, as_text=True), page).model_fields_set == content.keys()


@pytest.mark.parametrize("page", [page for page in PYTHON_PAGES if page != EXTENDING])
def test_python_examples_run(default_run, page):
    run_examples(page)


def test_extending_examples_fit_score_and_validate_plugin_models(plugin_run):
    results = mehpan_ray.load_results(plugin_run)
    assert results.models == ["logistic", "extra_trees", "code_pooling", "naive_bayes"]
    scores = pd.read_parquet("scores.parquet")
    assert scores.attrs["model"] == "extra_trees"
    assert scores.filter(regex="^p_").columns.tolist() == ["p_infarction", "p_angina", "p_stroke"]
    validation = mehpan_ray.load_results("results/mine-other")
    assert validation.models == results.models[:3]
    assert validation.run["models_left_out"] == ["naive_bayes"]
    assert validation.run["models"] == results.run["models"]
    assert "Extra trees" in Path("results/mine-other/report.html").read_text()


def test_predict_requires_plugin_of_the_model(plugin_run):
    for plugins in ([], ["pooling.py"]):
        with pytest.raises(UserError, match=r"'extra_trees'.*--plugin"):
            mehpan_ray.predict_risk(plugin_run, "new_patients", model="extra_trees", plugins=plugins)


def test_validate_names_models_without_plugin(plugin_run, tmp_path, capsys):
    assert mehpan_ray.validate_run(plugin_run, "other_hospital", tmp_path / "first").models == ["logistic"]
    assert "Left out: extra_trees, code_pooling, naive_bayes." in capsys.readouterr().out
    run = shutil.copytree(plugin_run, tmp_path / "run", ignore=shutil.ignore_patterns("logistic", "manifest.json"))
    with pytest.raises(UserError, match=r"No saved model can be loaded: extra_trees.*--plugin"):
        mehpan_ray.validate_run(run, "other_hospital", tmp_path / "second")


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        (["bayes.py", "bayes"], "Two plugins define the model 'naive_bayes'"),
        (["missing.py"], "does not exist"),
        ([pd.DataFrame()], "plugins must be .* of type DataFrame"),
    ],
)
def test_predict_rejects_invalid_plugins(plugin_run, plugins, message):
    with pytest.raises(UserError, match=message):
        mehpan_ray.predict_risk(plugin_run, "new_patients", plugins=plugins)


def test_predict_ignores_table_that_model_does_not_read(plugin_run, tmp_path):
    expected = mehpan_ray.predict_risk(plugin_run, "new_patients", model="naive_bayes", plugins="bayes.py")
    contributions = expected.events().groupby("table")["contribution"]
    assert contributions.any().to_dict() == {"diagnoses": True, "medications": False}
    assert expected.predictor.spec.title == "Naive Bayes"
    extract = shutil.copytree("new_patients", tmp_path / "extract", ignore=shutil.ignore_patterns("medications.*"))
    actual = mehpan_ray.predict_risk(plugin_run, extract, model="naive_bayes", plugins="bayes.py")
    np.testing.assert_array_equal(actual.patients["probability"], expected.patients["probability"])
    assert "medications" not in repr(expected)
