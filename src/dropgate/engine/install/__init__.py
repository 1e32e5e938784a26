"""vLLM's environments, and what each release supports."""
