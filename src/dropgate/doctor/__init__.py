"""`dropgate doctor`: whether this host can do its work."""
