"""`dropgate gc`: the weights that this host and MLflow hold."""
