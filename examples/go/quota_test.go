package quota

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"reflect"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"example.com/quota/internal/redistest"
	"github.com/redis/go-redis/v9"
)

var (
	expectResult   = redistest.ExpectResult
	requireNoError = redistest.RequireNoError
)

type clientFactory func(redistest.ReplyFilter) Client

// runOnEachClient runs test on a plain client and on both kinds of auto-pipeline.
func runOnEachClient(t *testing.T, test func(*testing.T, clientFactory)) {
	for _, kind := range []string{"plain", "auto-pipeline", "async"} {
		t.Run(kind, func(t *testing.T) {
			test(t, func(filter redistest.ReplyFilter) Client {
				client := redistest.Connect(t, filter)
				var err error
				switch kind {
				case "auto-pipeline":
					client, err = client.AutoPipeline()
				case "async":
					client, err = client.AsyncAutoPipeline()
				}
				requireNoError(t, err)
				return Client{Redis: client}
			})
		})
	}
}

// formatKey returns a key in the slot of the test t.
func formatKey(t *testing.T, name string) string { return "{" + t.Name() + "}:" + name }

// newAccount returns a missing account that is loaded with total.
func newAccount(t *testing.T, c Client, name string, total int64) Balance {
	key := formatKey(t, name)
	return Balance{key, func(ctx context.Context) error {
		_, err := c.OpenAccount(ctx, key, false, Settings{Retention: time.Hour})
		if err == nil {
			_, err = c.UpsertGrant(ctx, key, Grant{Name: "wallet", Total: total})
		}
		return err
	}}
}

func expectValue[T any](t *testing.T, expected T) func(T, error) {
	return func(got T, err error) {
		t.Helper()
		if err != nil || !reflect.DeepEqual(got, expected) {
			t.Fatalf("got %+v, %v; expected %+v", got, err, expected)
		}
	}
}

func expectAvailable(t *testing.T, expected ...int64) func(Result, error) {
	return expectValue(t, Result{Available: expected})
}

func expectRejection(t *testing.T, expected RejectedError) func(Result, error) {
	return func(_ Result, err error) {
		t.Helper()
		if got, isRejection := errors.AsType[*RejectedError](err); !isRejection || *got != expected {
			t.Fatalf("got %#v; expected %#v", err, expected)
		}
	}
}

func expectError(t *testing.T, expected error) func(Result, error) {
	return func(_ Result, err error) {
		t.Helper()
		expectResult(t, 0, expected)(0, err)
	}
}

func TestCounters(t *testing.T) {
	runOnEachClient(t, func(t *testing.T, connect clientFactory) {
		c, ctx := connect(nil), t.Context()
		balance, receipt := Balance{Key: formatKey(t, "balance")}, Receipt{formatKey(t, "receipt"), time.Minute}
		expectResult(t, 0, ErrMissing)(c.GetAvailable(ctx, balance))
		expectResult(t, 0, ErrMissing)(c.Credit(ctx, balance, 1, Receipt{}))
		expectResult(t, 0, ErrMissing)(c.Debit(ctx, balance, 1, Receipt{}))
		balance.Load = func(ctx context.Context) error {
			_, err := c.CreateCounter(ctx, balance.Key, -3, time.Hour)
			return err
		}
		// A balance of -2 or -1 is not a status.
		expectResult(t, -2, nil)(c.Credit(ctx, balance, 1, Receipt{}))
		expectResult(t, 100, nil)(c.Credit(ctx, balance, 102, Receipt{}))
		expectResult(t, 70, nil)(c.Debit(ctx, balance, 30, receipt))
		expectResult(t, 70, nil)(c.Debit(ctx, balance, 30, receipt))
		expectResult(t, 0, ErrConflict)(c.Debit(ctx, balance, 31, receipt))
		expectResult(t, 0, ErrInsufficientBalance)(c.Debit(ctx, balance, 71, Receipt{}))
		requireNoError(t, c.Redis.Del(ctx, balance.Key).Err())
		expectResult(t, 0, ErrInsufficientBalance)(c.Debit(ctx, balance, 1, Receipt{}))
		expectResult(t, -3, nil)(c.GetAvailable(ctx, balance))
	})
}

