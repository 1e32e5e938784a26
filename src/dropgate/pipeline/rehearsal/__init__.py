"""The stages that only a rehearsal has."""
