"""Reading a team's own file of items."""
