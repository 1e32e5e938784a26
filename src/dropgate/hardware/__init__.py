"""Cards and machines: the catalogue, and what this host really has."""
