"""Prefect: starting, queueing and handing over flow runs, with their heartbeats, locks and notifications."""
