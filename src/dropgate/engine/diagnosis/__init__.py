"""Reading vLLM's log, and why it stopped."""
