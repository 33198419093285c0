apiVersion: 1
providers:
  - {name: framelane, type: file, options: {path: /dashboards}}
