.PHONY: test-all valgrind fuzz fuzz-build

FUZZ_SECONDS ?= 60
CARGO_FUZZ = .servers/cargo-fuzz/bin/cargo-fuzz

# Common production settings that no test enables itself.
define PRODUCTION_CONFIG
activedefrag yes
active-defrag-ignore-bytes 1
active-defrag-threshold-lower 0
lazyfree-lazy-eviction yes
lazyfree-lazy-expire yes
lazyfree-lazy-server-del yes
lazyfree-lazy-user-del yes
lazyfree-lazy-user-flush yes
replica-lazy-flush yes
repl-diskless-load swapdb
aof-use-rdb-preamble no
rename-command MONITOR ""
endef
export PRODUCTION_CONFIG

# $(call run_tests,SERVERS,TARGET,FILTERS,SKIPS,SETTINGS) runs the tests of a target whose names
# match one of FILTERS and none of SKIPS. It fails if a filter matches no test, which Cargo allows.
define run_tests
@set -e; tests="cargo test --locked --quiet --test $(2) -- $(addprefix --skip ,$(4))"; \
for filter in $(or $(3),""); do \
  $$tests --list $$filter | grep ': test$$' >/dev/null || { echo "No test of $(2) matches '$$filter'."; exit 1; }; \
done; \
for name in $(1); do \
  echo "== $$name: $(strip $(2) $(3) $(5))"; \
  $($(5)) REDIS_SERVER="$(call server,$$name)" $$tests $(3); \
done
endef

WORKLOAD_TESTS = lost_replies crashes:: failover:: runbooks:: memory::reaching
RESHARDING_TESTS = cluster:: maintenance::
TRACKING_ENV = QUOTA_TEST_CONFIG="$$PRODUCTION_CONFIG" QUOTA_TEST_TRACKING=1
NO_FAST_PATH_ENV = QUOTA_TEST_MODULE_ARGS="shortcuts no"
IO_THREADS_ENV = QUOTA_TEST_CONFIG="$$(printf '%s\nio-threads 2' "$$PRODUCTION_CONFIG")"
# Valkey's I/O threads spin, so parallel tests would starve each other's servers.
SERIAL_IO_THREADS_ENV = RUST_TEST_THREADS=1 $(IO_THREADS_ENV)

test-all valgrind: export QUOTA_PROGRAM = $(CURDIR)/$(PROGRAM)

# Atomic migration on Valkey runs only without I/O threads. `docs/guarantees.md` has the reason.
test-all: $(MODULE) $(PROGRAM) $(call server,$(SUPPORTED) redis-6.2 redis-7.0.4) $(DATABASES) ## Run the suite and the fault tests on every supported server
	@scripts/need cc sqlite3
	$(call run_tests,$(SUPPORTED),suite)
	$(call run_tests,redis-8.8,suite,,,TRACKING_ENV)
	$(call run_tests,valkey-9.0,suite,,,NO_FAST_PATH_ENV)
	$(call run_tests,$(SUPPORTED),faults,io_threads:: documented_limits::)
	$(call run_tests,redis-7.0 redis-8.8 valkey-9.1,faults,server_builds:: account_queues::,needs_)
	$(call run_tests,redis-7.0 redis-8.8,faults,guards::,needs_)
	$(call run_tests,valkey-9.1,faults,guards::,needs_ five_minutes)
	$(call run_tests,redis-7.0,faults,$(WORKLOAD_TESTS) $(RESHARDING_TESTS),needs_atomic_migration)
	$(call run_tests,redis-8.8 valkey-9.1,faults,$(WORKLOAD_TESTS) $(RESHARDING_TESTS))
	$(call run_tests,redis-8.8,faults,$(WORKLOAD_TESTS) $(RESHARDING_TESTS),,IO_THREADS_ENV)
	$(call run_tests,valkey-9.1,faults,$(WORKLOAD_TESTS) $(RESHARDING_TESTS),needs_atomic_migration,SERIAL_IO_THREADS_ENV)
	$(call run_tests,redis-8.6 valkey-9.0,faults,needs_atomic_migration)
	$(call run_tests,redis-8.8,faults,long_)
	$(call run_tests,redis-6.2,faults,needs_redis_6)
	$(call run_tests,redis-7.0.4,faults,needs_redis_7_0_4)

# Valgrind sees the heap only of a server whose allocator is libc or a shared jemalloc, as Debian's is.
valgrind: $(MODULE) $(PROGRAM) server ## Run the suite under valgrind
	@scripts/need valgrind sqlite3
	rm -rf target/valgrind && mkdir target/valgrind
	VALGRIND_SERVER="$(REDIS_SERVER)" VALGRIND_LOGS="$(CURDIR)/target/valgrind" \
	  REDIS_SERVER="$(CURDIR)/tests/faults/valgrind" cargo test --locked --test suite
	! grep --recursive . target/valgrind

$(CARGO_FUZZ):
	cargo install --locked --debug --root .servers/cargo-fuzz cargo-fuzz

# The targets run no unsafe code, so they need no sanitizer, and thus no nightly Rust.
fuzz: $(CARGO_FUZZ) ## Run each fuzz target for FUZZ_SECONDS
	@scripts/need cc libclang
	set -e; for target in $$($(CARGO_FUZZ) list); do \
	  $(CARGO_FUZZ) run --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) \
	    -dict=fuzz/tokens.dict -len_control=0 -max_len=512 -timeout=10 -malloc_limit_mb=64 -print_funcs=0 -verbosity=0 -print_final_stats=1; \
	done

# Not --locked, as the lock file of the targets must follow the dependencies of the workspace.
fuzz-build: ## Check that the fuzz targets build and pass the lints
	@scripts/need cc libclang
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo build --manifest-path fuzz/Cargo.toml
	cargo clippy --manifest-path fuzz/Cargo.toml -- -D warnings
