"""The server. Its interfaces are the command, the config file and the wire; these modules are private."""
