module example.com/quota

go 1.27

require (
	github.com/go-sql-driver/mysql v1.11.0
	github.com/redis/go-redis/v9 v9.24.1
)

require (
	filippo.io/edwards25519 v1.2.0 // indirect
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	go.uber.org/atomic v1.12.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
)
