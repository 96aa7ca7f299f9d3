# The tests need REDIS_NODES: one address, or those of a cluster, separated by commas. They expect
# empty servers. Those in Go also need MYSQL_DSN: a database with the empty tables of go/schema.sql.
# Those in Python also need QUOTA_PROGRAM: the path of `redis-quota`.

.PHONY: install lint test-go test-python test-node bench-go bench-node

install: python/.venv/installed node/node_modules
	cd go && go mod download

python/.venv/installed: python/pyproject.toml
	python3 -m venv python/.venv
	cd python && .venv/bin/pip install --quiet --group runtime --group lint
	@touch $@

node/node_modules: node/package-lock.json
	cd node && npm ci --silent
	@touch $@

lint: install
	cd go && test -z "$$(gofmt -l .)" && go vet ./...
	cd python && .venv/bin/ruff check . && .venv/bin/ruff format --check . && .venv/bin/mypy --strict billing.py alerts.py
	cd node && npx biome ci *.js && npx tsc

test-go:
	cd go && go test -count=1 -p 1 ./...

test-python:
	cd python && .venv/bin/python -m unittest

test-node:
	cd node && node --test

bench-go:
	cd go && go run ./throughput

bench-node:
	cd node && node throughput.js
