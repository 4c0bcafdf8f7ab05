# .conda has Detectron2, which conda-forge builds for Python 3.13 at most. .venv has the Python of
# .python-version, and runs the tests that do not need Detectron2.
CONDA_ENV := .conda
VENV := .venv
LOCKS := .ci/locks
ENVIRONMENT_FILE ?= environment.yml
PYTHON ?= python$(shell cat .python-version)
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) \
	$(MAMBA_EXE) $(CONDA_EXE))
DISTRIBUTED_TESTS := tests/d2/engine/test_distributed.py
WORKER_COUNT ?= 2
PYTEST := -m pytest -n $(WORKER_COUNT) --dist loadfile --no-loadscope-reorder
export PYTHONNOUSERSITE := 1
# uv installs no bytecode, so without this cache each test subprocess would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo env test test-core test-detectron2 test-distributed test-fast lint benchmark docs lock

demo: env
	$(CONDA_ENV)/bin/rawdet demo

env: $(CONDA_ENV)/.rawdet

test: test-core test-detectron2 test-distributed

test-core: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST) --ignore tests/d2

test-detectron2: $(CONDA_ENV)/.dev
	$(CONDA_ENV)/bin/python $(PYTEST) tests/d2 --ignore $(DISTRIBUTED_TESTS)

test-distributed: $(CONDA_ENV)/.dev
	$(CONDA_ENV)/bin/python $(PYTEST) $(DISTRIBUTED_TESTS)

test-fast: $(VENV)/.dev
	$(VENV)/bin/python $(PYTEST) --ignore tests/d2 -m "not slow and not network"

lint: $(CONDA_ENV)/.dev
	$(CONDA_ENV)/bin/ruff check .
	$(CONDA_ENV)/bin/ruff format --check .
	$(CONDA_ENV)/bin/lint-imports --no-cache
	$(CONDA_ENV)/bin/mypy

benchmark: $(CONDA_ENV)/.dev
	$(CONDA_ENV)/bin/python benchmarks/speed.py

docs: $(VENV)/.dev
	$(VENV)/bin/python tools/generate_api_reference.py > docs/api.md

lock: $(VENV)/.created
	$(VENV)/bin/python $(LOCKS)/update.py "$(CONDA)" $(VENV)/bin/uv

$(CONDA_ENV)/.created: $(ENVIRONMENT_FILE)
ifeq ($(CONDA),)
	$(error Install micromamba (https://mamba.readthedocs.io), mamba or conda, then run make again)
endif
	rm -rf $(CONDA_ENV)
	"$(CONDA)" env create --quiet --yes --prefix "$(CURDIR)/$(CONDA_ENV)" --file $<
	touch $@

$(CONDA_ENV)/.rawdet: $(CONDA_ENV)/.created setup.py
	$(CONDA_ENV)/bin/python -m pip install --quiet --editable ".[hub]"
	touch $@

$(CONDA_ENV)/.dev: $(CONDA_ENV)/.created setup.py $(LOCKS)/conda-constraints.txt | $(VENV)/.created
	$(VENV)/bin/uv pip install --quiet --python $(CONDA_ENV)/bin/python \
		--constraints $(LOCKS)/conda-constraints.txt --editable ".[dev,export,hub]"
	touch $@ $(CONDA_ENV)/.rawdet

$(VENV)/.created: .python-version
	$(PYTHON) -m venv --clear $(VENV)
	$(VENV)/bin/python -m pip install --quiet --constraint $(LOCKS)/requirements.txt uv
	touch $@

# trackers is installed without its dependencies, which include a second OpenCV.
$(VENV)/.dev: $(VENV)/.created setup.py $(LOCKS)/requirements.txt
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python --no-deps \
		--requirements $(LOCKS)/requirements.txt --editable .
	touch $@
