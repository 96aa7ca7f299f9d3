.PHONY: bench bench-all

BENCH = REPORT="$(CURDIR)/target/benchmark.md" cargo bench --locked --package redis-quota --bench cpu

bench: $(MODULE) server ## Measure speed and memory into target/benchmark.md (ONLY= for some rows, BASELINE= to compare with another build)
	$(BENCH)

bench-all: $(MODULE) $(call server,$(BENCHMARKED)) ## Measure the figures in docs/ on three servers and rewrite them (ONLY= for other rows, without rewriting)
	SERVERS="$(call server,$(BENCHMARKED))" DOCS="$(CURDIR)/docs" $(BENCH)
