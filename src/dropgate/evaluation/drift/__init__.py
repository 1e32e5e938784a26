"""A model's next-token distributions on fixed text."""
