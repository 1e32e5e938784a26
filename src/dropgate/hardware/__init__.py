"""Machines, and the GPUs that this one really has."""
