"""From an item's replies to its score."""
