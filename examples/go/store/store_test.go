package store

import (
	"database/sql"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"example.com/quota"
	"example.com/quota/internal/redistest"
	"github.com/redis/go-redis/v9"
)

var (
	expectResult   = redistest.ExpectResult
	requireNoError = redistest.RequireNoError
	lastUserID     atomic.Int64
)

func newStore(t *testing.T) Store {
	db, err := sql.Open("mysql", os.Getenv("MYSQL_DSN"))
	requireNoError(t, err)
	t.Cleanup(func() { db.Close() })
	settings := quota.Settings{Retention: time.Hour, IdleTimeout: 24 * time.Hour}
	return Store{Client: quota.Client{Redis: redistest.Connect(t, nil)}, SQL: db, Settings: settings}
}

// insertRow inserts a new user's row.
func insertRow(t *testing.T, s Store, total, used int64) Quota {
	q := Quota{lastUserID.Add(1), 1}
	_, err := s.SQL.Exec("INSERT INTO quota VALUES (?, ?, ?, ?)", q.User, q.Type, total, used)
	requireNoError(t, err)
	return q
}

// waitUntilEqual repeats call until it returns the expected value, and fails after one minute.
func waitUntilEqual(t *testing.T, expected int64, call func() (int64, error)) {
	t.Helper()
	deadline := time.Now().Add(time.Minute)
	for got, err := call(); got != expected || err != nil; got, err = call() {
		if time.Now().After(deadline) {
			t.Fatalf("got %d, %v; expected %d", got, err, expected)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func TestMissingAccountIsLoadedFromSQL(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	expectResult(t, 0, ErrNoQuota)(s.Debit(ctx, Quota{0, 1}, 30, "a"))
	for range 10 {
		expectResult(t, 100, nil)(s.GetAvailable(ctx, insertRow(t, s, 150, 50)))
		q := insertRow(t, s, 150, 50)
		expectResult(t, 70, nil)(s.Debit(ctx, q, 30, "a"))
		expectResult(t, 0, quota.ErrInsufficientBalance)(s.Debit(ctx, q, 71, "b"))
	}
}

func TestTopUpIsAvailableImmediately(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	q := insertRow(t, s, 100, 0)
	expectResult(t, 0, nil)(s.Debit(ctx, q, 100, "first"))
	for iteration := range 20 {
		id := fmt.Sprint("top-up-", iteration)
		expectResult(t, 500, nil)(s.TopUp(ctx, q, 500, id))
		expectResult(t, 0, nil)(s.Debit(ctx, q, 500, id))
		expectResult(t, 0, nil)(s.TopUp(ctx, q, 500, id))
	}
	expectResult(t, 500, nil)(s.TopUp(ctx, Quota{q.User, 2}, 500, "new-row"))
	expectResult(t, -50, nil)(s.TopUp(ctx, insertRow(t, s, -100, 0), 50, "negative-total"))
}

func TestDuplicateTopUpsConcurrentWithLoadsAndDebits(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	q := insertRow(t, s, 100, 0)
	for iteration := range 20 {
		var group sync.WaitGroup
		errs := make([]error, 4)
		for i := range 2 {
			group.Go(func() { _, errs[i] = s.TopUp(ctx, q, 100, fmt.Sprint("race-", iteration)) })
			group.Go(func() { _, errs[2+i] = s.Debit(ctx, q, 3, fmt.Sprint(iteration)) })
		}
		group.Wait()
		requireNoError(t, errors.Join(errs...))
	}
	waitUntilEqual(t, 100+20*97, func() (int64, error) { return s.GetAvailable(ctx, q) })
	waitUntilEqual(t, 20*3, func() (used int64, err error) {
		err = s.SQL.QueryRow("SELECT used FROM quota WHERE user_id = ?", q.User).Scan(&used)
		return used, err
	})
}

func TestSQLUpdateIsReconciledAfterRejection(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	q := insertRow(t, s, 100, 100)
	for request, change := range []string{"used = 0", "total = total + 100"} {
		debit := func() (int64, error) { return s.Debit(ctx, q, 100, fmt.Sprint(request)) }
		expectResult(t, 0, quota.ErrInsufficientBalance)(debit())
		_, err := s.SQL.Exec("UPDATE quota SET "+change+" WHERE user_id = ?", q.User)
		requireNoError(t, err)
		waitUntilEqual(t, 0, debit)
	}
}

func TestReserveAndSettle(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	q := insertRow(t, s, 100, 0)
	expectResult(t, 20, nil)(s.Reserve(ctx, q, 80, "a", time.Minute))
	expectResult(t, 0, quota.ErrInsufficientBalance)(s.Debit(ctx, q, 30, "b"))
	expectResult(t, -1, nil)(s.Settle(ctx, q, 101, "a"))
	expectResult(t, -1, nil)(s.Settle(ctx, q, 101, "a"))
}

func TestCounterIsUnchangedUntilDeleted(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	q := insertRow(t, s, 150, 50)
	requireNoError(t, s.Client.Redis.Set(ctx, q.formatKey(), 100, 0).Err())
	if _, err := s.Debit(ctx, q, 30, "a"); !redis.HasErrorPrefix(err, "WRONGTYPE") {
		t.Fatal(err)
	}
	expectResult(t, 100, nil)(s.Client.Redis.GetDel(ctx, q.formatKey()).Int64())
	expectResult(t, 70, nil)(s.Debit(ctx, q, 30, "a"))
}

func TestCounts(t *testing.T) {
	s, ctx := newStore(t), t.Context()
	expectResult(t, 4, nil)(s.AddDaily(ctx, "chat", 7, 20270102, 4, 6))
	expectResult(t, 0, quota.ErrOverLimit)(s.AddDaily(ctx, "chat", 7, 20270102, 3, 6))
	expectResult(t, 4, nil)(s.GetDaily(ctx, "chat", 7, 20270102))
	expectResult(t, 0, nil)(s.GetDaily(ctx, "chat", 7, 20270103))
	if _, err := s.GetDaily(ctx, "chat", 7, 20270229); err == nil {
		t.Fatal("expected an error for the invalid date 20270229")
	}
	expectResult(t, 1, nil)(s.AddNotification(ctx, 7, "a"))
	expectResult(t, 2, nil)(s.AddNotification(ctx, 7, "b"))
	expectResult(t, 1, nil)(s.MarkRead(ctx, 7, "a"))
	expectResult(t, 1, nil)(s.GetUnread(ctx, 7))
}

func TestKeyNamesMatchCrate(t *testing.T) {
	published, err := os.ReadFile("../../../tests/key-names.txt")
	requireNoError(t, err)
	balance := Quota{7, 1}.formatKey()
	daily, _ := formatDailyKey("chat", 7, 20270102)
	names := []string{balance, Quota{math.MinInt64, math.MaxInt64}.formatKey(), daily, formatUnreadKey(7), formatReceiptKey(balance, "req-9")}
	if !slices.Equal(names, strings.Fields(string(published))) {
		t.Fatalf("got %q", names)
	}
}