func TestAccounts(t *testing.T) {
	runOnEachClient(t, func(t *testing.T, connect clientFactory) {
		c, ctx := connect(nil), t.Context()
		team, user := newAccount(t, c, "team", 1000), newAccount(t, c, "user", 100)
		a, b := Request{ID: "a"}, Request{ID: `{"id":"b"}`}
		expectRejection(t, RejectedError{ErrMissing, user.Key, 0})(c.Charge(ctx, a, Leg{team, 1}, Leg{Balance{Key: user.Key}, 1}))
		requireNoError(t, c.Redis.Del(ctx, team.Key).Err())
		expectAvailable(t, 970, 70)(c.Charge(ctx, a, Leg{team, 30}, Leg{user, 30}))
		expectValue(t, Result{[]int64{970, 70}, true})(c.Charge(ctx, a, Leg{team, 30}, Leg{user, 30}))
		expectError(t, ErrConflict)(c.Charge(ctx, a, Leg{team, 31}))
		expectRejection(t, RejectedError{ErrInsufficientBalance, user.Key, 70})(c.Charge(ctx, b, Leg{team, 71}, Leg{user, 71}))
		expectRejection(t, RejectedError{ErrUnknownID, user.Key, 0})(c.Refund(ctx, b, Leg{user, 1}))
		expectAvailable(t, 10)(c.Reserve(ctx, Request{ID: "c"}, time.Minute, Leg{user, 60}))
		expectAvailable(t, 70)(c.Release(ctx, "c", user))
		expectAvailable(t, -5)(c.Settle(ctx, b, Leg{user, 75}))
		expectAvailable(t, 15)(c.Refund(ctx, b, Leg{user, 20}))

		unloadable := Balance{formatKey(t, "none"), func(context.Context) error { return nil }}
		expectError(t, ErrMissing)(c.Charge(ctx, a, Leg{unloadable, 1}))
		unloadable.Load = func(context.Context) error { return io.ErrClosedPipe }
		expectError(t, io.ErrClosedPipe)(c.Charge(ctx, a, Leg{unloadable, 1}))
	})
}

func TestGrantOptionsAndLabelsReachTheServer(t *testing.T) {
	c, ctx := Client{Redis: redistest.Connect(t, nil)}, t.Context()
	account := Balance{Key: formatKey(t, "account")}
	berlin, err := time.LoadLocation("Europe/Berlin")
	requireNoError(t, err)
	expectResult(t, 0, ErrMissing)(c.UpsertGrant(ctx, account.Key, Grant{Name: "early", Total: 1}))
	expectResult(t, 0, nil)(c.OpenAccount(ctx, account.Key, true, Settings{Alerts: []int64{20, 0}}))
	now := time.Now()
	from := time.Date(now.Year()-1, now.Month(), 1, 0, 0, 0, 0, berlin)
	expectResult(t, 600, nil)(c.UpsertGrant(ctx, account.Key, Grant{
		Name: "plan", Total: 1000, From: from, Until: from.AddDate(20, 0, 0), Every: "10 YEARS",
		Rollover: 50, Priority: 3, Used: 400, Period: now, Version: 2,
	}))
	expectResult(t, 610, nil)(c.UpsertGrant(ctx, account.Key, Grant{Name: "cap", Total: 10, From: from.Local(), Every: "1 DAY", Soft: true}))
	// The status 1 means that the version and the terms are the same.
	expectValue(t, []int64{1, 610})(c.Redis.Do(ctx, "QUOTA.GRANT", account.Key, "plan", 1000,
		"FROM", from.Format("2006-01-02T15:04")+"[Europe/Berlin]", "UNTIL", from.AddDate(20, 0, 0).Unix(),
		"EVERY", 10, "YEAR", "ROLLOVER", 50, "PRIORITY", 3, "VERSION", 2).Int64Slice())
	expectValue(t, []int64{1, 610})(c.Redis.Do(ctx, "QUOTA.GRANT", account.Key, "cap", 10, "FROM", from.Unix(), "EVERY", 1, "DAY", "SOFT").Int64Slice())

	expectAvailable(t, 580)(c.Charge(ctx, Request{ID: "a", Labels: map[string]any{"model": "small"}}, Leg{account, 30}))
	entries, err := c.Redis.Do(ctx, "QUOTA.ENTRIES", account.Key, 10).Slice()
	expectValue[any](t, `{"model":"small"}`)(entries[len(entries)-1].([]any)[6], err)
}

