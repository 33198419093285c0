# docker compose up --build                                   On the CPU
# docker compose -f compose.yaml -f gpu.yaml up --build       On a GPU
#
# Every port is published on loopback only, because no service requires authentication.
name: framelane
services:
  framelane:
    image: framelane:0.1.0-cpu
    build: {context: ../.., target: cpu}
    command: [serve, "${MODEL:-resnet50=hf://microsoft/resnet-50}"]
    ports: ["127.0.0.1:8001:8001"]
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    tmpfs: [/tmp]
    volumes: ["cache:/cache"]
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/framelane/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/framelane.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    volumes:
      - ./grafana/source.yaml:/etc/grafana/provisioning/datasources/framelane.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/framelane.yaml:ro
      - ../helm/framelane/files/dashboard.json:/dashboards/framelane.json:ro
    restart: unless-stopped

volumes:
  cache:
  prometheus:
