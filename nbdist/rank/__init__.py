"""What runs on a rank."""

import torch  # noqa: F401

from nbdist import probes

probes.GROUPS.require()  # Before any import here can fail for one of its names.
