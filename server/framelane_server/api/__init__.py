"""The gRPC services: thin layers over one front-end core."""
