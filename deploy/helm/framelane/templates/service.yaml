apiVersion: v1
kind: Service
metadata:
  name: {{ include "framelane.name" . }}
  labels: {{- include "framelane.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "framelane.selector" . | nindent 4 }}
  ports: {{- include "framelane.apiPorts" . | nindent 4 }}
---
# Its name resolves to every ready pod, for clients that balance calls themselves. Only it has the
# metrics port, so each pod is scraped once, and no load balancer exposes the metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "framelane.headless" . }}
  labels: {{- include "framelane.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "framelane.selector" . | nindent 4 }}
  ports: {{- include "framelane.apiPorts" . | nindent 4 }}
    - name: metrics
      port: {{ index .Values.settings "metrics-port" }}
      targetPort: metrics
