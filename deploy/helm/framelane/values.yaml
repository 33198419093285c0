image:
  repository: framelane # The repository that you pushed your image to.
  tag: "" # By default the chart's appVersion, with the suffix -gpu or -cpu.
  pullPolicy: IfNotPresent

replicas: 1
gpus: 1 # For each pod. 0 serves from the CPU.
gpuResource: nvidia.com/gpu

# The [NAME=]MODEL arguments. With none, pods serve /models if modelVolume or initContainers is
# set, and otherwise the server's default model.
models: []

# Options of `framelane serve`, without their dashes. Any option may be added. The pod's ports and
# grace period are derived from these.
settings:
  host: 0.0.0.0
  port: 8001
  metrics-port: 8002
  drain-seconds: 10 # Covers the time that Kubernetes takes to stop routing to a pod.
  max-connection-seconds: 300 # Clients then reconnect, and discover new pods.
  log-format: json

# The server starts front ends according to the cores that it may use, up to this many for each GPU.
# The pod requests memory for two, and its limit allows them all. settings.frontends fixes both.
maxFrontends: 16
# For each front end: 3400 allows 128 MiB per request and 60 megapixels, 13000 allows 1 GiB and 200.
frontendMemoryMib: 3400
# For each device: its process, and the subprocess that builds its engines.
deviceMemoryMib: 5376

# Merged over the memory and GPUs that the chart computes. A pod may use any idle cores.
resources:
  requests:
    cpu: 2

startupSeconds: 1800 # To download, build and verify every model.

modelVolume: {} # Any volume source, mounted at /models. By default an emptyDir.
cacheVolume: {} # The same for /cache. With the default emptyDir, each new pod builds its engines.
initContainers: [] # Each can write to /models and /tmp.
initVolumes: [] # Additional volumes for the init containers.

# Names of existing Secrets.
secrets:
  tls: "" # With the keys tls.crt and tls.key.
  clientCa: "" # With ca.crt. Callers then need certificates.
  tokens: "" # With tokens: bearer tokens, one per line.
  # The ServiceMonitor's credentials: ca.crt for tls, tls.crt and tls.key for clientCa, and
  # token for tokens.
  scraper: ""
  hubToken: "" # With token, for private hf:// models.

env: []
podLabels: {}
podAnnotations: {}
# Additional fields of the pod: nodeSelector, tolerations, affinity, imagePullSecrets,
# serviceAccountName, runtimeClassName and so on.
podSpec: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# This needs one spare GPU. With none, use maxSurge 0 and maxUnavailable 1.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

service:
  type: ClusterIP
  annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  clients: # Peers allowed to call the APIs. By default, pods in this namespace.
    - podSelector: {}
  scrapers: # Peers allowed to reach the metrics port. By default, any pod.
    - namespaceSelector: {}
  restrictEgress: false
  egress: [] # The allowed egress rules, if restrictEgress is set.

monitoring:
  serviceMonitor: false # Needs the Prometheus Operator.
  serverName: "" # A name in secrets.tls's certificate. By default HEADLESS-SERVICE.NAMESPACE.
  alerts: false # Needs the Prometheus Operator.
  dashboard: false # A ConfigMap for Grafana's sidecar.
  labels: {} # The labels that your Prometheus selects.

autoscaling:
  with: "" # keda, or hpa with prometheus-adapter.
  prometheusUrl: "" # For keda.
  minReplicas: 2
  maxReplicas: 8
  queueMilliseconds: 20
  # Steps are small, because queue time rises steeply near a pod's capacity and pods start slowly.
  behavior:
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
