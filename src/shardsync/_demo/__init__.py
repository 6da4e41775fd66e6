"""The demo's job, and the model and meters that tests and benchmarks share with it."""
