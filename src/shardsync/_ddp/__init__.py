"""`replicate` and `ddp_hook`: all-reduce buckets for a model that is not sharded."""
