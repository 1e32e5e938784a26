"""Sweeps and searches over conversion recipes."""
