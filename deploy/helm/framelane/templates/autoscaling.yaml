{{- $scaling := .Values.autoscaling }}
{{- if $scaling.with }}
{{- $keda := eq $scaling.with "keda" }}
apiVersion: {{ ternary "keda.sh/v1alpha1" "autoscaling/v2" $keda }}
kind: {{ ternary "ScaledObject" "HorizontalPodAutoscaler" $keda }}
metadata:
  name: {{ include "framelane.name" . }}
  labels: {{- include "framelane.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "framelane.name" . }}
  {{- if $keda }}
  {{- $pods := printf "{namespace=%q, service=%q}" .Release.Namespace (include "framelane.headless" .) }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml $scaling.behavior | nindent 8 }}
  triggers:
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: {{ required "KEDA needs autoscaling.prometheusUrl" $scaling.prometheusUrl | quote }}
        threshold: {{ quote $scaling.queueMilliseconds }}
        # A missing series is an error, so KEDA keeps the replica count unchanged.
        ignoreNullValues: "false"
        query: >-
          1000 * sum(rate(framelane_queue_seconds_sum{{ $pods }}[1m]))
          / clamp_min(sum(rate(framelane_queue_seconds_count{{ $pods }}[1m])), 0.001)
  {{- else }}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  behavior: {{- toYaml $scaling.behavior | nindent 4 }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: framelane_queue_seconds
        target:
          type: AverageValue
          averageValue: {{ $scaling.queueMilliseconds }}m
  {{- end }}
{{- end }}
