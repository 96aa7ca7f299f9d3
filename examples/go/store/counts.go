package store

import (
	"context"

	"example.com/quota"
)

// AddDaily counts amount unless that would exceed limit.
func (s Store) AddDaily(ctx context.Context, metric string, user, date, amount, limit int64) (int64, error) {
	key, err := formatDailyKey(metric, user, date)
	if err != nil {
		return 0, err
	}
	return s.Client.IncrementDaily(ctx, key, amount, limit)
}

func (s Store) GetDaily(ctx context.Context, metric string, user, date int64) (int64, error) {
	key, err := formatDailyKey(metric, user, date)
	if err != nil {
		return 0, err
	}
	return s.Client.GetDaily(ctx, key)
}

// AddNotification counts a notification, once. If it can be read before it is counted, use an inbox instead.
func (s Store) AddNotification(ctx context.Context, user int64, notification string) (int64, error) {
	key := formatUnreadKey(user)
	return s.Client.IncrementUnread(ctx, key, 1, s.newReceipt(key, "sent:"+notification))
}

func (s Store) MarkRead(ctx context.Context, user int64, notification string) (int64, error) {
	key := formatUnreadKey(user)
	return s.Client.DecrementUnread(ctx, key, 1, s.newReceipt(key, "read:"+notification))
}

func (s Store) GetUnread(ctx context.Context, user int64) (int64, error) {
	return s.Client.GetUnread(ctx, formatUnreadKey(user))
}

func (s Store) newReceipt(counter, event string) quota.Receipt {
	return quota.Receipt{Key: formatReceiptKey(counter, event), TTL: s.Settings.Retention}
}
