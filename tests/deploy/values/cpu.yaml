gpus: 0
settings: {frontends: 0}
networkPolicy: {enabled: false}
podDisruptionBudget: {enabled: false}
modelVolume:
  persistentVolumeClaim: {claimName: models}
