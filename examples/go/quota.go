// Package quota is a typed client for the counters, accounts and inboxes of redis-quota, on go-redis.
//
// A [RejectedError] and [ErrConflict] mean that the call changed nothing. After any other error it may
// or may not have been applied: even OOM can be the reply to a retry. Call again with the same
// [Request.ID] or [Receipt], within its retention.
package quota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	defaultMaxAttempts = 4
	retryBackoff       = 100 * time.Millisecond
)

// transientErrors are the prefixes of the error replies that a retry can fix.
var transientErrors = []string{"LOADING", "READONLY", "MASTERDOWN", "TRYAGAIN", "CLUSTERDOWN", "MOVED", "ASK"}

// Client is safe for concurrent use.
type Client struct {
	// Redis is a plain, Sentinel or cluster client, or the result of its AutoPipeline method.
	Redis redis.UniversalClient
	// MaxAttempts limits how often an idempotent call is passed to go-redis, which also retries. The
	// default is 4.
	MaxAttempts int
	// Replicas is how many replicas must confirm each write. If all of them must, no failover loses one.
	// WAIT blocks its connection, so Redis must then be a *redis.Client or a *redis.ClusterClient.
	Replicas int
}

type commandKind int

const (
	read commandKind = iota
	idempotentWrite
	nonIdempotentWrite
)

// noRetryCmd is a command that go-redis does not retry.
type noRetryCmd struct{ *redis.Cmd }

func (noRetryCmd) NoRetry() bool { return true }

// send runs a command whose first argument after its name is a key, and retries it with the same args
// unless it is a nonIdempotentWrite. With ErrUnconfirmed, it returns the reply too.
func (c Client) send(ctx context.Context, kind commandKind, args ...any) (any, error) {
	for attempt := 1; ; attempt++ {
		reply, err := c.sendOnce(ctx, kind, args)
		if err == nil {
			return reply, nil
		}
		if redis.HasErrorPrefix(err, "CONFLICT") {
			return nil, fmt.Errorf("%w: %w", ErrConflict, err)
		}
		if kind == nonIdempotentWrite || attempt >= cmp.Or(c.MaxAttempts, defaultMaxAttempts) || !isTransient(err) {
			return reply, err
		}
		select {
		case <-ctx.Done():
			return nil, errors.Join(ctx.Err(), err)
		case <-time.After(time.Duration(attempt) * retryBackoff):
		}
	}
}

func (c Client) sendOnce(ctx context.Context, kind commandKind, args []any) (any, error) {
	cmd := redis.NewCmd(ctx, args...)
	cmd.SetFirstKeyPos(1)
	var cmder redis.Cmder = cmd
	if kind == nonIdempotentWrite {
		cmder = noRetryCmd{cmd}
	}
	if kind != read && c.Replicas > 0 {
		return c.sendAndWait(ctx, cmder, cmd)
	}
	// Process joins an auto-pipeline. Do would bypass it, at a third of the throughput.
	if err := c.Redis.Process(ctx, cmder); err != nil {
		return nil, err
	}
	return cmd.Result()
}

func isTransient(err error) bool {
	if _, isReply := errors.AsType[redis.Error](err); isReply {
		return slices.ContainsFunc(transientErrors, func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) })
	}
	return !errors.Is(err, ErrUnconfirmed) && !errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, redis.ErrClosed)
}

// parseInteger converts a result of send.
func parseInteger(reply any, err error) (int64, error) {
	value, isInteger := reply.(int64)
	if !isInteger && err == nil {
		return 0, newReplyError(reply)
	}
	return value, err
}

// parseIntegers converts a result of send to an array of at least two integers, or to nil with an error.
func parseIntegers(reply any, err error) ([]int64, error) {
	elements, _ := reply.([]any)
	if len(elements) < 2 {
		return nil, cmp.Or(err, newReplyError(reply))
	}
	values := make([]int64, len(elements))
	for index, element := range elements {
		var isInteger bool
		if values[index], isInteger = element.(int64); !isInteger {
			return nil, newReplyError(reply)
		}
	}
	return values, err
}

func ceilSeconds(duration time.Duration) int64 {
	return int64((duration + time.Second - 1) / time.Second)
}
