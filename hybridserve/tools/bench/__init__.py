"""`hybridserve bench`: `engine` times a model, `traffic` loads a server, and `replay` runs a trace."""
