"""The record: runs, model versions and the production alias."""
