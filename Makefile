PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint docs sweep bench-env gpu-check

demo: $(READY)
	$(BIN)/logprobe score --by word -t "The horse raced past the barn fell."
	$(BIN)/logprobe score -t "The keys to the cabinet are on the table." -t "The keys to the cabinet is on the table."
	@echo "To explore your own text in a browser, run: $(BIN)/logprobe view"

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(PYTEST_FLAGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python scripts/command_reference.py > docs/commands.md

sweep: $(READY)
	$(BIN)/python scripts/sweep/run.py

bench-env: $(READY)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[bench]"

gpu-check: $(READY)
	$(BIN)/python benchmarks/gpu_check.py --device $(DEVICE)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
