// Service puts the data layer behind HTTP, so that a test can kill it like any other process.
//
//	POST /debit/{user}/{type}/{n}/{id}, and likewise /reserve, /settle and /top-up
//
// It responds with 200 and the available amount, 402 for a rejection, 409 for another request's id, or
// 503 if the request must be retried.
package main

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"strings"
	"time"

	"example.com/quota"
	"example.com/quota/store"
	"github.com/redis/go-redis/v9"
)

type operation func(ctx context.Context, q store.Quota, n int64, id string) (int64, error)

func (apply operation) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var q store.Quota
	var n int64
	numbers := r.PathValue("user") + " " + r.PathValue("type") + " " + r.PathValue("n")
	if _, err := fmt.Sscanf(numbers+"\n", "%d %d %d\n", &q.User, &q.Type, &n); err != nil || n < 0 {
		http.Error(w, fmt.Sprintf("user, type and n must be integers, and n at least 0, got %q", numbers), http.StatusBadRequest)
		return
	}
	switch available, err := apply(r.Context(), q, n, r.PathValue("id")); {
	case err == nil:
		fmt.Fprintln(w, available)
	case errors.Is(err, quota.ErrInsufficientBalance), errors.Is(err, store.ErrNoQuota):
		http.Error(w, err.Error(), http.StatusPaymentRequired)
	case errors.Is(err, quota.ErrConflict):
		http.Error(w, err.Error(), http.StatusConflict)
	default:
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	}
}

func main() {
	var s store.Store
	listen := flag.String("listen", "127.0.0.1:8080", "the address to serve on")
	flag.DurationVar(&s.Settings.Retention, "remember", time.Hour, "how late a request may be retried")
	flag.DurationVar(&s.Settings.IdleTimeout, "idle", 24*time.Hour, "how long an unused account stays in Redis")
	flag.IntVar(&s.Client.Replicas, "replicas", 0, "how many replicas must confirm a change")
	flag.Parse()

	s.Client.Redis = redis.NewUniversalClient(&redis.UniversalOptions{
		Addrs:                 strings.Split(os.Getenv("REDIS_NODES"), ","),
		ContextTimeoutEnabled: true,
	})
	var err error
	// WAIT would block every request that shares its pipeline.
	if s.Client.Replicas == 0 {
		if s.Client.Redis, err = s.Client.Redis.AutoPipeline(); err != nil {
			log.Fatal(err)
		}
	}
	if s.SQL, err = sql.Open("mysql", os.Getenv("MYSQL_DSN")); err != nil {
		log.Fatal(err)
	}

	for name, apply := range map[string]operation{
		"debit":  s.Debit,
		"settle": s.Settle,
		"top-up": s.TopUp,
		"reserve": func(ctx context.Context, q store.Quota, n int64, id string) (int64, error) {
			return s.Reserve(ctx, q, n, id, 5*time.Minute)
		},
	} {
		http.Handle("POST /"+name+"/{user}/{type}/{n}/{id}", apply)
	}
	log.Fatal(http.ListenAndServe(*listen, nil))
}
