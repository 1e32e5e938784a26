"""Suites, and running them: lm-eval builds and scores the items, dropgate sends and stores the requests."""
