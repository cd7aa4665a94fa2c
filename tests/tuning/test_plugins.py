import inspect
import pickle
import re
import sys
from pathlib import Path

import pytest

from mehpan_ray.errors import UserError
from mehpan_ray.models.plugins import load_plugin_model, load_plugin_specs
from mehpan_ray.tuning.space import load_space

COPY_SPEC = "import dataclasses\nCOPY = dataclasses.replace(COUNT, name={name!r})\n"


def load_space_with_models(directory, *models):
    (directory / "space.yaml").write_text(f"models: {list(models)}")
    return load_space(directory / "space.yaml")


def append_code(path, code):
    path.write_text(path.read_text() + code)


def test_load_space_resolves_a_file_beside_it_and_an_installed_module(plugin_path):
    append_code(plugin_path, "del COUNT\nCOPY = ModelSpec(name='copy', title='Copy', fit=print, load=print)\n")
    space = load_space_with_models(plugin_path.parent, "svm", "mine.py:COPY", "cluster.lab_plugin:COUNT")
    assert list(space.models) == ["svm", "copy", "diagnosis_count"]
    assert list(space.plugins) == ["copy", "diagnosis_count"]


def test_load_plugin_specs_returns_the_specs_that_the_file_defines(plugin_path):
    append_code(plugin_path, COPY_SPEC.format(name="copy"))
    append_code(plugin_path, "ALIAS = COUNT\nfrom mehpan_ray.models.registry import *\nSVM = get_model_spec('svm')\n")
    assert list(load_plugin_specs(plugin_path)) == ["diagnosis_count", "copy"]
    plugin_path.write_text("")
    with pytest.raises(UserError, match="defines no ModelSpec"):
        load_plugin_specs(plugin_path)


def test_pickled_plugin_model_needs_neither_the_file_nor_the_imported_module(plugin_path, monkeypatch):
    plugin = load_plugin_model("mine.py:COUNT", plugin_path.parent)
    data = pickle.dumps(plugin)
    plugin_path.unlink()
    monkeypatch.delitem(sys.modules, plugin.load_spec().fit.__module__)
    spec = pickle.loads(data).load_spec()
    assert spec.name == "diagnosis_count"
    assert inspect.getsource(spec.fit).startswith("def fit_count_model")


def test_verify_checksum_detects_another_version_of_an_installed_module(plugin_path, monkeypatch):
    path = plugin_path.rename(plugin_path.with_name("installed_plugin.py"))
    monkeypatch.syspath_prepend(path.parent)
    plugin = load_plugin_model("installed_plugin:COUNT", Path())
    plugin.verify_checksum()
    append_code(path, "# another version\n")
    with pytest.raises(UserError, match="installed_plugin differs between this node and the driver"):
        plugin.verify_checksum()


@pytest.mark.parametrize(
    ("reference", "code", "pattern"),
    [
        ("mine.py", "", "must have the form FILE.py:NAME"),
        ("absent.py:COUNT", "", r"plugin file \S+absent.py does not exist"),
        ("a/b:COUNT", "", "must be a .py file or the name of an installed module; got 'a/b'"),
        ("absent_module:COUNT", "", "absent_module failed: ModuleNotFoundError"),
        ("mine.py:CUONT", "", "CUONT is not defined in .* variables are: COUNT"),
        ("mine.py:TRANSFORMS", "", "TRANSFORMS is of type dict in .* must be a ModelSpec"),
        ("mine.py:COUNT", "1 / 0", r"mine.py failed at line \d+: ZeroDivisionError"),
        ("mine.py:COUNT", "def", r"SyntaxError: .*mine.py, line \d+"),
        ("mine.py:COUNT", "raise SystemExit(2)", "SystemExit: 2"),
        ("mine.py:COUNT", COPY_SPEC.format(name="../x"), r"failed at line \d+: A model's name must"),
        ("mine.py:COPY", COPY_SPEC.format(name="svm"), "COPY in .* 'svm', which a shipped model has"),
        ("mine.py:COUNT", COPY_SPEC.format(name="diagnosis_count"), "COPY in .* which another model there has"),
        ("mine.py:COUNT", "from mehpan_ray.models.plugins import *\nload_plugin_specs(__file__)", "loads itself"),
    ],
)
def test_load_space_reports_an_invalid_plugin(plugin_path, reference, code, pattern):
    append_code(plugin_path, code)
    for _ in range(2):  # a failed import leaves no partial module
        with pytest.raises(UserError, match=f"space.yaml: .*{pattern}"):
            load_space_with_models(plugin_path.parent, reference)


def test_load_space_rejects_two_plugin_models_with_one_name(plugin_path):
    message = "mine.py:COUNT and cluster.lab_plugin:COUNT both have the name 'diagnosis_count'"
    with pytest.raises(UserError, match=re.escape(message)):
        load_space_with_models(plugin_path.parent, "mine.py:COUNT", "cluster.lab_plugin:COUNT")
