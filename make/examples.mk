.PHONY: test-clients bench-clients

test-clients: $(MODULE) .servers/mysql/bin/mysqld server ## Run the Go, Python and Node examples on a server and a cluster
	$(MAKE) -C examples install
	cargo build --locked --bin redis-quota --test clients
	cargo test --locked --test clients

bench-clients: $(MODULE) server ## Measure requests per second from Go and Node, beside Lua on the same client (ROUNDS=)
	$(MAKE) -C examples node/node_modules
	cargo test --quiet --locked --test clients throughput:: -- --ignored --nocapture
