// Throughput measures requests per second from end to end, with package quota and with a Lua script on
// the same client. Each caller waits for a reply before it calls again. `make bench-clients` runs it.
package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"example.com/quota"
	"github.com/redis/go-redis/v9"
)

const (
	callerCount    = 200
	userCount      = 5000
	requestCount   = 40_000
	initialBalance = 1_000_000
)

var (
	ctx       = context.Background()
	sentCount atomic.Int64
)

// A request returns the remaining balance, which is negative if a script rejects it.
type request func(client redis.UniversalClient, user, id string) (int64, error)

type job struct {
	name        string
	module, lua request
}

func requireValue[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// prepareJobs loads the scripts, and creates each user's keys.
func prepareJobs(client redis.UniversalClient) []job {
	loadScript := func(name string) string {
		source := requireValue(os.ReadFile("../../benches/lua/" + name))
		return requireValue(client.ScriptLoad(ctx, string(source)).Result())
	}
	debit, debitOnce := loadScript("debit.lua"), loadScript("debit_once.lua")
	c := quota.Client{Redis: client}
	for index := range userCount {
		user := strconv.Itoa(index)
		requireValue(c.CreateCounter(ctx, "counter:"+user, initialBalance, 0))
		requireValue(c.OpenAccount(ctx, "account:"+user, false, quota.Settings{}))
		requireValue(c.UpsertGrant(ctx, "account:"+user, quota.Grant{Name: "plan", Total: initialBalance}))
	}
	return []job{{
		name: "A debit",
		module: func(client redis.UniversalClient, user, _ string) (int64, error) {
			return quota.Client{Redis: client}.Debit(ctx, quota.Balance{Key: "counter:" + user}, 1, quota.Receipt{})
		},
		lua: func(client redis.UniversalClient, user, _ string) (int64, error) {
			return client.EvalSha(ctx, debit, []string{"counter:" + user}, 1).Int64()
		},
	}, {
		name: "An idempotent charge",
		module: func(client redis.UniversalClient, user, id string) (int64, error) {
			leg := quota.Leg{Account: quota.Balance{Key: "account:" + user}, Amount: 1}
			result, err := quota.Client{Redis: client}.Charge(ctx, quota.Request{ID: id}, leg)
			return requireValue(result, err).Available[0], nil
		},
		lua: func(client redis.UniversalClient, user, id string) (int64, error) {
			return client.EvalSha(ctx, debitOnce, []string{"counter:" + user, "id:" + id}, 1, 3600).Int64()
		},
	}}
}

func measureRate(client redis.UniversalClient, send request) float64 {
	last, start := sentCount.Load()+requestCount, time.Now()
	var callers sync.WaitGroup
	for range callerCount {
		callers.Go(func() {
			for index := sentCount.Add(1); index <= last; index = sentCount.Add(1) {
				user, id := strconv.FormatInt(index%userCount, 10), "request-"+strconv.FormatInt(index, 10)
				if reply := requireValue(send(client, user, id)); reply < 0 {
					log.Fatalf("%s was rejected with %d", id, reply)
				}
			}
		})
	}
	callers.Wait()
	return requestCount / time.Since(start).Seconds()
}

func computeMedian(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

func main() {
	address := os.Getenv("REDIS_NODES")
	if address == "" {
		log.Fatal("REDIS_NODES must be the address of an empty server")
	}
	iterationCount := requireValue(strconv.Atoi(cmp.Or(os.Getenv("ROUNDS"), "7")))
	plain := redis.NewClient(&redis.Options{Addr: address})
	defer plain.Close()
	for _, job := range prepareJobs(plain) {
		for index, client := range []redis.UniversalClient{plain, requireValue(plain.AutoPipeline())} {
			var moduleRates, luaRates []float64
			for range iterationCount {
				moduleRates = append(moduleRates, measureRate(client, job.module))
				luaRates = append(luaRates, measureRate(client, job.lua))
			}
			name := []string{"go-redis", "go-redis, auto-pipelined"}[index]
			module, lua := computeMedian(moduleRates), computeMedian(luaRates)
			fmt.Printf("| %s | %s | %.0f | %.0f | %.1f |\n", name, job.name, module, lua, module/lua)
		}
	}
}
