package quota

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"
)

// Request identifies and describes one use of credit.
type Request struct {
	// ID is the idempotency key. Reuse it for each retry and step of this request, and for no other.
	ID string
	// Labels go into the journal entry as JSON.
	Labels map[string]any
	// Scope, the label $scope, lets the request use the grants of that scope first.
	Scope string
	// Time, the label $time, is when the usage happened. Only [Client.Settle] accepts it.
	Time time.Time
}

// Leg is an account and its amount. A call changes all of its legs or none, and in a cluster they must
// share a slot.
type Leg struct {
	Account Balance
	Amount  int64
}

// Result is the reply to a call that was not rejected.
type Result struct {
	// Available has one value for each leg.
	Available []int64
	// IsReplay reports that the call had already been applied, possibly by an automatic retry, or had nothing to do.
	IsReplay bool
}

// Charge deducts each leg's amount if all of them are available.
func (c Client) Charge(ctx context.Context, request Request, legs ...Leg) (Result, error) {
	return c.spend(ctx, "QUOTA.CHARGE", request, legs)
}

// Reserve holds at least each leg's amount for at least ttl. Call it again to hold more, or for longer.
func (c Client) Reserve(ctx context.Context, request Request, ttl time.Duration, legs ...Leg) (Result, error) {
	return c.spend(ctx, "QUOTA.RESERVE", request, legs, ceilSeconds(ttl))
}

// ReserveUpTo holds as much of the leg's amount as is available, and returns what the request now holds.
func (c Client) ReserveUpTo(ctx context.Context, request Request, ttl time.Duration, leg Leg) (int64, error) {
	// RESERVE reads only the reserved labels.
	request.Labels = map[string]any{"$upto": true}
	result, err := c.Reserve(ctx, request, ttl, leg)
	if err != nil {
		return 0, err
	}
	return result.Available[0], nil
}

// Settle replaces the request's holds with each leg's amount, into debt if need be.
func (c Client) Settle(ctx context.Context, request Request, legs ...Leg) (Result, error) {
	return c.spend(ctx, "QUOTA.SETTLE", request, legs)
}

// Refund returns each leg's amount, of what the request was charged. It follows the scope and time of
// that charge, so it sends only the request's ID and Labels.
func (c Client) Refund(ctx context.Context, request Request, legs ...Leg) (Result, error) {
	return c.spend(ctx, "QUOTA.REFUND", Request{ID: request.ID, Labels: request.Labels}, legs)
}

// Release drops the holds of requestID.
func (c Client) Release(ctx context.Context, requestID string, accounts ...Balance) (Result, error) {
	args, legs := []any{"QUOTA.RELEASE"}, make([]Leg, len(accounts))
	for index, account := range accounts {
		args, legs[index].Account = append(args, account.Key), account
	}
	return c.sendLegs(ctx, legs, append(args, requestID))
}

func (c Client) spend(ctx context.Context, command string, request Request, legs []Leg, afterID ...any) (Result, error) {
	labels, err := request.encodeLabels()
	if err != nil {
		return Result{}, fmt.Errorf("quota: cannot encode the labels of request %q: %w", request.ID, err)
	}
	args := append(make([]any, 0, 2*len(legs)+4), command)
	for _, leg := range legs {
		args = append(args, leg.Account.Key, leg.Amount)
	}
	args = append(append(args, request.ID), afterID...)
	if labels != nil {
		args = append(args, labels)
	}
	return c.sendLegs(ctx, legs, args)
}

// sendLegs sends args, and again after loading each leg that is missing.
func (c Client) sendLegs(ctx context.Context, legs []Leg, args []any) (Result, error) {
	if len(legs) == 0 {
		return Result{}, errors.New("quota: the call names no account")
	}
	for loadCount := 0; ; loadCount++ {
		reply, err := parseIntegers(c.send(ctx, idempotentWrite, args...))
		// A rejection needs no replica's confirmation.
		if reply == nil || reply[0] >= 0 && err != nil {
			return Result{}, err
		}
		if reply[0] >= 0 {
			return Result{Available: reply[1:], IsReplay: reply[0] == statusReplay}, nil
		}
		cause := causesByStatus[reply[0]]
		if cause == nil || len(reply) != 3 || reply[1] < 1 || reply[1] > int64(len(legs)) {
			return Result{}, newReplyError(reply)
		}
		account := legs[reply[1]-1].Account
		if cause != ErrMissing || account.Load == nil || loadCount == len(legs) {
			return Result{}, &RejectedError{Cause: cause, Key: account.Key, Available: reply[2]}
		}
		if err := account.Load(ctx); err != nil {
			return Result{}, err
		}
	}
}

// encodeLabels returns nil if the command needs no labels argument.
func (r Request) encodeLabels() ([]byte, error) {
	// Without labels after it, an ID that is a JSON object would be parsed as labels.
	if len(r.Labels) == 0 && r.Scope == "" && r.Time.IsZero() && !strings.Contains(r.ID, "{") {
		return nil, nil
	}
	labels := make(map[string]any, len(r.Labels)+2)
	maps.Copy(labels, r.Labels)
	if r.Scope != "" {
		labels["$scope"] = r.Scope
	}
	if !r.Time.IsZero() {
		labels["$time"] = r.Time.Unix()
	}
	return json.Marshal(labels, json.Deterministic(true))
}
