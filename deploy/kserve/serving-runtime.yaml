apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: framelane
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
    # Knative's default of 600 s can expire during a first start, which downloads and builds every model.
    serving.knative.dev/progress-deadline: 1800s
  supportedModelFormats:
    - {name: framelane, version: "1", autoSelect: true}
    - {name: onnx, version: "1"}
    - {name: tensorrt, version: "11"}
    - {name: triton, version: "2"}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: framelane:0.1.0-gpu # Use the repository that you pushed your image to.
      args: [serve, $(MODEL)]
      # An InferenceService overrides any of these in its own `env`.
      env:
        # One model, named after the InferenceService. For a directory of models, use /mnt/models.
        - {name: MODEL, value: "{{.Name}}=/mnt/models"}
        - {name: FRAMELANE_PORT, value: "9000"}
        - {name: FRAMELANE_HTTP_PORT, value: "8080"}
        - {name: FRAMELANE_METRICS_PORT, value: "8002"}
        - {name: FRAMELANE_FRONTEND_MEMORY_MIB, value: "4944"}
        - {name: FRAMELANE_DRAIN_SECONDS, value: "5"}
        - {name: FRAMELANE_LOG_FORMAT, value: json}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
      resources:
        # The request is for one front end. The server starts more according to the cores that it may
        # use, and the limits allow 16. KServe's default CPU limit is 1.
        requests: {cpu: "2", memory: 10320Mi}
        limits: {cpu: "32", memory: 84480Mi, nvidia.com/gpu: "1"}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: framelane-cache, mountPath: /cache}
        - {name: framelane-tmp, mountPath: /tmp}
  volumes:
    - {name: framelane-cache, emptyDir: {}}
    - {name: framelane-tmp, emptyDir: {}}
