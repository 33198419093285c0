apiVersion: v2
name: framelane
description: A gRPC server that turns images into predictions on a GPU
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
