"""The CPU back end: OpenVINO and ONNX Runtime."""
