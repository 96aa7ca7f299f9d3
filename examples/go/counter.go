package quota

import (
	"context"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"
)

// Balance identifies a counter that holds a balance, or an account.
type Balance struct {
	Key string
	// Load, if not nil, creates the key when a call finds it missing. The call is then sent again. Loads
	// can be concurrent, as [Client.CreateCounter] and [Client.LoadAccount] leave an existing key unchanged.
	Load func(context.Context) error
}

// Receipt makes a write to a counter idempotent for TTL. In a cluster, Key must be in the counter's slot.
// A write with the zero Receipt is never retried, as a retry would count again.
type Receipt struct {
	Key string
	TTL time.Duration
}

// GetAvailable returns a counter's balance, or what an account has available.
func (c Client) GetAvailable(ctx context.Context, balance Balance) (int64, error) {
	return balance.loadOnMiss(ctx, func() (int64, error) {
		return parseInteger(c.send(ctx, read, "QUOTA.REMAINGET", balance.Key))
	})
}

// CreateCounter sets a balance unless it exists, and returns the resulting one. A ttl of 0 is none.
func (c Client) CreateCounter(ctx context.Context, key string, balance int64, ttl time.Duration) (int64, error) {
	args := []any{"QUOTA.REMAINSET", key, balance, "NX"}
	if ttl != 0 {
		args = append(args, "EX", ceilSeconds(ttl))
	}
	return parseInteger(c.send(ctx, idempotentWrite, args...))
}

// Debit subtracts amount if the balance covers it, and returns the new balance.
func (c Client) Debit(ctx context.Context, balance Balance, amount int64, receipt Receipt) (int64, error) {
	return balance.loadOnMiss(ctx, func() (int64, error) {
		reply, err := c.updateCounter(ctx, "QUOTA.REMAINDECR", balance.Key, amount, receipt)
		if reply < 0 {
			return 0, &RejectedError{Cause: causesByStatus[reply], Key: balance.Key}
		}
		return reply, err
	})
}

// Credit adds amount, and returns the new balance. Load must not include amount, or it counts twice.
func (c Client) Credit(ctx context.Context, balance Balance, amount int64, receipt Receipt) (int64, error) {
	return balance.loadOnMiss(ctx, func() (int64, error) {
		return c.updateCounter(ctx, "QUOTA.REMAININCR", balance.Key, amount, receipt)
	})
}

// IncrementDaily adds amount unless the count would exceed limit, and returns the new count. It is never
// retried. A cap that must be exact is an account with a daily grant.
func (c Client) IncrementDaily(ctx context.Context, key string, amount, limit int64) (int64, error) {
	count, err := parseInteger(c.send(ctx, nonIdempotentWrite, "QUOTA.DAILYINCR", key, amount, "LIMIT", limit))
	if count == statusInsufficient {
		return 0, &RejectedError{Cause: ErrOverLimit, Key: key}
	}
	return count, err
}

// GetDaily returns a daily count, which is 0 if key is missing.
func (c Client) GetDaily(ctx context.Context, key string) (int64, error) {
	return parseInteger(c.send(ctx, read, "QUOTA.DAILYGET", key))
}

// IncrementUnread adds amount to an unread count, and returns the new count.
func (c Client) IncrementUnread(ctx context.Context, key string, amount int64, receipt Receipt) (int64, error) {
	return c.updateCounter(ctx, "UNREAD.INCR", key, amount, receipt)
}

// DecrementUnread subtracts amount from an unread count, which stops at 0, and returns the new count.
func (c Client) DecrementUnread(ctx context.Context, key string, amount int64, receipt Receipt) (int64, error) {
	return c.updateCounter(ctx, "UNREAD.DECR", key, amount, receipt)
}

// GetUnread returns an unread count, or the total of an inbox.
func (c Client) GetUnread(ctx context.Context, key string) (int64, error) {
	return parseInteger(c.send(ctx, read, "UNREAD.GET", key))
}

func (c Client) updateCounter(ctx context.Context, command, key string, amount int64, receipt Receipt) (int64, error) {
	if receipt.Key == "" {
		return parseInteger(c.send(ctx, nonIdempotentWrite, command, key, amount))
	}
	return parseInteger(c.send(ctx, idempotentWrite, command, key, amount, "ONCE", receipt.Key, ceilSeconds(receipt.TTL)))
}

// loadOnMiss runs call, and if that returns redis.Nil or ErrMissing, loads the balance and runs it again.
func (b Balance) loadOnMiss(ctx context.Context, call func() (int64, error)) (int64, error) {
	value, err := call()
	if b.Load != nil && (errors.Is(err, redis.Nil) || errors.Is(err, ErrMissing)) {
		if err := b.Load(ctx); err != nil {
			return 0, err
		}
		value, err = call()
	}
	if errors.Is(err, redis.Nil) {
		return 0, &RejectedError{Cause: ErrMissing, Key: b.Key}
	}
	return value, err
}
