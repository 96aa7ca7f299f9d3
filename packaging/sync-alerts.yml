# Prometheus alert rules for `redis-quota sync --listen`.
groups:
  - name: redis-quota-sync
    rules:
      - alert: QuotaSyncMissing
        expr: absent(quota_sync_healthy)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No sync is running, so entries accumulate in Redis.

      - alert: QuotaSyncStalled
        expr: time() - quota_sync_last_good_round_timestamp_seconds > 60
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No iteration on {{ $labels.primary }} succeeds. The sync's log names the cause.

      - alert: QuotaSyncBehind
        expr: quota_sync_oldest_entry_age_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: An entry on {{ $labels.primary }} has been pending for {{ $value | humanizeDuration }}.

      - alert: QuotaSyncAccountsHeldBack
        expr: quota_sync_accounts_held_back > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The entries of {{ $value }} blocked accounts cannot be stored. The sync's log names them.

      - alert: QuotaSyncDrift
        expr: increase(quota_sync_drift_corrections_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Accounts were corrected after a fault. The sync's log names them.

      - alert: QuotaSyncUnhealthy
        expr: quota_sync_healthy == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The sync is unhealthy, and its /healthz reports the reason.
