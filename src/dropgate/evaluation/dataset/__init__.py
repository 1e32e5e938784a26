"""From a suite's tasks to their items and requests."""
