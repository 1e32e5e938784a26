"""The files that the `lm_eval` command writes."""
