"""The files that people write: the site, and the conventions shared with suites."""
