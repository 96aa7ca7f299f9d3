package quota

import (
	"context"
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"
)

// A pipeline is subject to the client's ReadTimeout, so this must be shorter.
const waitTimeoutMs = 1000

// sendAndWait follows cmder, which is or wraps cmd, with WAIT. That covers only what its own connection
// has sent. A pipeline keeps the two together, also when go-redis retries it.
func (c Client) sendAndWait(ctx context.Context, cmder redis.Cmder, cmd *redis.Cmd) (any, error) {
	primary, err := c.findPrimary(ctx, cmd.Args()[1].(string))
	if err != nil {
		return nil, err
	}
	wait := redis.NewIntCmd(ctx, "WAIT", c.Replicas, waitTimeoutMs)
	_, err = primary.Pipelined(ctx, func(pipeline redis.Pipeliner) error {
		return pipeline.BatchProcess(ctx, cmder, wait)
	})
	if err != nil {
		// The client of a single shard follows no redirect, so the next attempt needs the new topology.
		if cluster, isCluster := c.Redis.(*redis.ClusterClient); isCluster && isTransient(err) {
			cluster.ReloadState(ctx)
		}
		return nil, err
	}
	if wait.Val() < int64(c.Replicas) {
		return cmd.Val(), ErrUnconfirmed
	}
	return cmd.Val(), nil
}

// findPrimary bypasses a cluster client, which would send WAIT to any shard, as it has no key.
func (c Client) findPrimary(ctx context.Context, key string) (*redis.Client, error) {
	switch client := c.Redis.(type) {
	case *redis.Client:
		return client, nil
	case *redis.ClusterClient:
		return client.MasterForKey(ctx, key)
	}
	return nil, fmt.Errorf("quota: Replicas needs a *redis.Client or *redis.ClusterClient, got %T: %w", c.Redis, errors.ErrUnsupported)
}
