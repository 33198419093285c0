"""Transport between the processes of one server."""
