import pytest

from mehpan_ray import UserError
from mehpan_ray.models.plugins import load_plugin_specs

HEADER = """\
from dataclasses import replace
from mehpan_ray.models.registry import SHIPPED_SPECS
SHIPPED = SHIPPED_SPECS["logistic"]
"""


def test_load_plugin_specs_returns_new_specs_and_follows_edits(tmp_path):
    path = tmp_path / "mine.py"
    for name in ("one", "two"):
        path.write_text(f"{HEADER}MODEL = ALIAS = replace(SHIPPED, name={name!r})")
        assert list(load_plugin_specs(path)) == [name]


def test_load_plugin_specs_rejects_plugin_without_spec(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(HEADER)
    with pytest.raises(UserError, match="defines no ModelSpec"):
        load_plugin_specs(path)
