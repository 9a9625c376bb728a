# Each alert fires for the replica in trouble, and not for the healthy one.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="attnd", instance="sick"}', values: 0x20}
      - {series: 'up{job="attnd", instance="well"}', values: 1x20}
      - {series: 'up{job="attnd", instance="gone"}', values: 1x10 stale}
      - {series: 'attnd_requests_total{instance="sick", method="POST", status="200"}', values: 0+90x20}
      - {series: 'attnd_requests_total{instance="sick", method="POST", status="503"}', values: 0+10x20}
      - {series: 'attnd_requests_total{instance="well", method="POST", status="200"}', values: 0+99x20}
      - {series: 'attnd_requests_total{instance="well", method="POST", status="503"}', values: 0+1x20}
      - {series: 'attnd_phase_seconds_bucket{instance="sick", phase="queue", le="1"}', values: 0+90x20}
      - {series: 'attnd_phase_seconds_bucket{instance="sick", phase="queue", le="10"}', values: 0+100x20}
      - {series: 'attnd_phase_seconds_bucket{instance="sick", phase="queue", le="+Inf"}', values: 0+100x20}
      - {series: 'attnd_phase_seconds_bucket{instance="well", phase="queue", le="1"}', values: 0+100x20}
      - {series: 'attnd_phase_seconds_bucket{instance="well", phase="queue", le="+Inf"}', values: 0+100x20}
      - {series: 'attnd_cache_bytes{instance="sick"}', values: 95x20}
      - {series: 'attnd_cache_bytes{instance="well"}', values: 50x20}
      - {series: 'attnd_cache_limit_bytes{instance="sick"}', values: 100x20}
      - {series: 'attnd_cache_limit_bytes{instance="well"}', values: 100x20}
      - {series: 'attnd_budget_misses_total{instance="sick"}', values: 0x10 1x10}
      - {series: 'attnd_budget_misses_total{instance="well"}', values: 0x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="sick"}', value: 5}, {labels: '{instance="gone"}', value: 1}]
