"""The HTTP server on `--http-port`, and the plain HTTP API. Imported only if that is set."""
