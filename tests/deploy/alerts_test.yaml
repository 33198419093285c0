# For `promtool test rules`. Each alert fires for one series and not for a similar one.
rule_files: [../../deploy/helm/framelane/files/alerts.yaml]
tests:
  - name: readiness
    interval: 1m
    input_series:
      - {series: 'up{job="framelane", service="down", instance="a"}', values: 1x5 0x40}
      - {series: 'framelane_ready{job="framelane", service="down", instance="a"}', values: 1x5 stale}
      - {series: 'up{job="other", instance="z"}', values: 0x45}
      - {series: 'framelane_ready{service="rolling", instance="b"}', values: 1x45}
      - {series: 'framelane_ready{service="rolling", instance="c"}', values: 1x5 0x20 1x20}
      - {series: 'framelane_ready{service="building", instance="d"}', values: 0x45}
    alert_rule_test:
      - {alertname: FramelaneDown, eval_time: 7m}
      - alertname: FramelaneDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: framelane, service: down, instance: a}
            exp_annotations: {summary: a does not respond to scrapes.}
      - {alertname: FramelaneNotServing, eval_time: 5m}
      - alertname: FramelaneNotServing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, service: down}
            exp_annotations: {summary: No replica is ready.}
      - {alertname: FramelaneNotReady, eval_time: 25m}
      - alertname: FramelaneNotReady
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, service: building, instance: d}
            exp_annotations: {summary: d has not been ready for half an hour.}

  - name: traffic
    interval: 1m
    input_series:
      - {series: 'framelane_frames_total{model="a", status="OK"}', values: 0+900x30}
      - {series: 'framelane_frames_total{model="a", status="INTERNAL"}', values: 0+100x30}
      - {series: 'framelane_frames_total{model="b", status="OK"}', values: 0+500x30}
      - {series: 'framelane_frames_total{model="b", status="INVALID_ARGUMENT"}', values: 0+500x30}
      - {series: 'framelane_requests_total{service="a", status="OK"}', values: 0+300x30}
      - {series: 'framelane_requests_total{service="a", status="RESOURCE_EXHAUSTED"}', values: 0+100x30}
      - {series: 'framelane_requests_total{service="b", status="OK"}', values: 0+990x30}
      - {series: 'framelane_requests_total{service="b", status="RESOURCE_EXHAUSTED"}', values: 0+10x30}
      - {series: 'framelane_queue_seconds_bucket{model="a", le="0.5"}', values: 0+90x30}
      - {series: 'framelane_queue_seconds_bucket{model="a", le="1.0"}', values: 0+100x30}
      - {series: 'framelane_queue_seconds_bucket{model="a", le="+Inf"}', values: 0+100x30}
      - {series: 'framelane_queue_seconds_bucket{model="b", le="0.5"}', values: 0+100x30}
      - {series: 'framelane_queue_seconds_bucket{model="b", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - alertname: FramelaneFramesFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations: {summary: The server fails 10% of the frames for a.}
      - {alertname: FramelaneOverloaded, eval_time: 5m}
      - alertname: FramelaneOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, service: a}
            exp_annotations: {summary: 25% of calls are rejected or time out.}
      - alertname: FramelaneQueueSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations: {summary: Frames for a wait over half a second for a lane.}

  - name: faults
    interval: 1m
    input_series:
      - {series: 'framelane_restarts_total{instance="a", role="device"}', values: 0x19 1x40}
      - {series: 'framelane_restarts_total{instance="a", role="frontend"}', values: 0x60}
      - {series: 'framelane_model_loads_total{instance="a", model="first", status="failed"}', values: 1x60}
      - {series: 'framelane_model_loads_total{instance="a", model="later", status="failed"}', values: 0x19 1x40}
      - {series: 'framelane_model_loads_total{instance="a", model="later", status="ok"}', values: 1+1x60}
      - {series: 'framelane_gpu_memory_used_bytes{gpu_uuid="GPU-a"}', values: 98x60}
      - {series: 'framelane_gpu_memory_total_bytes{gpu_uuid="GPU-a"}', values: 100x60}
      - {series: 'framelane_gpu_memory_used_bytes{gpu_uuid="GPU-b"}', values: 90x60}
      - {series: 'framelane_gpu_memory_total_bytes{gpu_uuid="GPU-b"}', values: 100x60}
    alert_rule_test:
      - alertname: FramelaneProcessRestarted
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, role: device}
            exp_annotations: {summary: A device process of a failed. See its log.}
      - {alertname: FramelaneProcessRestarted, eval_time: 40m}
      - alertname: FramelaneModelLoadFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: first, status: failed}
            exp_annotations: {summary: a could not load first. See its log.}
      - alertname: FramelaneModelLoadFailed
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, model: later, status: failed}
            exp_annotations: {summary: a could not load later. See its log.}
      - {alertname: FramelaneModelLoadFailed, eval_time: 40m}
      - alertname: FramelaneGpuMemoryFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, gpu_uuid: GPU-a}
            exp_annotations: {summary: GPU-a may lack the memory to load a new version of a model.}
