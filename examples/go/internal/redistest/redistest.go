// Package redistest connects tests to the servers in REDIS_NODES.
package redistest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"
)

// A ReplyFilter receives each request with its reply, and drops the reply by returning false.
type ReplyFilter func(request, reply []byte) bool

type filteredConn struct {
	net.Conn
	filter    ReplyFilter
	mutex     sync.Mutex
	request   []byte
	isDropped bool
}

func (c *filteredConn) Write(request []byte) (int, error) {
	c.mutex.Lock()
	c.request = slices.Clone(request)
	c.mutex.Unlock()
	return c.Conn.Write(request)
}

func (c *filteredConn) Read(reply []byte) (int, error) {
	if c.isDropped {
		return 0, io.EOF
	}
	n, err := c.Conn.Read(reply)
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.filter != nil && n > 0 && !c.filter(c.request, reply[:n]) {
		c.isDropped = true
		return 0, io.EOF
	}
	return n, err
}

// Connect returns a client with go-redis's default retry settings. filter may be nil.
func Connect(t *testing.T, filter ReplyFilter) redis.UniversalClient {
	if os.Getenv("REDIS_NODES") == "" {
		t.Fatal("REDIS_NODES is not set")
	}
	client := redis.NewUniversalClient(&redis.UniversalOptions{
		Addrs: strings.Split(os.Getenv("REDIS_NODES"), ","),
		Dialer: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return &filteredConn{Conn: conn, filter: filter}, nil
		},
	})
	t.Cleanup(func() { client.Close() })
	return client
}

// DropReplies drops the first count replies to command.
func DropReplies(command string, count int64) ReplyFilter {
	var replyCount atomic.Int64
	return func(request, _ []byte) bool {
		return !bytes.Contains(request, []byte(command)) || replyCount.Add(1) > count
	}
}

func RequireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ExpectResult returns a function that checks the two results of a call.
func ExpectResult(t *testing.T, expected int64, expectedErr error) func(int64, error) {
	return func(got int64, err error) {
		t.Helper()
		if got != expected || !errors.Is(err, expectedErr) {
			t.Fatalf("got %d, %v; expected %d, %v", got, err, expected, expectedErr)
		}
	}
}
