"""Loading a user's models. This executes the user's code, so it must only receive references that the user typed."""

import importlib
import linecache
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from mehpan_ray.checksums import compute_checksum, compute_file_checksum
from mehpan_ray.errors import UserError
from mehpan_ray.models.registry import SHIPPED_SPECS
from mehpan_ray.models.spec import ModelSpec

_MODULE_PREFIX = "mehpan_plugin_"  # followed by a hash of the file's path and content
PLUGIN_MODULE_PATTERN = re.compile(_MODULE_PREFIX + "[0-9a-f]{16}")
_executing_modules: set[str] = set()
_import_lock = threading.RLock()  # a GPU's server runs jobs as threads


@dataclass(frozen=True)
class PluginFile:
    """A snapshot of a file. Workers execute `content`, so they need no copy of the file and see no later edit."""

    path: Path
    content: bytes

    def __str__(self) -> str:
        return str(self.path)

    def compute_checksum(self) -> str:
        return compute_checksum(self.content)

    def import_module(self) -> ModuleType:
        name = _MODULE_PREFIX + compute_checksum(bytes(self.path) + self.content)[:16]
        with _import_lock:
            if name in _executing_modules:
                raise UserError('it loads itself. Put that call under `if __name__ == "__main__":`.')
            if name not in sys.modules:
                _executing_modules.add(name)
                try:
                    self._execute_module(name)
                except BaseException:
                    del sys.modules[name]
                    raise
                finally:
                    _executing_modules.remove(name)
            return sys.modules[name]

    def _execute_module(self, name: str) -> None:
        module = sys.modules[name] = ModuleType(name)
        filename = module.__file__ = str(self.path)
        with _report_import_errors(filename):
            lines = decode_source(self.content).splitlines(keepends=True)
            linecache.cache[filename] = len(self.content), None, lines, filename  # for tracebacks and `inspect`
            exec(compile(self.content, filename, "exec", dont_inherit=True), vars(module))


@dataclass(frozen=True)
class PluginPackage:
    """A module that is installed on every node."""

    name: str

    def __str__(self) -> str:
        return self.name

    def compute_checksum(self) -> str:
        filename = getattr(self.import_module(), "__file__", None)
        return compute_file_checksum(Path(filename)) if filename and Path(filename).is_file() else ""

    def import_module(self) -> ModuleType:
        with _report_import_errors(self.name):
            return importlib.import_module(self.name)


@dataclass(frozen=True, kw_only=True)
class PluginModel:
    """A picklable handle to a user's `ModelSpec`."""

    reference: str  # as typed in the search space
    source: PluginFile | PluginPackage
    variable: str
    checksum: str  # of the source, on the driver

    def load_spec(self) -> ModelSpec:
        spec: ModelSpec = getattr(self.source.import_module(), self.variable)
        return spec

    def verify_checksum(self) -> None:
        if self.source.compute_checksum() != self.checksum:
            raise UserError(f"The plugin {self.source} differs between this node and the driver. Install one version.")


def is_plugin_reference(text: str) -> bool:
    return ":" in text or text.endswith(".py")


def load_plugin_model(reference: str, base_directory: Path) -> PluginModel:
    """Resolve `reference`: FILE.py:VARIABLE, relative to `base_directory`, or package.module:VARIABLE."""
    location, _, variable = reference.rpartition(":")
    if not (location and variable.isidentifier()):
        raise UserError(f"A plugin model must have the form FILE.py:NAME or package.module:NAME; got {reference!r}.")
    source = _open_source(location, base_directory)
    module = source.import_module()
    value = getattr(module, variable, None)
    if not isinstance(value, ModelSpec):
        problem = f"is of type {type(value).__name__}" if hasattr(module, variable) else "is not defined"
        raise UserError(
            f"{variable} {problem} in the plugin {source}, and must be a ModelSpec, such as from_sklearn returns. "
            f"Its ModelSpec variables are: {', '.join(_find_specs(module)) or 'none'}."
        )
    _index_specs(source, _find_specs(module) | {variable: value})  # `predict --plugin` loads every spec
    return PluginModel(reference=reference, source=source, variable=variable, checksum=source.compute_checksum())


def load_plugin_specs(source: str | Path) -> dict[str, ModelSpec]:
    """Return every `ModelSpec` that `source`, a .py file or an installed module, defines, by model name."""
    plugin = _open_source(str(source), Path())
    specs = _index_specs(plugin, _find_specs(plugin.import_module()))
    if not specs:
        raise UserError(f"The plugin {plugin} defines no ModelSpec variable at module level.")
    return specs


def _open_source(location: str, base_directory: Path) -> PluginFile | PluginPackage:
    if location.endswith(".py"):
        path = (base_directory / Path(location).expanduser()).resolve()
        if not path.is_file():
            raise UserError(f"The plugin file {path} does not exist.")
        return PluginFile(path, path.read_bytes())
    if not all(part.isidentifier() for part in location.split(".")):
        raise UserError(f"A plugin must be a .py file or the name of an installed module; got {location!r}.")
    return PluginPackage(location)


def _find_specs(module: ModuleType) -> dict[str, ModelSpec]:
    """Return the module's specs by variable, without the shipped ones that it imports."""
    return {
        variable: value
        for variable, value in vars(module).items()
        if isinstance(value, ModelSpec) and value is not SHIPPED_SPECS.get(value.name)
    }


def _index_specs(source: PluginFile | PluginPackage, specs_by_variable: dict[str, ModelSpec]) -> dict[str, ModelSpec]:
    """Return the specs by model name. Raises UserError for a name that is not unique."""
    specs: dict[str, ModelSpec] = {}
    for variable, spec in specs_by_variable.items():
        prefix = f"{variable} in the plugin {source} has the name {spec.name!r}"
        if spec.name in SHIPPED_SPECS:
            raise UserError(f"{prefix}, which a shipped model has. Give it another name.")
        if specs.setdefault(spec.name, spec) is not spec:
            raise UserError(f"{prefix}, which another model there has. Give it another name.")
    return specs


@contextmanager
def _report_import_errors(source: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
        location = f" at line {frames[-1].lineno}" if frames else ""
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"Importing the plugin {source} failed{location}: {cause}") from error
