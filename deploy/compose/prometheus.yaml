global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: framelane
    static_configs:
      - targets: ["framelane:8002"]
