# Every target but `build` needs root. docs/testing.md says what each one does.

HOST = $(shell rustc -vV | sed -n 's/^host: //p')
BUILT = $(abspath $(or $(CARGO_TARGET_DIR),target))
PROFILE ?= release
DEBUG = $(BUILT)/debug/mesolet
STATIC = $(BUILT)/$(HOST)/$(PROFILE)/mesolet
VENV = target/venv/bin

SOURCES = find .ci scripts integration -type f -not -path '*/__pycache__/*'
SHELL_FILES = $(shell $(SOURCES) -exec grep -lE '^\#!.*[/ ](ba)?sh$$' {} +)
# The conformance cases are fixed, so no linter has a say in them.
PYTHON_FILES = $(shell $(SOURCES) -name '*.py' -not -name 'test_*' -not -name conftest.py -not -name client.py)

.PHONY: demo build setup test lint test-rust test-mesos test-cgroup-v2 soak bench
.NOTPARALLEL:

demo:
	@scripts/setup demo
	cargo build --locked --workspace --bins
	$(DEBUG) run examples/hello.yaml

# With an explicit target, the flag does not reach build scripts and macros, which cannot be static.
build:
	RUSTFLAGS="$(RUSTFLAGS) -C target-feature=+crt-static" cargo build --locked --profile $(PROFILE) --target $(HOST)
	@echo "built $(STATIC)"

setup:
	@scripts/setup

test: lint test-rust test-mesos

lint: setup
	cargo fmt --all --check
	shellcheck $(SHELL_FILES)
	$(VENV)/ruff check --line-length 120 $(PYTHON_FILES)
	$(VENV)/ruff format --line-length 120 --check $(PYTHON_FILES)
	$(VENV)/mypy --strict $(PYTHON_FILES)
	cargo clippy --locked --workspace --all-targets -- -D warnings

# One selection of targets for both commands, so that dependencies are built once, with one set of features.
test-rust: setup
	cargo build --locked --workspace --bins --tests
	cargo test --locked --workspace --no-fail-fast

test-mesos: setup
	cargo build --locked --workspace --bins --tests
	$(VENV)/python integration/mesos-conformance/run.py $(DEBUG)

test-cgroup-v2: setup
	integration/cgroup-v2/run

# RUNTIME=docker or RUNTIME=cri for only one of them.
soak: setup
	cargo build --locked --workspace --bins --tests
	cargo test --locked --workspace --test e2e pods::soak::$(RUNTIME) -- --ignored --nocapture --test-threads 1

bench: setup build
	MESOLET_BIN=$(STATIC) cargo test --locked --workspace --bench run -- $(ROUNDS)
