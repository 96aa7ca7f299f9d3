.PHONY: demo test-sync bench-sync bench-audit bench-show

# The program mostly waits for its database, so it is built without the module's slow link-time optimization.
QUICK_BUILD = --config 'profile.release.lto="off"' --config profile.release.codegen-units=16 \
  --config profile.release.package.libsqlite3-sys.opt-level=1

demo: $(MODULE) $(PROGRAM) server ## Charge accounts, kill the sync, restore an old dump, wipe Redis, and watch the sync repair it
	@scripts/need sqlite3
	@scripts/demo "$(QUOTA_MODULE)" "$(CURDIR)/$(PROGRAM)"

test-sync: $(MODULE) $(DATABASES) server ## Run the sync on PostgreSQL, MySQL, MariaDB, PgBouncer, a cluster, Sentinel and TLS
	@scripts/need libssl sqlite3 openssl mariadb pgbouncer promtool
	cargo test --locked --test sync-servers

bench-sync: $(MODULE) $(DATABASES) server ## Measure the sync and reconciliation (ONLY= for one database, reconciliation or tables)
	QUOTA_PROGRAM="$(CURDIR)/$(PROGRAM)" \
	  cargo bench $(QUICK_BUILD) --locked --package redis-quota-cli --bench sync --bench reconciliation --bench tables

bench-audit: $(MODULE) $(PROGRAM) $(DATABASES) server ## Measure audit and recovery on a million accounts (ONLY= for one database, ACCOUNTS= for fewer)
	QUOTA_PROGRAM="$(CURDIR)/$(PROGRAM)" \
	  cargo bench $(QUICK_BUILD) --locked --package redis-quota-cli --bench audit

bench-show: $(MODULE) $(PROGRAM) $(DATABASES) server ## Measure show on ten million entries (ONLY= for one database, ENTRIES= for fewer)
	QUOTA_PROGRAM="$(CURDIR)/$(PROGRAM)" \
	  cargo bench $(QUICK_BUILD) --locked --package redis-quota-cli --bench show
