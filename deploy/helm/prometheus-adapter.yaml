# Values for prometheus-adapter's chart. They define the metric that `autoscaling.with: hpa` reads.
rules:
  custom:
    - seriesQuery: framelane_queue_seconds_count{namespace!="", pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {as: framelane_queue_seconds}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(framelane_queue_seconds_sum{<<.LabelMatchers>>}[1m]))
        / clamp_min(
        sum by (<<.GroupBy>>) (rate(framelane_queue_seconds_count{<<.LabelMatchers>>}[1m])), 0.001)
