"""Every private name of torch that shardsync uses, and the check of torch's version."""
