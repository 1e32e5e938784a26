"""The stages of a triage, and the bookkeeping that a flow runs them under."""
