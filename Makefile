REDIS_SERVER ?= redis-server
# Debian's Redis service may run code only from under /usr/lib.
PREFIX ?= /usr
MODULE_DIR = $(PREFIX)/lib/redis/modules

MODULE = target/release/libredis_quota.so
PROGRAM = target/release/redis-quota
CORE = Cargo.toml Cargo.lock crates/core/Cargo.toml $(shell find crates/core/src -type f)

# `src/server/fast_path/mod.rs` lists the versions of SUPPORTED and TESTED_MANUALLY.
SUPPORTED = redis-7.0 redis-7.2 redis-7.4 redis-8.0 redis-8.6 redis-8.8 valkey-8.1 valkey-9.0 valkey-9.1
# Neither conda-forge nor Debian has these, so CI cannot run them.
TESTED_MANUALLY = redis-8.2 redis-8.4 redis-8.10 redis-8.12 valkey-9.2
BENCHMARKED = redis-7.0 redis-8.8 valkey-9.1
server = $(foreach name,$(1),$(CURDIR)/.servers/$(name)/bin/redis-server)
DATABASES = .servers/mysql/bin/mysqld .servers/postgresql/bin/postgres
conda = scripts/need micromamba && micromamba create --yes --quiet --override-channels \
  --channel conda-forge --prefix "$(CURDIR)/.servers/$(1)"

export REDIS_SERVER
export CARGO_TARGET_DIR = target
export QUOTA_MODULE = $(CURDIR)/$(MODULE)
# The tests spend most of their time waiting for servers.
export RUST_TEST_THREADS ?= 4

.PHONY: build help run test lint server
.NOTPARALLEL:

build: $(MODULE) $(PROGRAM) ## Build the module and the redis-quota program

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.* ## /\1|/p' $(MAKEFILE_LIST) | awk -F'|' '{ printf "%-14s %s\n", $$1, $$2 }'

$(MODULE): $(CORE) $(shell find src -type f)
	@scripts/need cargo cc libclang
	cargo build --release --locked --package redis-quota
	@touch $@

$(PROGRAM): $(CORE) $(wildcard crates/*/Cargo.toml) $(shell find crates/cli/src crates/reconcile/src -type f)
	@scripts/need cargo cc libssl
	cargo build $(QUICK_BUILD) --release --locked --package redis-quota-cli
	@touch $@

server:
	@scripts/need redis-server
	@case "$$("$(REDIS_SERVER)" --version)" in *" v="[1-6].*) \
	  echo "$(REDIS_SERVER) is older than Redis 7.0. Select a newer one with REDIS_SERVER=."; exit 1;; esac

run: $(MODULE) server ## Serve the commands on port 6390 (REDIS_SERVER= selects the binary)
	@mkdir -p data
	"$(REDIS_SERVER)" redis.conf

test: $(MODULE) server ## Run the quick suite
	@scripts/need libssl sqlite3
	cargo test --locked

lint: ## Check formatting, lints and types in every language
	@scripts/need cc libclang libssl shellcheck luacheck
	cargo fmt --all --check
	cargo check --locked
	cargo clippy --locked --all-targets --test '*' -- -D warnings
	shellcheck scripts/* tests/faults/valgrind tests/packages/official-entrypoint packaging/redis-quota-entrypoint .ci/run
	luacheck --quiet --std lua51 --read-globals redis KEYS ARGV -- benches/lua packaging/*.lua
	$(MAKE) -C examples lint

$(call server,%):
	@$(call conda,$*) $(subst -,-server=,$*)

# conda-forge lacks these two, and Debian 13 has them.
$(call server,redis-8.0 valkey-8.1): $(call server,%):
	scripts/debian-server $(firstword $(subst -, ,$*))-server .servers/$*

.servers/mysql/bin/mysqld:
	@$(call conda,mysql) mysql-server mysql-client

.servers/postgresql/bin/postgres:
	@$(call conda,postgresql) postgresql

include make/*.mk
