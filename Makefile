PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: train test lint

# Two ranks, unless there is exactly one GPU. Words in ARGS go to launch.py.
train: $(READY)
	@set -e; \
	ranks=$$($(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)'); \
	out=runs/quickstart_$$(date +%Y-%m-%d_%H-%M-%S); \
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $$ranks \
		launch.py --config-name examples/quickstart output_dir=$$out $(ARGS); \
	echo; echo "A sample of what it writes:"; \
	$(BIN)/python examples/sample.py $$out/model "The class " --tokens 90

# Two workers, since one leaves a second core mostly idle. With ARGS there is one: some slow tests measure the machine.
test: $(READY)
	$(BIN)/python -m pytest $(or $(ARGS),-n 2 --dist loadfile)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

$(READY): requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Headrace needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.lock
	touch $@
