autoscaling: {with: hpa}
service: {type: LoadBalancer}
rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
resources:
  requests: {memory: 8Gi}
networkPolicy:
  clients: [{ipBlock: {cidr: 192.0.2.0/24}}]
  restrictEgress: true
  egress: [{ports: [{port: 53, protocol: UDP}, {port: 443}]}]
