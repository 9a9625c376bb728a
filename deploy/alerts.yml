groups:
  - name: attnd
    rules:
      - alert: AttndDown
        expr: up{job="attnd"} == 0 or absent(up{job="attnd"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "A replica does not answer, or there is none."}

      # With discovery by DNS, a dead replica is not down but gone.
      - alert: AttndReplicaGone
        expr: up{job="attnd"} offset 15m unless up{job="attnd"}
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A replica has left, and its caches with it."}

      - alert: AttndRefusing
        expr: >
          sum by (instance) (rate(attnd_requests_total{method="POST", status=~"503|504"}[5m]))
          / sum by (instance) (rate(attnd_requests_total{method="POST"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of calls are refused or late. Add replicas."}

      - alert: AttndQueueing
        expr: >
          histogram_quantile(0.99,
            sum by (instance, le) (rate(attnd_phase_seconds_bucket{phase="queue"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One call in a hundred waits over a second for cores."}

      - alert: AttndCachesNearlyFull
        expr: attnd_cache_bytes / attnd_cache_limit_bytes > 0.9 unless attnd_data_bytes > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Cache writes will soon get 507. Set ttl_s, or add memory."}

      - alert: AttndStorageFailing
        expr: increase(attnd_data_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The data directory or the bucket has failed, or is damaged. See the log."}

      - alert: AttndBudgetMissed
        expr: increase(attnd_budget_misses_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "An accuracy budget was missed even in f64."}
