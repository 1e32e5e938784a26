"""Memory arithmetic: what vLLM will report for a model on a card. Pure, and quick to import."""
