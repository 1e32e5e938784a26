"""Moving a slot's alias, and the weights that go with it."""
