# Every target but `build` needs root. docs/testing.md says what each one does.

HOST = $(shell rustc -vV | sed -n 's/^host: //p')
BUILT = $(abspath $(or $(CARGO_TARGET_DIR),target))
PROFILE ?= release
DEBUG = $(BUILT)/debug/mesolet
STATIC = $(BUILT)/$(HOST)/$(PROFILE)/mesolet
VENV = target/venv/bin
CLUSTER ?= /var/lib/mesolet/local
AGENTS ?= 2

SOURCES = find .ci deploy fuzz/run scripts integration -type f -not -path '*/__pycache__/*'
SHELL_FILES = $(shell $(SOURCES) -not -name '*.rs' -exec grep -lE '^\#!.*[/ ](ba)?sh$$' {} +)
# The conformance cases are fixed, so no linter has a say in them.
PYTHON_FILES = $(shell $(SOURCES) -name '*.py' -not -name 'test_*' -not -name conftest.py -not -name client.py \
	-not -path '*/kubelet-conformance/*')

.PHONY: demo cluster cluster-down build dist test-dist docs setup test lint test-rust test-mesos test-kubelet
.PHONY: test-kubelet-conformance test-long test-dashboard test-cgroup-v2 soak faults churn bench bench-run bench-pods
.PHONY: test-real-mesos test-upgrade test-bad-pods test-simulation test-placement bench-placement
.PHONY: fuzz mesos-in-docker mesos-in-docker-down test-mesos-in-docker
.NOTPARALLEL:

demo:
	@scripts/setup demo
	cargo build --locked --workspace --bins
	$(DEBUG) run examples/hello.yaml

# FLAGS are for `up`, as in FLAGS="--offline --runtime cri".
cluster:
	@scripts/setup cluster
	cargo build --locked --workspace --bins
	@line=$$($(DEBUG) local up --dir "$(CLUSTER)" --agents $(AGENTS) $(FLAGS)) && \
		$(DEBUG) local load --dir "$(CLUSTER)" localhost/busybox:test && echo "$$line"

cluster-down:
	$(DEBUG) local down --dir "$(CLUSTER)"

STACK = integration/mesos-in-docker/stack

# MESOS_IMAGE=IMAGE for real Mesos. BINARY=FILE takes a mesolet that is already built.
mesos-in-docker:
	@scripts/setup stack
	$(if $(BINARY),,$(MAKE) build)
	@line=$$($(STACK) up "$(or $(BINARY),$(STATIC))") && $(STACK) load localhost/busybox:test && echo "$$line"

mesos-in-docker-down:
	$(STACK) down

# With an explicit target, the flag does not reach build scripts and macros, which cannot be static.
build:
	RUSTFLAGS="$(RUSTFLAGS) -C target-feature=+crt-static" cargo build --locked --profile $(PROFILE) --target $(HOST)
	@echo "built $(STATIC)"

DIST = $(BUILT)/packages

# BINARY=FILE packages a static mesolet that is already built.
dist:
	$(if $(BINARY),,$(MAKE) build PROFILE=dist)
	scripts/package "$(or $(BINARY),$(BUILT)/$(HOST)/dist/mesolet)" "$(DIST)"

test-dist: setup dist
	cargo build --locked --workspace --bins --tests
	MESOLET_DIST="$(DIST)" cargo test --locked --workspace --test e2e -- --ignored --test-threads 1 dist::

docs:
	cargo build --locked --workspace --bins
	$(DEBUG) manual markdown >docs/commands.md

setup:
	@scripts/setup

test: lint test-rust test-mesos test-kubelet

lint: setup
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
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

# These are ignored tests so that they have the machine to themselves. ONLY=GLOB chooses cases, and JOBS=N their number
# at a time.
test-kubelet: setup
	cargo build --locked --workspace --bins --tests
	cargo test --locked --workspace --test e2e -- --ignored --exact conformance::cases::cri

test-kubelet-conformance: setup
	cargo build --locked --workspace --bins --tests
	cargo test --locked --workspace --test e2e -- --ignored --test-threads 1 conformance::

test-long: setup
	cargo build --locked --workspace --bins --tests
	cargo test --locked --workspace --no-fail-fast -- --ignored --test-threads 1 \
		--skip bad_pods:: --skip conformance:: --skip dist:: --skip faults:: --skip mesos_in_docker:: \
		--skip placement:: --skip pods::soak --skip real_mesos:: --skip released:: --skip watching::

test-bad-pods: setup
	cargo build --locked --workspace --bins --tests
	MESOLET_TEST_PATIENCE=600 cargo test --locked --workspace --test e2e -- --ignored --nocapture --test-threads 1 bad_pods::

RELEASE = df55a1e
RELEASED = $(BUILT)/released/$(RELEASE)

