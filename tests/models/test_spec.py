import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from mehpan_ray import Parameter, UserError
from mehpan_ray.models.registry import SHIPPED_SPECS, get_model_spec
from tests.shipped_models import CODE_MODEL_SPECS

WORD = Parameter("gini", choices=("gini", "entropy", None, 1))


@pytest.mark.parametrize(
    ("parameter", "value", "expected"),
    [
        (Parameter(1, 0, 9), 3.0, 3),
        (Parameter(0.5), 3, 3.0),
        (Parameter(True), False, False),
        (WORD, None, None),
        (WORD, 1.0, 1),
        (Parameter(None, convert=str), 2, "2"),
    ],
)
def test_validate_value_converts_type(parameter, value, expected):
    actual = parameter.validate_value("x", value)
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize(
    ("parameter", "value", "message"),
    [
        (Parameter(1, 1, 1024), 8.5, "x must be a whole number from 1 to 1024; got 8.5"),
        (Parameter(1, 0, 1), True, "whole number"),
        (Parameter(0.5), float("nan"), "must be a number"),
        (Parameter(0.5), float("inf"), "must be a number"),
        (Parameter(True), 1, "one of True, False"),
        (WORD, True, "one of gini, entropy, None, 1; got True"),
        (Parameter(None, convert=str), [1], "finite number, a word"),
        (Parameter(1, convert=int), "many", "x cannot be 'many'"),
    ],
)
def test_validate_value_rejects_invalid_value(parameter, value, message):
    with pytest.raises(UserError, match=message):
        parameter.validate_value("x", value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "../up"}, "lowercase letter"),
        ({"name": "Trees"}, "got 'Trees'"),
        ({"title": ""}, "title must be"),
        ({"fit": None}, "fit must be callable"),
        ({"revision": 0}, "revision must be"),
        ({"inputs": "diagnoses"}, "inputs must be"),
        ({"inputs": ()}, "inputs must be"),
        ({"parameters": {"depth": 3}}, "Parameter objects"),
        ({"parameters": {"depth": Parameter(0, 1, 5)}}, "the default of depth must be"),
        ({"parameters": {"rule": Parameter("gini")}}, "needs choices"),
        ({"parameters": {"sizes": Parameter((1, 2))}}, "finite numbers, words"),
        ({"can_prune": True}, "batch_size"),
        ({"reference_role": "age"}, "reference_role"),
        ({"complexity_rank": 1.5}, "complexity_rank"),
        ({"inputs": ("age",), "optional_inputs": ("age",)}, "optional_inputs"),
    ],
)
def test_model_spec_rejects_invalid_field(fields, message):
    with pytest.raises(UserError, match=message):
        replace(SHIPPED_SPECS["logistic"], **fields)


def test_unknown_model_and_parameter_are_named():
    with pytest.raises(UserError, match="no model 'gru'"):
        get_model_spec("gru")
    with pytest.raises(UserError, match="svm has no parameter 'gru_width'"):
        get_model_spec("svm").complete_parameters({"gru_width": 8})


def test_documented_defaults_match_specs():
    documented = set()
    for path in (Path(__file__).parents[2] / "docs").glob("*.md"):
        table = path.read_text().partition("## Parameters\n")[2].partition("\n## ")[0]
        for names, values in re.findall(r"^\| (`.+?`) \| ([\w., ]+) \|", table, re.MULTILINE):
            documented |= set(zip(re.findall(r"`(\w+)`", names), yaml.safe_load(f"[{values}]"), strict=True))
    assert documented == {item for spec in CODE_MODEL_SPECS.values() for item in spec.complete_parameters({}).items()}
