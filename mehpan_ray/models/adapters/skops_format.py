"""Saving a fitted estimator with skops, and loading it with an allowlist of types. Nothing is unpickled.

The file may come from another site, so the allowlist is derived from the user's own estimator, never from the file.
"""

import io
import re
import sys
from zipfile import ZIP_DEFLATED, ZipFile

import skops.io
from sklearn.base import BaseEstimator

from mehpan_ray.errors import UserError
from mehpan_ray.models.adapters.scikit_learn import EstimatorTemplate
from mehpan_ray.models.plugins import PLUGIN_MODULE_PATTERN

_SCHEMA_FILE = "schema.json"
_CONTAINER_TYPES = {
    "collections.OrderedDict",
    "collections.defaultdict",
    "numpy.dtype",
    *(f"scipy.sparse._{layout}.{layout}_{suffix}" for layout in ("csr", "csc") for suffix in ("array", "matrix")),
}
_EXCLUDED_MODULES = re.compile(r"\.(_?testing|tests|conftest|externals|datasets)\b")


def serialize_estimator(template: EstimatorTemplate, estimator: BaseEstimator) -> bytes:
    """Raises UserError now if the result could not be loaded later."""
    try:
        data = skops.io.dumps(estimator, compression=ZIP_DEFLATED)
        deserialize_estimator(template, data)
    except (TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"skops cannot save and restore the estimator of {template.name}: {error}. Its functions and classes must "
            "be defined at the top level of a module; a lambda cannot be saved."
        ) from error
    return data


def deserialize_estimator(template: EstimatorTemplate, data: bytes) -> BaseEstimator:
    component_names = _list_component_names(template)
    data = _rename_plugin_module(data, component_names)
    packages = {"sklearn"} | {name.partition(".")[0] for name in component_names if _is_estimator_class(name)}
    type_names = skops.io.get_untrusted_types(data=data)
    allowed_names = component_names | _CONTAINER_TYPES
    if refused := [name for name in type_names if name not in allowed_names and not _is_class_of(name, packages)]:
        raise UserError(
            f"The fitted estimator of {template.name} contains {', '.join(map(repr, refused))}, which the plugin's "
            "estimator is not made of. If you trust these types, pass them to from_sklearn as trusted_types."
        )
    estimator = skops.io.loads(data, trusted=type_names)
    if type(estimator) is not type(template.estimator):
        raise UserError(
            f"The saved estimator of {template.name} is a {type(estimator).__name__}, but the plugin defines a "
            f"{type(template.estimator).__name__}. Give --plugin the version that trained it."
        )
    return estimator


def _list_component_names(template: EstimatorTemplate) -> set[str]:
    """Return the qualified names of the user's classes and functions that skops does not trust by default."""
    names = set(skops.io.get_untrusted_types(data=skops.io.dumps(template.estimator)))
    return names | {f"{trusted.__module__}.{trusted.__name__}" for trusted in template.trusted_types}


def _find_class(qualified_name: str) -> type | None:
    """Look the name up among the imported modules, so that a name in a file cannot cause an import."""
    module_name, _, name = qualified_name.rpartition(".")
    value = getattr(sys.modules.get(module_name), "__dict__", {}).get(name)
    return value if isinstance(value, type) and value.__module__ == module_name else None


def _is_estimator_class(qualified_name: str) -> bool:
    return hasattr(_find_class(qualified_name), "get_params")


def _is_class_of(qualified_name: str, packages: set[str]) -> bool:
    """Functions are excluded, since a file could have an estimator call one with arguments of its choice."""
    return (
        qualified_name.partition(".")[0] in packages
        and not _EXCLUDED_MODULES.search(qualified_name)
        and _find_class(qualified_name) is not None
    )


def _rename_plugin_module(data: bytes, component_names: set[str]) -> bytes:
    """Refer to the plugin file as it is imported now: its module's name changes with any edit to the file."""
    modules = {match.group() for name in component_names if (match := PLUGIN_MODULE_PATTERN.match(name))}
    if len(modules) != 1:
        return data
    output = io.BytesIO()
    with ZipFile(io.BytesIO(data)) as source, ZipFile(output, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name == _SCHEMA_FILE:
                content = PLUGIN_MODULE_PATTERN.sub(min(modules), content.decode()).encode()
            target.writestr(name, content)
    return output.getvalue()
