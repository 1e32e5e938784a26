"""Serving what a slot's alias points at."""
