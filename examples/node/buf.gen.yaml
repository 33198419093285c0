version: v2
inputs:
  - directory: ../../proto
    paths: [../../proto/framelane_proto/v1]
plugins:
  - local: protoc-gen-es
    out: generated
    opt: target=js
