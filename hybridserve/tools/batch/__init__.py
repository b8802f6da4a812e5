"""`hybridserve generate`: reads a file of prompts, runs its rows, and writes a resumable file of results."""
