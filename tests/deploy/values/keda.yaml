gpus: 2
monitoring: {serviceMonitor: true, alerts: true, dashboard: true, labels: {release: prometheus}}
autoscaling: {with: keda, prometheusUrl: "http://prometheus.monitoring:9090"}
initContainers:
  - name: fetch
    image: rclone/rclone
    args: [copy, "store:bucket/models", /models]
    volumeMounts: [{name: rclone, mountPath: /config/rclone}]
initVolumes: [{name: rclone, secret: {secretName: rclone}}]
podLabels: {team: vision}
podAnnotations: {note: "a: b"}
podSpec:
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  imagePullSecrets: [{name: pull}]
