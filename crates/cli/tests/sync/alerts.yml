# For `promtool test rules`.
rule_files: [../../../../packaging/sync-alerts.yml]
tests:
  - name: a sync that works raises no alert
    interval: 1m
    input_series:
      - { series: 'quota_sync_healthy', values: 1x20 }
      - { series: 'quota_sync_last_good_round_timestamp_seconds', values: 0+60x20 }
      - { series: 'quota_sync_oldest_entry_age_seconds', values: 0.1x20 }
      - { series: 'quota_sync_accounts_held_back', values: 0x20 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 15m, exp_samples: [] }
  - name: a stalled sync fires every alert
    interval: 1m
    input_series:
      - { series: 'quota_sync_healthy', values: 0x20 }
      - { series: 'quota_sync_last_good_round_timestamp_seconds', values: 0x20 }
      - { series: 'quota_sync_oldest_entry_age_seconds', values: 0+60x20 }
      - { series: 'quota_sync_accounts_held_back', values: 1x20 }
      - { series: 'quota_sync_drift_corrections_total', values: 0+1x20 }
    promql_expr_test:
      - { expr: 'count(ALERTS{alertstate="firing"})', eval_time: 15m, exp_samples: [{ value: 5 }] }
  - name: one that is gone is missed
    interval: 1m
    promql_expr_test:
      - { expr: 'count(ALERTS{alertname="QuotaSyncMissing", alertstate="firing"})', eval_time: 15m, exp_samples: [{ value: 1 }] }
