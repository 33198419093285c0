services:
  framelane:
    image: framelane:0.1.0-gpu
    build: {target: gpu}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu, compute, utility, video]}
