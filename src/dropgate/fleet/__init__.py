"""Several hosts as one: work queues, workers, watches and notifications."""
