PYTHON ?= python3
BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
VERSION := $(shell cat .python-version)
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt
COMPILE := $(UV) pip compile --quiet --universal --python-version $(VERSION) --no-header --no-annotate pyproject.toml
# Like pip, trust the system's certificates, which a hospital's proxy may need.
export UV_SYSTEM_CERTS ?= true

.PHONY: sweep install test lint lock cluster cluster-stop

sweep: install
	$(BIN)/python -m mehpan_ray.sweep --space r_mehpan

install: .venv/.installed

test: lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The runtime libraries are resolved alone first, so that a test helper cannot hold one back.
lock: | $(UV)
	$(COMPILE) --upgrade | $(COMPILE) --upgrade --extra test --constraint - --output-file constraints.txt

cluster: install
	$(BIN)/python cluster/servers.py prepare

cluster-stop: install
	$(BIN)/python cluster/servers.py stop

.uv/bin/uv:
	@$(PYTHON) -m pip install --quiet --target .uv uv 2> .uv.log \
	  || { echo "error: $(PYTHON) -m pip could not install uv (see .uv.log). Put uv on PATH and run make again." >&2; exit 1; }
	@rm .uv.log

.venv/.installed: pyproject.toml constraints.txt .python-version | $(UV)
	@$(BIN)/python --version 2> /dev/null | grep -qF "Python $(VERSION)." \
	  || $(UV) venv --quiet --clear --python $(VERSION) .venv 2> /dev/null \
	  || { echo "error: Python $(VERSION) was not found, and \`$(UV) python install $(VERSION)\` failed. Put python$(VERSION) on PATH and run make again." >&2; exit 1; }
	$(INSTALL) pip --editable .
	@touch $@

.venv/.installed-test: .venv/.installed
	$(INSTALL) --editable '.[test]'
	@touch $@
