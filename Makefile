# The interpreter of .python-version, wherever it is installed. Override it with PYTHON=/path/to/python.
PYTHON ?= $(shell sh tools/find_python.sh)
# Installed first. Override it to choose a build: make run TORCH="torch --index-url ..."
TORCH ?= torch

# Modules are compiled when first imported, since most of those installed never are.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = $(@D)/bin/pip install --quiet --no-compile

.PHONY: run test lint gpu-check

run: .venv/ready
	.venv/bin/fedtemper train

# In the files' own order, the long deployments do not come last.
test: .venv-test/ready
	OMP_NUM_THREADS=1 .venv-test/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv-test/ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

gpu-check: .venv-test/ready
	@.venv-test/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("Torch finds no CUDA GPU.")'
	.venv-test/bin/pytest --quiet tests/federation/test_compilation.py
	.venv-test/bin/python benchmarks/bench_compile.py

.venv/ready: PACKAGE = .
.venv-test/ready: PACKAGE = .[test,lint]
# An oracle for the rules against poisoning, whose dependencies would replace torch.
.venv-test/ready: BARE = byzfl==0.0.11
.venv/ready .venv-test/ready: pyproject.toml Makefile .python-version
	@sh tools/find_python.sh "$(PYTHON)" >/dev/null
	"$(PYTHON)" -m venv --clear $(@D)
	$(INSTALL) $(TORCH)
	$(INSTALL) --editable "$(PACKAGE)"
	$(if $(BARE),$(INSTALL) --no-deps $(BARE))
	touch $@
