"""Running vLLM on the GPUs of this host."""
