"""Chat templates and tokenizers: rendered in a sandbox, then judged."""
