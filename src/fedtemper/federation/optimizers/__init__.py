"""The server's step, from the clients' mean update. Each optimizer is an `init` and a pure `update`."""
