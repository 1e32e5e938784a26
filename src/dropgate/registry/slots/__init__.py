"""Slots in MLflow: their versions, and the history of their aliases."""
