"""What the server that forks the tests' ranks imports once, so that no rank has to."""

import matplotlib.backends.backend_agg  # noqa: F401
import torch.utils.tensorboard  # noqa: F401

from megalite.specs import built_in_specs

built_in_specs()