# Under a wrapper, cargo keeps that commit's crates apart from ours, and shares only the dependencies.
$(RELEASED)/mesolet:
	mkdir -p $(@D)/source
	git archive $(RELEASE) | tar -x --touch -C $(@D)/source
	cd $(@D)/source && RUSTC_WORKSPACE_WRAPPER=env cargo build --locked --workspace --bins --target-dir $(BUILT)
	cp $(DEBUG) $@

# RECORD=1 also writes the release's fixtures.
test-upgrade: setup $(RELEASED)/mesolet
	cargo build --locked --workspace --bins --tests
	MESOLET_RELEASED=$(RELEASED)/mesolet RECORD=$(if $(RECORD),$(CURDIR)/integration/fixtures/$(RELEASE)) \
		cargo test --locked --workspace --test e2e -- --ignored --nocapture --test-threads 1 released::

test-dashboard:
	@scripts/setup dashboard
	cargo build --locked --workspace --bins --tests
	cargo test --locked --workspace --test e2e -- --ignored --test-threads 1 watching::

test-mesos-in-docker:
	@scripts/setup stack
	$(STACK) debian
	cargo build --locked --workspace --bins --tests
	MESOLET_TEST_PATIENCE=300 cargo test --locked --workspace --test e2e -- --ignored mesos_in_docker::

# ONLY='spdy quantity' chooses targets, and FUZZ_SECONDS=60 is the time for each.
fuzz:
	@scripts/setup fuzz
	fuzz/run $(ONLY)

# What does not run on real Mesos, as Perl patterns for the start of a test's name.
WITHOUT_MESOS = cgroups::(?!under_mesos) check:: harness:: images:: logs::(?!run_) manual:: network:: node:: placement:: \
	pods:: reclaim:: runtime::(?!kubelet::run_) server:: sources:: executor::protocol:: scheduler::a_bad_start volumes::
ONLY_LOCAL_MESOS = faults:: run::remote::a_lost_kill local_cluster::commands:: operations::zookeeper:: \
	run::a_pull_is_shown bad_pods::crashes:: security::ports::
E2E = cargo test --locked --workspace --test e2e --

# MESOLET_TEST_MESOS=PREFIX says where Apache Mesos is installed.
test-real-mesos: setup
	$(if $(MESOLET_TEST_MESOS),,$(error set MESOLET_TEST_MESOS to where Apache Mesos is installed))
	cargo build --locked --workspace --bins --test e2e
	names=$$($(E2E) --list | sed -n 's/: test$$//p' | \
		grep -vP "^($$(echo '$(WITHOUT_MESOS) $(ONLY_LOCAL_MESOS)' | tr ' ' '|'))") && \
		$(E2E) --test-threads 2 --exact $$names
	$(E2E) --ignored --test-threads 1 real_mesos:: conformance::cases::cri

test-cgroup-v2: setup
	integration/cgroup-v2/run

# RUNTIME=docker or RUNTIME=cri for only one of them.
soak: setup
	cargo build --locked --workspace --bins --tests
	cargo test --locked --workspace --test e2e pods::soak::$(RUNTIME) -- --ignored --nocapture --test-threads 1

# ONLY=WORD,WORD chooses the cells whose names hold one of the words, and JOBS=N the number of clusters.
faults: setup
	cargo build --locked --workspace --bins --tests
	MESOLET_TEST_PATIENCE=180 cargo test --locked --workspace --test e2e -- --ignored --nocapture --exact faults::matrix

# MINUTES=30 is its length, and SEED=N repeats the choices of an earlier run.
churn: setup
	cargo build --locked --workspace --bins --tests
	MESOLET_TEST_PATIENCE=180 cargo test --locked --workspace --test e2e -- --ignored --nocapture faults::churn

bench: bench-run bench-pods

bench-run: setup build
	MESOLET_BIN=$(STATIC) cargo test --locked --workspace --bench run -- $(ROUNDS)

# ROUNDS=N single pods and CROWDS=N of a hundred, on RUNTIME=cri or docker. FLEET=0 leaves out the 5,000 nodes,
# and PEERS=0 upstream's node and the floor.
bench-pods: setup build
	@scripts/setup-kubernetes kubelet
	MESOLET_BIN=$(STATIC) cargo test --locked --workspace --bench pods

# Optimised, but with the debug build's assertions.
test-simulation:
	MESOLET_SEEDS=100000 cargo test --locked -p mesolet-scheduler --lib simulation \
		--config profile.dev.package.mesolet-scheduler.opt-level=2

test-placement: setup
	cargo test --locked --workspace --test e2e -- --ignored --nocapture placement::

bench-placement:
	cargo bench --locked -p mesolet-integration --bench placement -- 1000 10000
