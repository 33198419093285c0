{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "framelane.labels" . | fromYaml) $monitoring.labels | toYaml }}
{{- if $monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "framelane.name" . }}
  labels: {{- $labels | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "framelane.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: 15s
      {{- $secrets := .Values.secrets }}
      {{- if and (or $secrets.tls $secrets.tokens) (not (index .Values.settings "public-metrics")) }}
      {{- $scraper := required "to scrape with TLS or tokens, monitoring.serviceMonitor needs secrets.scraper or settings.public-metrics" $secrets.scraper | quote }}
      {{- if $secrets.tokens }}
      authorization:
        credentials: {name: {{ $scraper }}, key: token}
      {{- end }}
      {{- if $secrets.tls }}
      scheme: https
      tlsConfig:
        # Prometheus connects to each pod's IP address, which is in no certificate.
        serverName: {{ $monitoring.serverName | default (print (include "framelane.headless" .) "." .Release.Namespace) | quote }}
        ca:
          secret: {name: {{ $scraper }}, key: ca.crt}
        {{- if $secrets.clientCa }}
        cert:
          secret: {name: {{ $scraper }}, key: tls.crt}
        keySecret: {name: {{ $scraper }}, key: tls.key}
        {{- end }}
      {{- end }}
      {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "framelane.name" . }}
  labels: {{- $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "framelane.name" . }}-dashboard
  labels: {{- $labels | nindent 4 }}
    grafana_dashboard: "1"
data:
  framelane.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
