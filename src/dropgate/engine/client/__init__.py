"""Speaking to vLLM's API, and to other OpenAI-compatible servers."""
