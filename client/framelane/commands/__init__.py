"""The client's subcommands. Each module has `create_parser()` and `run_command(options, reporter)`.

They import gRPC and NumPy only inside functions, so that `--help` is fast.
"""
