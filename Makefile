PYTHON ?= python3
PYTHON_3_12 ?= python3.12
GPU_RUN ?= gpu-run
BIN := .venv/bin
SOURCE_DIRECTORIES := $(shell find core kernels jax_impl bench -type d ! -name __pycache__)
# -P keeps this directory off the path: transformers would take kernels/ for its own dependency.
PYTEST := -P -m pytest -n auto --maxprocesses 8 --dist loadfile

# The install leaves compiling to the first import. With no bytecode, every process would repeat it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint test-versions install-oldest install-newest test-oldest test-newest
.PHONY: gpu-install gpu-check gpu-mlp gpu-sanitize results

demo: .venv/installed
	$(BIN)/elukit-bench demo

test: .venv/installed
	$(BIN)/python $(PYTEST) -m 'not slow'

test-slow: .venv/installed
	$(BIN)/python $(PYTEST) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p elukit
	$(BIN)/lint-imports --no-cache

.venv/dependencies: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt
	touch $@

# A strict editable install is a tree of links, so a new source file needs a new install.
.venv/installed: .venv/dependencies pyproject.toml $(SOURCE_DIRECTORIES)
	PYTHONWARNINGS=ignore $(BIN)/pip install -q --no-deps -e . --config-settings editable_mode=strict
	touch $@

test-versions: test-oldest test-newest

install-oldest: VERSIONS := torch==2.11.0 triton==3.6.0 jax==0.11.2
install-oldest install-newest: install-%:
	$(PYTHON_3_12) -m venv .venv-$*
	.venv-$*/bin/pip install -q --upgrade --upgrade-strategy eager -e '.[all,test]' $(VERSIONS) \
		--config-settings editable_mode=strict

test-oldest test-newest: test-%: install-%
	.venv-$*/bin/python $(PYTEST)

# The GPU targets use the packages that $(PYTHON) already has, and need no network.
ON_GPU := PYTHONPATH=$(CURDIR)/build/gpu$${PYTHONPATH:+:$$PYTHONPATH} PYTHONUNBUFFERED=1
gpu-check gpu-sanitize: SHELL := bash
gpu-check gpu-sanitize: .SHELLFLAGS := -o pipefail -c

gpu-install:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU")'
	rm -rf build/gpu build/lib
	$(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation --target build/gpu .
	mkdir -p $(GPU_RUN)

GPU_TESTS := tests/contract tests/bench tests/torch/{backends,ops} tests/torch/fusion/test_gpu_training.py

# The MLP's kernels compile in the background while the tests run, and are timed after them.
gpu-check: gpu-install
	status=0; \
	run_with_timeout() { $(ON_GPU) timeout -s INT -k 10 $$1 $(PYTHON) -P -m "$${@:2}" 2>&1 \
		| tee -a $(GPU_RUN)/log.txt || status=1; }; \
	bench() { run_with_timeout $$1 elukit.bench "$${@:3}" --device gpu --force -o $(GPU_RUN)/gpu-$$2.json; }; \
	for network in rsl_rl rl_games; do for precision in bfloat16 tf32 float32; do \
		OMP_NUM_THREADS=1 run_with_timeout 100 elukit.bench mlp --peer eager --network $$network --precision $$precision \
			--rows 4096 --seconds 0 --force -o build/$$network-$$precision.json >/dev/null & done; done; \
	OMP_NUM_THREADS=1 run_with_timeout 200 pytest -n auto --maxprocesses 14 -m 'gpu or moves_to_gpu' $(GPU_TESTS); \
	wait; \
	run_with_timeout 50 elukit.bench mlp --peer eager --seconds 0.3 --force -o $(GPU_RUN)/gpu-mlp.json; \
	run_with_timeout 150 elukit.bench mlp --network rsl_rl --precision bfloat16,tf32 --rows 24576 --seconds 0.5 \
		--force -o $(GPU_RUN)/gpu-mlp-peers.json; \
	bench 70 models models --framework torch --mode gpu,gpu-tf32,gpu-autocast --seconds 1; \
	bench 15 host host --seconds 0.3; \
	bench 70 torch speed gpu --framework torch --seconds 0.3; \
	bench 35 jax speed gpu --framework jax --seconds 0.3; \
	exit $$status

gpu-mlp: gpu-install
	$(ON_GPU) $(PYTHON) -P -m elukit.bench mlp --network rsl_rl,rl_games,narrow,deep,wide \
		--force -o $(GPU_RUN)/gpu-mlp-all.json

# Without torch's caching allocator, an access past a tensor's end is past its allocation too.
gpu-sanitize: gpu-install
	$(ON_GPU) PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(PYTHON) -P -m pytest tests/contract/test_operands.py tests/contract/test_fused_mlp.py \
		-k '(triton and not long_sums) or chunks or extreme' \
		2>&1 | tee $(GPU_RUN)/sanitizer.txt

# The figures are of the newest releases, but for one run of the oldest JAX, whose XLA differs most.
results: .venv/installed install-newest
	run() { $$1/bin/elukit-bench $$3 --force --output docs/results/$$2.json; }; set -e; \
	for suite in workloads sweep layouts small family; do run .venv-newest $$suite "speed $$suite"; done; \
	for suite in smooth xielu; do run .venv-newest $$suite "speed $$suite --pass backward"; done; \
	for study in sizes models routes startup accuracy activations; do \
		run .venv-newest $$study $$study; done; \
	run .venv routes-old-jax "routes --framework jax"; \
	run .venv models-old-jax "models --model jax-small-mlp,flax-mlp --dtype fp32 --seconds 2"; \
	run .venv accuracy-old-jax "accuracy --framework jax --activation elu"; \
	THP_MEM_ALLOC_ENABLE=1 run .venv-newest huge-pages "speed workloads --framework torch"
	$(BIN)/elukit-bench report docs/results/*.json --plots docs/img --page docs/performance.md
	for plot in docs/img/*; do grep -q $$(basename $$plot) README.md docs/*.md || rm $$plot; done
