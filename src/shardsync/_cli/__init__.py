"""The `shardsync` command."""