func TestInboxes(t *testing.T) {
	runOnEachClient(t, func(t *testing.T, connect clientFactory) {
		c, ctx, inbox := connect(redistest.DropReplies("UNREAD.POST", 1)), t.Context(), t.Name()
		const snowflake = 1234567890123456789
		expectValue(t, UnreadCounts{3, []int64{2, 2, 1}})(c.PostMessages(ctx, inbox, Message{"a", 1}, Message{"a", snowflake}, Message{"b", 5}))
		expectValue(t, UnreadCounts{2, []int64{1}})(c.RemoveMessages(ctx, inbox, Message{"a", 1}))
		expectValue(t, []Conversation{{Message{"a", snowflake}, 1}, {Message{"b", 5}, 1}})(c.ListUnread(ctx, inbox))
		expectValue(t, UnreadCounts{1, []int64{0}})(c.MarkRead(ctx, inbox, Message{"a", snowflake}))
		expectResult(t, 1, nil)(c.GetUnread(ctx, inbox))
		expectResult(t, 0, nil)(c.DropConversations(ctx, inbox, "b"))
	})
}

func TestLostReplyCountsOnce(t *testing.T) {
	runOnEachClient(t, func(t *testing.T, connect clientFactory) {
		c, ctx := connect(nil), t.Context()
		account, daily := newAccount(t, c, "account", 100), formatKey(t, "daily")
		expectResult(t, 100, nil)(c.GetAvailable(ctx, account))
		// go-redis alone stops after four attempts.
		lossy := connect(redistest.DropReplies("QUOTA.CHARGE", 5))
		expectValue(t, Result{[]int64{70}, true})(lossy.Charge(ctx, Request{ID: "a"}, Leg{account, 30}))

		lossy = connect(redistest.DropReplies("QUOTA.REMAINDECR", 1))
		expectResult(t, 0, io.EOF)(lossy.Debit(ctx, account, 30, Receipt{}))
		expectResult(t, 40, nil)(c.GetAvailable(ctx, account))

		lossy = connect(redistest.DropReplies("QUOTA.DAILYINCR", 1))
		expectResult(t, 0, io.EOF)(lossy.IncrementDaily(ctx, daily, 1, 6))
		expectResult(t, 1, nil)(c.GetDaily(ctx, daily))

		lossy = connect(redistest.DropReplies("UNREAD.INCR", 1))
		expectResult(t, 1, nil)(lossy.IncrementUnread(ctx, formatKey(t, "unread"), 1, Receipt{formatKey(t, "receipt"), time.Minute}))
	})
}

func TestConcurrentChargesShareAnAutoPipeline(t *testing.T) {
	var hasBatch atomic.Bool
	pipeliner, err := redistest.Connect(t, func(request, _ []byte) bool {
		if bytes.Count(request, []byte("QUOTA.CHARGE")) > 1 {
			hasBatch.Store(true)
		}
		return true
	}).AutoPipeline()
	requireNoError(t, err)
	c, ctx := Client{Redis: pipeliner}, t.Context()
	account := newAccount(t, c, "account", 1000)
	expectResult(t, 1000, nil)(c.GetAvailable(ctx, account))
	var group sync.WaitGroup
	errs := make([]error, 1000)
	for i := range errs {
		group.Go(func() { _, errs[i] = c.Charge(ctx, Request{ID: fmt.Sprint(i)}, Leg{account, 1}) })
	}
	group.Wait()
	expectValue(t, true)(hasBatch.Load(), errors.Join(errs...))
	expectResult(t, 0, nil)(c.GetAvailable(ctx, account))
}

