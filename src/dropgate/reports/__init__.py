"""A verdict as HTML and as Markdown."""
