package quota

import (
	"errors"
	"fmt"
)

// The causes of a [RejectedError], for [errors.Is].
var (
	ErrMissing             = errors.New("quota: the key is missing")
	ErrInsufficientBalance = errors.New("quota: insufficient balance")
	ErrOverLimit           = errors.New("quota: the count would exceed its limit")
	ErrUnknownID           = errors.New("quota: no refundable charge has this id")
)

var (
	// ErrConflict means that a receipt, id or version belongs to another request.
	ErrConflict = errors.New("quota: conflict")
	// ErrUnconfirmed means that the primary applied the call, but a failover could lose it.
	ErrUnconfirmed = errors.New("quota: too few replicas have confirmed the change")
)

// RejectedError reports a call that changed nothing, and whose id or receipt was not recorded.
type RejectedError struct {
	Cause error
	// Key is the first key that rejected the call.
	Key string
	// Available is set if an account rejects with ErrInsufficientBalance. For a refund, it is what was charged.
	Available int64
}

func (e *RejectedError) Error() string { return fmt.Sprintf("%v (key %q)", e.Cause, e.Key) }

func (e *RejectedError) Unwrap() error { return e.Cause }

// The statuses in the module's replies.
const (
	statusReplay       = 1
	statusMissing      = -1
	statusInsufficient = -2
	statusUnknownID    = -3
)

var causesByStatus = map[int64]error{
	statusMissing:      ErrMissing,
	statusInsufficient: ErrInsufficientBalance,
	statusUnknownID:    ErrUnknownID,
}

func newReplyError(reply any) error { return fmt.Errorf("quota: unexpected reply %v", reply) }
