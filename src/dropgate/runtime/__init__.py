"""Processes, cancellation, progress and the values that every package uses."""