func TestOOMIsReturnedImmediatelyAndRetryChargesOnce(t *testing.T) {
	c, ctx := Client{Redis: redistest.Connect(t, nil)}, t.Context()
	account := newAccount(t, c, "account", 100)
	expectResult(t, 100, nil)(c.GetAvailable(ctx, account))
	primary, err := c.findPrimary(ctx, account.Key)
	requireNoError(t, err)
	filter := redistest.DropReplies("QUOTA.CHARGE", 1)
	lossy := Client{Redis: redistest.Connect(t, func(request, reply []byte) bool {
		isDelivered := filter(request, reply)
		if !isDelivered {
			primary.ConfigSet(ctx, "maxmemory", "1")
		}
		return isDelivered
	})}
	_, err = lossy.Charge(ctx, Request{ID: "a"}, Leg{account, 30})
	requireNoError(t, primary.ConfigSet(ctx, "maxmemory", "0").Err())
	if !redis.IsOOMError(err) {
		t.Fatal(err)
	}
	expectValue(t, Result{[]int64{70}, true})(c.Charge(ctx, Request{ID: "a"}, Leg{account, 30}))
}

// The servers of this test have no replica.
func TestRetryNeedsReplicaConfirmationAndRejectionDoesNot(t *testing.T) {
	c, ctx := Client{Redis: redistest.Connect(t, redistest.DropReplies("QUOTA.CHARGE", 1))}, t.Context()
	account := newAccount(t, c, "account", 100)
	expectResult(t, 100, nil)(c.GetAvailable(ctx, account))
	c.Replicas = 1
	expectError(t, ErrUnconfirmed)(c.Charge(ctx, Request{ID: "a"}, Leg{account, 30}))
	expectError(t, ErrInsufficientBalance)(c.Charge(ctx, Request{ID: "b"}, Leg{account, 71}))
	expectResult(t, 0, ErrInsufficientBalance)(c.Debit(ctx, account, 71, Receipt{}))

	var err error
	c.Redis, err = c.Redis.AutoPipeline()
	requireNoError(t, err)
	expectError(t, errors.ErrUnsupported)(c.Charge(ctx, Request{ID: "c"}, Leg{account, 1}))
	expectResult(t, 70, nil)(c.GetAvailable(ctx, account))
}

func TestReservedLabels(t *testing.T) {
	c, ctx := Client{Redis: redistest.Connect(t, nil)}, t.Context()
	account := newAccount(t, c, "account", 100)
	expectResult(t, 100, nil)(c.GetAvailable(ctx, account))
	_, err := c.UpsertGrant(ctx, account.Key, Grant{Name: "image-pack", Total: 50, Scope: "images"})
	requireNoError(t, err)
	request := Request{ID: "a", Scope: "images", Labels: map[string]any{"size": 512}}
	expectResult(t, 150, nil)(c.ReserveUpTo(ctx, request, time.Minute, Leg{account, 1000}))
	expectAvailable(t, 120)(c.Settle(ctx, request, Leg{account, 30}))
	expectResult(t, 100, nil)(c.GetAvailable(ctx, account))
	expectAvailable(t, 100)(c.Refund(ctx, request, Leg{account, 30}))
	expectAvailable(t, 140)(c.Charge(ctx, Request{ID: "b", Scope: "images"}, Leg{account, 10}))

	// The pack is live only in the second after the history starts, and pays for usage with that time.
	usageTime := time.Now().Truncate(time.Second).Add(2 * time.Second)
	_, err = c.UpsertGrant(ctx, account.Key, Grant{Name: "pack", Total: 20, From: usageTime, Until: usageTime.Add(time.Second)})
	requireNoError(t, err)
	time.Sleep(time.Until(usageTime.Add(time.Second)))
	expectAvailable(t, 95)(c.Settle(ctx, Request{ID: "c", Time: usageTime}, Leg{account, 25}))
}
