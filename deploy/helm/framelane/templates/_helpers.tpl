{{- define "framelane.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-framelane") (contains "framelane" .Release.Name) -}}
{{- $name | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "framelane.headless" -}}
{{ include "framelane.name" . }}-headless
{{- end }}

{{- define "framelane.selector" -}}
app.kubernetes.io/name: framelane
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "framelane.labels" -}}
{{ include "framelane.selector" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "framelane.image" -}}
{{- $tag := print .Chart.AppVersion (ternary "-gpu" "-cpu" (gt (int .Values.gpus) 0)) -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default $tag }}
{{- end }}

{{- define "framelane.apiPorts" -}}
- name: grpc
  port: {{ .Values.settings.port }}
  targetPort: grpc
{{- with index .Values.settings "http-port" }}
- name: http
  port: {{ . }}
  targetPort: http
{{- end }}
{{- end }}

{{- define "framelane.locked" -}}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "framelane.arguments" -}}
{{- $secrets := .Values.secrets }}
{{- $gpus := int .Values.gpus }}
{{- $flags := dict "device" (ternary (print "cuda:" (until $gpus | join ",")) "cpu" (gt $gpus 0)) }}
{{- $flags = set $flags "device-memory-mib" (int .Values.deviceMemoryMib) }}
{{- if not (dig "limits" "memory" "" .Values.resources) }}
{{- $flags = set $flags "frontend-memory-mib" (include "framelane.frontendMemoryMib" . | int) }}
{{- end }}
{{- if $secrets.tls }}
{{- $flags = merge $flags (dict "tls-cert" "/secrets/tls/tls.crt" "tls-key" "/secrets/tls/tls.key") }}
{{- end }}
{{- if $secrets.clientCa }}
{{- $_ := required "secrets.clientCa needs secrets.tls" $secrets.tls }}
{{- $flags = set $flags "tls-client-ca" "/secrets/client-ca/ca.crt" }}
{{- end }}
{{- if $secrets.tokens }}
{{- $flags = set $flags "token-file" "/secrets/tokens/tokens" }}
{{- end }}
- serve
{{- range .Values.models }}
- {{ quote . }}
{{- else }}
{{- if or .Values.modelVolume .Values.initContainers }}
- /models
{{- end }}
{{- end }}
{{- range $flag, $value := mergeOverwrite $flags .Values.settings }}
{{- if not (kindIs "bool" $value) }}
{{- /* Helm would print a large number with an exponent. */}}
- {{ printf "--%s=%s" $flag (ternary (toString $value) (toJson $value) (kindIs "string" $value)) | quote }}
{{- else if $value }}
- {{ print "--" $flag | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* REST needs 1,544 MiB more in each front end at the default limits: see docs/guides/kubernetes.md. */}}
{{- define "framelane.frontendMemoryMib" -}}
{{- add .Values.frontendMemoryMib (ternary 1544 0 (index .Values.settings "http-port" | empty | not)) }}
{{- end }}

{{- define "framelane.resources" -}}
{{- $maxFrontends := mul (.Values.maxFrontends | default 16) .Values.gpus }}
{{- $minFrontends := min 2 $maxFrontends }}
{{- if hasKey .Values.settings "frontends" }}
{{- $maxFrontends = .Values.settings.frontends }}
{{- $minFrontends = $maxFrontends }}
{{- end }}
{{- $frontendMib := include "framelane.frontendMemoryMib" . }}
{{- $devicesMib := mul (max 1 .Values.gpus) .Values.deviceMemoryMib }}
{{- $limits := dict "memory" (print (add (mul (max 1 $maxFrontends) $frontendMib) $devicesMib) "Mi") }}
{{- $requests := dict }}
{{- /* Without an explicit request, Kubernetes requests the limit. */}}
{{- if not (dig "limits" "memory" "" .Values.resources) }}
{{- $requests = set $requests "memory" (print (add (mul (max 1 $minFrontends) $frontendMib) $devicesMib) "Mi") }}
{{- end }}
{{- if .Values.gpus }}
{{- $limits = set $limits .Values.gpuResource .Values.gpus }}
{{- end }}
{{- mergeOverwrite (dict "limits" $limits "requests" $requests) .Values.resources | toYaml }}
{{- end }}
