"""The direction of imports, and what each part of the source may know."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mehpan_ray
from mehpan_ray.data.codes.shipped_sets import DEFAULT_OUTCOMES
from mehpan_ray.models.registry import SHIPPED_SPECS

PACKAGE = Path(mehpan_ray.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
# A module imports only from its own layer and those before it. Top-level modules other than commands come first.
LAYERS = ("", "data", "kernels", "features", "training", "models", "evaluation", "inference", "tuning", "commands")
COMMANDS = ("sweep", "prepare", "report", "predict", "validate", "__init__")
MODEL_DIRECTORIES = {name: Path(*spec.fit.reference.split(".")[1:3]) for name, spec in SHIPPED_SPECS.items()}


def list_imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def get_layer_index(top_level_name):
    return LAYERS.index(
        "commands" if top_level_name in COMMANDS else top_level_name if top_level_name in LAYERS else ""
    )


def list_internal_imports():
    """Yield each source's path with the path, less its suffix, of each name that it imports from the package."""
    for path, source in SOURCES.items():
        for name in list_imports(source):
            if name.startswith("mehpan_ray."):
                yield path, Path(*name.split(".")[1:])


def test_imports_run_one_way():
    violations = [
        (str(path), str(imported))
        for path, imported in list_internal_imports()
        if get_layer_index(imported.parts[0]) > get_layer_index(path.with_suffix("").parts[0])
    ]
    assert violations == []


def test_only_the_registry_imports_a_models_directory():
    violations = [
        (str(path), str(imported))
        for path, imported in list_internal_imports()
        for directory in set(MODEL_DIRECTORIES.values())
        if imported.is_relative_to(directory) and not path.is_relative_to(directory)
    ]
    assert {path for path, _ in violations} == {"models/registry.py"}


def test_only_the_backend_imports_ray():
    importers = {
        path.parent for path, source in SOURCES.items() for name in list_imports(source) if name.split(".")[0] == "ray"
    }
    assert importers == {Path("tuning/backend")}


@pytest.mark.parametrize("model", SHIPPED_SPECS)
def test_model_name_occurs_only_in_its_directory_and_the_registry(model):
    # "logistic" is also an English word and "lightgbm" a library, so a name without _ counts only in quotes.
    pattern = re.compile(rf"\b{model}\b" if "_" in model else rf"""["'`]{model}["'`]""")
    paths = {path for path, source in SOURCES.items() if pattern.search(source)}
    assert {path for path in paths if not path.is_relative_to(MODEL_DIRECTORIES[model])} <= {Path("models/registry.py")}


def test_default_outcome_names_occur_only_where_they_are_defined():
    allowed = (
        "data/codes/shipped_sets.py",
        "data/revision_1.py",
        "data/simulator",
        "data/cohort/definition.py",
        "data/template.py",
    )
    pattern = re.compile("|".join(DEFAULT_OUTCOMES), re.IGNORECASE)
    paths = {path for path, source in SOURCES.items() if pattern.search(source)}
    assert {path for path in paths if not any(map(path.is_relative_to, allowed))} == set()


@pytest.mark.parametrize(
    ("statement", "forbidden"),
    [
        ("import mehpan_ray.models.fit, mehpan_ray.models.mehpan.fit, benchmarks.gpu", {"ray", "duckdb", "optuna"}),
        ("import mehpan_ray.sweep, mehpan_ray.tuning.space as s; s.load_space('all')", {"ray", "torch", "numba"}),
    ],
)
def test_heavy_libraries_are_imported_only_where_needed(statement, forbidden):
    command = [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True, cwd=PACKAGE.parent).stdout.split()
    assert forbidden & set(modules) == set()
