"""The stages of a triage, and what they decide with."""
