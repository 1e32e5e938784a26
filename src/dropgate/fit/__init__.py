"""Memory arithmetic: what vLLM will report for a model on a GPU. Pure, and quick to import."""
