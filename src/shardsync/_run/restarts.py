"""Keys in the job's store that an earlier start of the job cannot have used."""

import os


def store_prefix(purpose: str) -> str:
    """The prefix for `purpose`. It holds the count of restarts, which torchrun's store outlives."""
    return f"shardsync/{purpose}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
