gpus: 0
models: [tiny=/models/tiny]
settings: {frontends: 1, http-port: 8000, drain-seconds: 2.5, triton-metrics: true}
secrets: {tls: tls, clientCa: authority, tokens: tokens, scraper: scraper, hubToken: hub}
monitoring: {serviceMonitor: true}
modelVolume:
  persistentVolumeClaim: {claimName: models, readOnly: true}
cacheVolume:
  persistentVolumeClaim: {claimName: cache}
networkPolicy: {restrictEgress: true, scrapers: []}
env: [{name: FRAMELANE_LOG_LEVEL, value: debug}]
