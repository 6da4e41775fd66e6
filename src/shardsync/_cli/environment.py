"""The environment variables of this process as they were before shardsync imported torch.

Importing torch sets some, such as TORCHINDUCTOR_CACHE_DIR. `shardsync run` must not pass those on,
or a script's own `os.environ.setdefault` would have no effect. So the package imports this first.
"""

import os

BEFORE_IMPORT = dict(os.environ)
