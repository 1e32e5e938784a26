"""`dropgate compare`: the gate on results that already exist."""
