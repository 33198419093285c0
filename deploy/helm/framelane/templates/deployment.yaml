{{- $settings := .Values.settings }}
{{- $secrets := .Values.secrets }}
{{- $mounted := dict "tls" $secrets.tls "client-ca" $secrets.clientCa "tokens" $secrets.tokens }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "framelane.name" . }}
  labels: {{- include "framelane.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.with }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {{- toYaml .Values.rollingUpdate | nindent 6 }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "framelane.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "framelane.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      # After the drain, the server needs at most 25 s to complete its accepted requests.
      terminationGracePeriodSeconds: {{ add (index $settings "drain-seconds" | ceil) 30 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.initContainers }}
      initContainers:
        {{- range . }}
        {{- $container := merge (deepCopy .) (include "framelane.locked" $ | fromYaml) }}
        {{- $mounts := list (dict "name" "models" "mountPath" "/models") (dict "name" "tmp" "mountPath" "/tmp") }}
        - {{ set $container "volumeMounts" (concat $mounts (.volumeMounts | default list)) | toJson }}
        {{- end }}
      {{- end }}
      containers:
        - name: framelane
          image: {{ include "framelane.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{- include "framelane.arguments" . | trim | nindent 12 }}
          env:
            {{- if .Values.gpus }}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility,video"}
            {{- end }}
            {{- with $secrets.hubToken }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: token}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: {{ $settings.port }}}
            - {name: metrics, containerPort: {{ index $settings "metrics-port" }}}
            {{- with index $settings "http-port" }}
            - {name: http, containerPort: {{ . }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: {{ div (add .Values.startupSeconds 1) 2 }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources: {{- include "framelane.resources" . | nindent 12 }}
          {{- include "framelane.locked" . | nindent 10 }}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $secret := $mounted }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - name: models
          {{- .Values.modelVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: cache
          {{- .Values.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        - name: tmp
          emptyDir: {}
        {{- range $name, $secret := $mounted }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
        {{- end }}
        {{- end }}
        {{- with .Values.initVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podSpec }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
