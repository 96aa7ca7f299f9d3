package store

import (
	"fmt"
	"strconv"
	"time"
)

func (q Quota) formatKey() string {
	return fmt.Sprintf("quota:remain:%d:%d", q.User, q.Type)
}

// formatDailyKey takes the date as an integer, such as 20270102.
func formatDailyKey(metric string, user, date int64) (string, error) {
	_, err := time.Parse("20060102", strconv.FormatInt(date, 10))
	return fmt.Sprintf("quota:daily:%s:%d:%d", metric, user, date), err
}

func formatUnreadKey(user int64) string {
	return fmt.Sprintf("notification:unread:%d", user)
}

// formatReceiptKey is in the cluster slot of a counter whose name has no braces.
func formatReceiptKey(counter, requestID string) string {
	return "{" + counter + "}:receipt:" + requestID
}
