// Package store is the data layer of a service that keeps each user's total and used in MySQL, and
// spends from an account in Redis. `redis-quota sync` applies each charge to the user's row, and any
// other change of that row to the account. Errors are those of package quota, and ErrNoQuota.
package store

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"example.com/quota"
)

var ErrNoQuota = errors.New("store: the user has no quota of this type")

type Store struct {
	Client   quota.Client
	SQL      *sql.DB
	Settings quota.Settings
}

// Quota identifies a row of the table, and its account.
type Quota struct{ User, Type int64 }

// GetAvailable returns what is available. So do Debit, Reserve, Settle and TopUp, after their change.
func (s Store) GetAvailable(ctx context.Context, q Quota) (int64, error) {
	return s.Client.GetAvailable(ctx, s.newAccount(q))
}

// Debit deducts amount if that much is available.
func (s Store) Debit(ctx context.Context, q Quota, amount int64, requestID string) (int64, error) {
	return getAvailable(s.Client.Charge(ctx, quota.Request{ID: requestID}, s.newLeg(q, amount)))
}

// Reserve holds amount until ttl expires. Call it again to hold more, or for longer.
func (s Store) Reserve(ctx context.Context, q Quota, amount int64, requestID string, ttl time.Duration) (int64, error) {
	return getAvailable(s.Client.Reserve(ctx, quota.Request{ID: requestID}, ttl, s.newLeg(q, amount)))
}

// Settle releases the request's hold and deducts the cost in full, into debt if need be.
func (s Store) Settle(ctx context.Context, q Quota, cost int64, requestID string) (int64, error) {
	return getAvailable(s.Client.Settle(ctx, quota.Request{ID: requestID}, s.newLeg(q, cost)))
}

func (s Store) newLeg(q Quota, amount int64) quota.Leg {
	return quota.Leg{Account: s.newAccount(q), Amount: amount}
}

func (s Store) newAccount(q Quota) quota.Balance {
	return quota.Balance{Key: q.formatKey(), Load: func(ctx context.Context) error {
		total, used, err := s.readRow(ctx, q)
		if err == nil {
			_, err = s.Client.LoadAccount(ctx, q.formatKey(), total, used, s.Settings)
		}
		return err
	}}
}

func (s Store) readRow(ctx context.Context, q Quota) (total, used int64, err error) {
	const query = "SELECT total, used FROM quota WHERE user_id = ? AND type = ?"
	err = s.SQL.QueryRowContext(ctx, query, q.User, q.Type).Scan(&total, &used)
	if errors.Is(err, sql.ErrNoRows) {
		err = ErrNoQuota
	}
	return total, used, err
}

func getAvailable(result quota.Result, err error) (int64, error) {
	if err != nil {
		return 0, err
	}
	return result.Available[0], nil
}
