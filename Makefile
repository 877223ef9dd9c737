# docs/reference/make-targets.md says what each target does. Those that start pods or install programs need root.

HOST = $(shell rustc -vV | sed -n 's/^host: //p')
BUILT = $(abspath $(or $(CARGO_TARGET_DIR),target))
PROFILE ?= release
DEBUG = $(BUILT)/debug/mesolet
STATIC = $(BUILT)/$(HOST)/$(PROFILE)/mesolet
VENV = target/venv/bin
CLUSTER ?= /var/lib/mesolet/local
AGENTS ?= 2

# One selection of targets for every command, so that dependencies are built once, with one set of features.
COMPILE = cargo build --locked --workspace --bins --tests
# .config/nextest.toml has the profiles, which select the tests. The tests start many short-lived Go programs, and
# collecting garbage less often saves nearly half of their CPU time.
NEXTEST = GOGC=600 cargo nextest run --locked --workspace --profile
IGNORED = --run-ignored only --no-capture
# A shell would make a background job ignore Ctrl-C.
INTERRUPTIBLE = env --default-signal=INT

SOURCES = find .ci .config deploy fuzz/run scripts integration -type f -not -path '*/__pycache__/*'
SHELL_FILES = $(shell $(SOURCES) -not -name '*.rs' -exec grep -lE '^\#!.*[/ ](ba)?sh$$' {} +)
# The conformance cases never change, so they are not linted.
PYTHON_FILES = scripts/import-cycles .config/check-profiles $(addprefix integration/mesos-conformance/,run.py configured/cluster.py configured/principals.py client.py)

# What `make test-all` runs: everything but the `test-real-mesos` targets, which need a build of Apache Mesos.
SUITES = test test-kubelet-conformance test-long test-bad-pods test-upgrade test-simulation test-placement \
	test-dashboard test-dist test-mesos-in-docker test-cgroup-v2 soak faults churn fuzz

.PHONY: demo cluster cluster-down mesos-in-docker mesos-in-docker-down build dist docs setup compile lint check
.PHONY: check-profiles test-one test-rust test-mesos test-kubelet test-all list-suites $(SUITES)
.PHONY: test-real-mesos test-real-mesos-acls
.PHONY: bench bench-run bench-pods bench-placement bench-policy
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

docs:
	cargo build --locked --workspace --bins
	$(DEBUG) manual markdown >docs/reference/commands.md

setup:
	@scripts/setup

# Setup mostly waits for downloads, so it runs beside the compiler.
compile:
	@scripts/setup compiler
	$(INTERRUPTIBLE) scripts/setup & $(COMPILE); status=$$?; wait $$! && exit $$status

lint:
	@scripts/setup check
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	shellcheck $(SHELL_FILES)
	$(VENV)/ruff check --line-length 120 $(PYTHON_FILES)
	$(VENV)/ruff format --line-length 120 --check $(PYTHON_FILES)
	$(VENV)/mypy --strict --scripts-are-modules $(PYTHON_FILES)
	$(VENV)/python scripts/import-cycles
	cargo clippy --locked --workspace --all-targets -- -D warnings

check-profiles:
	$(VENV)/python .config/check-profiles

check: lint check-profiles
	$(NEXTEST) unit

# The lints take the CPU time that the tests leave idle.
test: compile
	$(INTERRUPTIBLE) nice -n 19 $(MAKE) lint check-profiles >$(BUILT)/lint.log 2>&1 & \
		$(NEXTEST) default; status=$$?; wait $$! || { cat $(BUILT)/lint.log; exit 1; }; exit $$status

