package store

import (
	"context"
	"errors"
	"fmt"

	"example.com/quota"
	"github.com/go-sql-driver/mysql"
)

var errDuplicateKey = &mysql.MySQLError{Number: 1062}

// TopUp raises the total by amount, once for each payment however often it is called. The credit can be
// spent when it returns, even while the sync is down.
func (s Store) TopUp(ctx context.Context, q Quota, amount int64, payment string) (int64, error) {
	if amount <= 0 {
		return 0, fmt.Errorf("store: top-up amount must be positive, got %d", amount)
	}
	if err := s.recordTopUp(ctx, q, amount, payment); err != nil && !errors.Is(err, errDuplicateKey) {
		return 0, err
	}
	// The clock is read before the row, so the highest version includes every earlier top-up.
	var version int64
	const readClock = "SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
	if err := s.SQL.QueryRowContext(ctx, readClock).Scan(&version); err != nil {
		return 0, err
	}
	total, used, err := s.readRow(ctx, q)
	if err != nil {
		return 0, err
	}
	// LOAD leaves an existing account unchanged, so GRANT sets its total. A negative total, which
	// GRANT does not accept, is left to the sync.
	available, err := s.Client.LoadAccount(ctx, q.formatKey(), total, used, s.Settings)
	if err != nil || total < 0 {
		return available, err
	}
	available, err = s.Client.UpsertGrant(ctx, q.formatKey(), quota.Grant{Name: "quota", Total: total, Version: version})
	if errors.Is(err, quota.ErrConflict) {
		// The caller must retry, which reads a later version. ErrConflict would tell it not to.
		return 0, fmt.Errorf("store: version %d of %s has another total", version, q.formatKey())
	}
	return available, err
}

func (s Store) recordTopUp(ctx context.Context, q Quota, amount int64, payment string) error {
	tx, err := s.SQL.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	const insertTopUp = "INSERT INTO top_ups (payment, user_id, type, amount) VALUES (?, ?, ?, ?)"
	if _, err := tx.ExecContext(ctx, insertTopUp, payment, q.User, q.Type, amount); err != nil {
		return err
	}
	const increaseTotal = "INSERT INTO quota (user_id, type, total) VALUES (?, ?, ?) ON DUPLICATE KEY UPDATE total = total + ?"
	if _, err := tx.ExecContext(ctx, increaseTotal, q.User, q.Type, amount, amount); err != nil {
		return err
	}
	return tx.Commit()
}
