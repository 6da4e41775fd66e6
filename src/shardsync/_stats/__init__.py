"""`stats`: what each rank gave to the gradient, from the ledgers that `watch=True` fills."""