# TEST=TEXT runs the tests whose names contain it, ignored or not. CHECK=TEXT chooses among a test's checks.
test-one: compile
	$(NEXTEST) serial --run-ignored all --no-capture $(or $(TEST),$(error set TEST to a part of a test's name))

test-rust: compile
	$(NEXTEST) rust

# For the kubelet's cases, ONLY=GLOB chooses among them, and JOBS=N says how many run at a time.
test-mesos test-kubelet test-kubelet-conformance: test-%: compile
	$(NEXTEST) $* --run-ignored all --no-capture

test-all:
	@for suite in $(SUITES); do $(MAKE) $$suite || failed="$$failed $$suite"; done; \
		[ -z "$$failed" ] || { echo "failed:$$failed" >&2; exit 1; }

list-suites:
	@echo $(SUITES)

test-long: compile
	@scripts/setup-kubernetes traefik
	$(NEXTEST) long --run-ignored only

test-bad-pods: compile
	MESOLET_TEST_PATIENCE=600 $(NEXTEST) bad-pods $(IGNORED)

RELEASE = df55a1e
RELEASED = $(BUILT)/released/$(RELEASE)

# Under a wrapper, cargo keeps that commit's crates apart from ours, and shares only the dependencies.
$(RELEASED)/mesolet:
	mkdir -p $(@D)/source
	git archive $(RELEASE) | tar -x --touch -C $(@D)/source
	cd $(@D)/source && RUSTC_WORKSPACE_WRAPPER=env cargo build --locked --workspace --bins --target-dir $(BUILT)
	cp $(DEBUG) $@

# RECORD=1 also writes the release's fixtures.
test-upgrade: setup $(RELEASED)/mesolet compile
	MESOLET_RELEASED=$(RELEASED)/mesolet RECORD=$(if $(RECORD),$(CURDIR)/integration/fixtures/$(RELEASE)) \
		$(NEXTEST) upgrade $(IGNORED)

# Optimised, but with the debug build's assertions.
test-simulation:
	@scripts/setup check
	MESOLET_SEEDS=100000 cargo nextest run --locked -p mesolet-scheduler --lib --profile simulation \
		--config profile.dev.package.mesolet-scheduler.opt-level=2

test-placement: compile
	$(NEXTEST) placement $(IGNORED)

test-dashboard: compile
	@scripts/setup dashboard
	$(NEXTEST) dashboard $(IGNORED)

test-dist: compile dist
	MESOLET_DIST="$(DIST)" $(NEXTEST) dist $(IGNORED)

test-mesos-in-docker: compile
	@scripts/setup stack
	$(STACK) debian
	MESOLET_TEST_PATIENCE=300 $(NEXTEST) mesos-in-docker $(IGNORED)

test-cgroup-v2: compile
	integration/cgroup-v2/run

# RUNTIME=docker or RUNTIME=cri for only one of them.
soak: compile
	$(NEXTEST) soak $(IGNORED) $(RUNTIME)

# faults: ONLY=WORD,WORD chooses the cells whose names contain one of the words, and JOBS=N the number of clusters.
# Both run on Apache Mesos if MESOLET_TEST_MESOS names one.
# churn: MINUTES=30 is its length, and SEED=N repeats the choices of an earlier run.
faults churn: compile
	MESOLET_TEST_PATIENCE=180 $(NEXTEST) $@ $(IGNORED)

# ONLY='spdy quantity' chooses targets, and FUZZ_SECONDS=60 is the time for each.
fuzz:
	@scripts/setup fuzz
	fuzz/run $(ONLY)

# MESOLET_TEST_MESOS=PREFIX says where Apache Mesos is installed, and MESOLET_TEST_MESOS_PROFILE how to configure it:
# secure, as-installed or hardened.
test-real-mesos: compile
	$(if $(MESOLET_TEST_MESOS),,$(error set MESOLET_TEST_MESOS to where Apache Mesos is installed))
	$(NEXTEST) real-mesos
	$(NEXTEST) real-mesos-only $(IGNORED)

# These always use the hardened profile.
test-real-mesos-acls: compile
	$(if $(MESOLET_TEST_MESOS),,$(error set MESOLET_TEST_MESOS to where Apache Mesos is installed))
	$(NEXTEST) real-mesos-acls $(IGNORED)

bench: bench-run bench-pods

bench-run: setup build
	MESOLET_BIN=$(STATIC) cargo test --locked --workspace --bench run -- $(ROUNDS)

# ROUNDS=N single pods and CROWDS=N of a hundred, on RUNTIME=cri or docker. FLEET=0 leaves out the 5,000 nodes,
# and PEERS=0 upstream's node and the floor.
bench-pods: setup build
	@scripts/setup-kubernetes kubelet
	MESOLET_BIN=$(STATIC) cargo test --locked --workspace --bench pods

# SHAPE=spread or dense for only one of them. PODS=5000, POLICIES=500 and ROUNDS=7 set the size.
bench-policy: setup build
	MESOLET_BIN=$(STATIC) cargo test --locked --workspace --bench policy

bench-placement:
	cargo bench --locked -p mesolet-integration --bench placement -- 1000 10000
