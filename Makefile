# Each target sets up what it needs, in .venv. SYSTEM_PYTHON is the Python 3.11 or later to build that with.
SYSTEM_PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard csrc/*)

.PHONY: run install test lint bench wheels gpu-check clean

run: install  ## train a tiny model on generated alignments; a second call resumes
	$(BIN)/python pretrain_msa.py --save runs/first

install: .venv/installed

.venv/installed: $(SOURCES)
	test -x $(BIN)/python || $(SYSTEM_PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	$(BIN)/python -m pip install --no-deps msa-pairformer==1.0.2  # a peer; its pins would bring CUDA libraries
	touch $@

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks

# What GPU images tend to lack, for their Python. Run this where there is a network, and copy .whl along.
GPU_PYTHON ?= 3.12
wheels: install
	$(BIN)/python -m pip download --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) --dest .whl xopen backports.zstd

# Uses the machine's own packages and those in .whl, and needs no network. The peers are timed where installed.
gpu-check: export PYTHONPATH := $(abspath build/site):$(PYTHONPATH)
gpu-check:
	test ! -d .whl || $(SYSTEM_PYTHON) -m pip install -q --no-index --no-deps --upgrade --target build/site .whl/*.whl
	$(SYSTEM_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs a GPU')"
	$(SYSTEM_PYTHON) setup.py -q build_ext --inplace
	$(SYSTEM_PYTHON) -m pytest -m gpu -q; status=$$?; $(SYSTEM_PYTHON) -m benchmarks --minutes 2 && exit $$status

clean:
	rm -rf .venv build dist *.egg-info megalite/*.so
