VENV := .venv/bin
PYTEST := $(VENV)/python -m pytest -q -n auto --maxprocesses 8

.PHONY: demo test test-gpu lint docs dev notebooks

# make demo TEXT=book.txt trains on that file.
unexport TEXT
demo: export JBS_DEMO_TEXT := $(value TEXT)
demo:
	@tools/setup-venv
	@$(VENV)/python -m jbs.demo $${JBS_DEMO_TEXT:+-- "$$JBS_DEMO_TEXT"}

dev:
	@tools/setup-venv dev

test: dev
	JAX_PLATFORMS=cpu JBS_BACKEND=xla $(PYTEST) -m "not compile and not gpu"
	JAX_PLATFORMS=cpu JBS_BACKEND=interpret $(PYTEST) -m "not compile and not gpu and not once and not large"
	JAX_PLATFORMS=cpu JBS_BACKEND=triton $(PYTEST) -m compile
	if nvidia-smi -L >/dev/null 2>&1; then JBS_BACKEND=triton $(PYTEST) -m "not compile"; fi

# Every operation inside scans, slices and CUDA graphs, and whole training steps. Run it after changing a kernel.
test-gpu: dev
	$(VENV)/python -c 'import jbs; assert jbs.current_backend() == "triton", "make test-gpu needs a CUDA GPU"'
	JBS_BACKEND=triton $(VENV)/python -m pytest -q -n logical --maxprocesses 16 -m gpu tests/programs

lint: dev
	$(VENV)/ruff check .
	$(VENV)/ruff format --check .
	$(VENV)/mypy
	$(VENV)/lint-imports --no-cache

# Builds the manual into site/. MkDocs finds ruff, which wraps long signatures, on the PATH.
docs: dev
	PATH="$(CURDIR)/$(VENV):$$PATH" NO_MKDOCS_2_WARNING=1 $(VENV)/mkdocs build --strict

notebooks: dev
	$(VENV)/python tools/run-notebooks notebooks/*.ipynb
