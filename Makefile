PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: env demo test lint

env: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch==2.13.0
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: env
	$(BIN)/ptq calibrate --model distilbert/distilgpt2 --data examples/sample.txt \
		--samples 16 --seq-len 48 --out out/gpt
	$(BIN)/ptq export out/gpt --out out/gpt.onnx
	$(BIN)/ptq verify out/gpt --onnx out/gpt.onnx

# With huge pages, glibc's malloc spares the tests on a real model most of their page faults.
test: env
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
		$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
