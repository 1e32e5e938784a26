"""Sending requests to a server until the gate has its answer."""
