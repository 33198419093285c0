"""The supervisor, its workers and their lifecycle."""
