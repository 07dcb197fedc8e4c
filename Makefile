PYTHON ?= python3
VENV ?= .venv
WORKERS ?= logical

BIN := $(VENV)/bin
BUILD_INPUTS := setup.cfg setup.py $(wildcard gorgo_native/runtime/*.[ch] gorgo_native/include/*.h)

.PHONY: demo test benchmarks lint clean
# Two pips must not write to one environment at once.
.NOTPARALLEL:

demo: $(VENV)/installed-examples
	$(BIN)/python examples/digits.py

test: $(VENV)/installed-test
	$(BIN)/python -m pytest --numprocesses=$(WORKERS) --maxprocesses=8

benchmarks: $(VENV)/installed-benchmarks
	$(BIN)/python benchmarks/race.py --chart docs/images/speed.svg
	$(BIN)/python benchmarks/race.py --module families --systems gorgo,jax,torch --rounds 1
	$(BIN)/python benchmarks/race.py --module onnx_workloads --systems gorgo,onnxruntime
	$(BIN)/python benchmarks/properties.py

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build dist *.egg-info gorgo_native/_runtime.*.so

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# installed-NAME records that the checkout is installed, in place, with the extra NAME.
$(VENV)/installed-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	$(BIN)/python -m compileall -q gorgo gorgo_native
	touch $@
