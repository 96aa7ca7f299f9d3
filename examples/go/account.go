package quota

import (
	"context"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// Settings are an account's settings. A zero field selects the default, or keeps the current value.
type Settings struct {
	// Retention is how long an idempotency key is retained, and so how late a request may be retried.
	Retention time.Duration
	// IdleTimeout is how long an account without writes stays in Redis.
	IdleTimeout time.Duration
	// Alerts are the balances at which the account fires an alert. An empty, non-nil slice removes them.
	Alerts []int64
}

// Grant holds the arguments of QUOTA.GRANT. A zero field selects the option's default.
type Grant struct {
	Name  string
	Total int64
	// The location of From is the calendar of renewals: a zone from [time.LoadLocation], or else its
	// offset. [time.Local] counts as UTC, so that every host sends the same terms.
	From, Until time.Time
	// Every is a count and a unit, such as "1 MONTH".
	Every    string
	Soft     bool
	Rollover int64
	Priority uint8
	Used     int64
	// Period is any time in the period to which Used belongs.
	Period  time.Time
	Version int64
	// Scope restricts the grant to the requests with this [Request.Scope].
	Scope string
}

// OpenAccount creates an account, or changes its settings. It returns what is available.
func (c Client) OpenAccount(ctx context.Context, key string, hasJournal bool, settings Settings) (int64, error) {
	args := []any{"QUOTA.OPEN", key}
	args = appendIf(args, hasJournal, "JOURNAL")
	return c.setUpAccount(ctx, settings.appendArgs(args))
}

// LoadAccount creates a missing account with a journal and one grant, and returns what is available.
func (c Client) LoadAccount(ctx context.Context, key string, total, used int64, settings Settings) (int64, error) {
	return c.setUpAccount(ctx, settings.appendArgs([]any{"QUOTA.LOAD", key, total, used}))
}

// UpsertGrant creates a grant on an existing account, or replaces the terms of a lower version. It
// returns what is available.
func (c Client) UpsertGrant(ctx context.Context, key string, grant Grant) (int64, error) {
	args := []any{"QUOTA.GRANT", key, grant.Name, grant.Total, "PRIORITY", grant.Priority, "VERSION", grant.Version}
	args = appendIf(args, !grant.From.IsZero(), "FROM", formatTime(grant.From))
	args = appendIf(args, !grant.Until.IsZero(), "UNTIL", grant.Until.Unix())
	count, unit, _ := strings.Cut(grant.Every, " ")
	args = appendIf(args, grant.Every != "", "EVERY", count, unit)
	args = appendIf(args, grant.Soft, "SOFT")
	args = appendIf(args, grant.Rollover != 0, "ROLLOVER", grant.Rollover)
	args = appendIf(args, grant.Scope != "", "SCOPE", grant.Scope)
	args = appendIf(args, grant.Used != 0 || !grant.Period.IsZero(), "USED", grant.Used)
	args = appendIf(args, !grant.Period.IsZero(), "PERIOD", grant.Period.Unix())
	available, err := c.setUpAccount(ctx, args)
	if redis.HasErrorPrefix(err, "the account does not exist") {
		return 0, &RejectedError{Cause: ErrMissing, Key: key}
	}
	return available, err
}

func (c Client) setUpAccount(ctx context.Context, args []any) (int64, error) {
	reply, err := parseIntegers(c.send(ctx, idempotentWrite, args...))
	if err != nil {
		return 0, err
	}
	if reply[0] < 0 {
		return 0, newReplyError(reply)
	}
	return reply[1], nil
}

func (s Settings) appendArgs(args []any) []any {
	args = appendIf(args, s.Retention != 0, "REMEMBER", ceilSeconds(s.Retention))
	args = appendIf(args, s.Alerts != nil, "ALERTS", len(s.Alerts))
	for _, threshold := range s.Alerts {
		args = append(args, threshold)
	}
	return appendIf(args, s.IdleTimeout != 0, "IDLE", ceilSeconds(s.IdleTimeout))
}

func appendIf(args []any, condition bool, option ...any) []any {
	if condition {
		return append(args, option...)
	}
	return args
}

func formatTime(instant time.Time) string {
	zone := instant.Location().String()
	if strings.Contains(zone, "/") && instant.Location() != time.Local {
		return instant.Format("2006-01-02T15:04:05") + "[" + zone + "]"
	}
	if instant.Location() == time.Local {
		instant = instant.UTC()
	}
	return instant.Format(time.RFC3339)
}
