"""vLLM: its environment, flags, process, log and HTTP API."""
