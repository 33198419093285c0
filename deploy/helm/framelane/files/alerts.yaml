# Scrape with the job name `framelane`. Outside Kubernetes, `namespace` and `service` are absent.
groups:
  - name: framelane
    rules:
      - alert: FramelaneDown
        expr: up{job="framelane"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not respond to scrapes."

      # Fires only for a service that has been ready, because a first start may be building engines.
      - alert: FramelaneNotServing
        expr: |
          max by (namespace, service) (framelane_ready or 0 * up{job="framelane"}) == 0
          and max by (namespace, service) (max_over_time(framelane_ready[1d])) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready.

      - alert: FramelaneNotReady
        expr: framelane_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not been ready for half an hour."

      - alert: FramelaneFramesFailing
        expr: |
          sum by (namespace, service, model)
            (rate(framelane_frames_total{status=~"INTERNAL|UNAVAILABLE"}[5m]))
          / sum by (namespace, service, model) (rate(framelane_frames_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            The server fails {{ $value | humanizePercentage }} of the frames for {{ $labels.model }}.

      - alert: FramelaneOverloaded
        expr: |
          sum by (namespace, service)
            (rate(framelane_requests_total{status=~"RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
          / sum by (namespace, service) (rate(framelane_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls are rejected or time out."

      - alert: FramelaneQueueSlow
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, service, model, le) (rate(framelane_queue_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Frames for {{ $labels.model }} wait over half a second for a lane.

      - alert: FramelaneProcessRestarted
        expr: increase(framelane_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.role }} process of {{ $labels.instance }} failed. See its log.

      # A failure before the first scrape shows no increase, so the `or` clause detects it.
      - alert: FramelaneModelLoadFailed
        expr: |
          increase(framelane_model_loads_total{status="failed"}[15m]) > 0
          or (framelane_model_loads_total{status="failed"} > 0
            unless framelane_model_loads_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not load {{ $labels.model }}. See its log."

      - alert: FramelaneGpuMemoryFull
        expr: framelane_gpu_memory_used_bytes / framelane_gpu_memory_total_bytes > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu_uuid }} may lack the memory to load a new version of a model."
