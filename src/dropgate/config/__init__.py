"""What people write: the site, vLLM's flags, the GPU catalogue, and their own rows and conversations."""
