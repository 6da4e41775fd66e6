"""What the flags of `shardsync run` do inside a job, by following its models and its steps."""
