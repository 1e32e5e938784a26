"""The statistics that turn item scores into a verdict. Pure."""
