{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "framelane.name" . }}
  labels: {{- include "framelane.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "framelane.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.restrictEgress }}, Egress{{ end }}]
  # A rule with an empty `from` would allow every source, so an empty list omits the rule.
  ingress:
    {{- with $policy.clients }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - port: grpc
        {{- if index $.Values.settings "http-port" }}
        - port: http
        {{- end }}
    {{- end }}
    {{- with $policy.scrapers }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - port: metrics
    {{- end }}
  {{- if $policy.restrictEgress }}
  egress: {{- toYaml $policy.egress | nindent 4 }}
  {{- end }}
{{- end }}
