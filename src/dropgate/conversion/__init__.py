"""Quantising a checkpoint with llm-compressor, and verifying the result."""
