"""A checkpoint: finding it, reading its metadata, pulling it and checking its files."""
