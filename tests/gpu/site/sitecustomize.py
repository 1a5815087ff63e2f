"""Found through PYTHONPATH by the fork server, so that it reaches replacement ranks too."""

import os
import sys


def in_each_rank():
    if "nbdist.rank.runtime" in sys.modules:  # NCCL takes such ranks for separate hosts.
        os.environ["NCCL_HOSTID"] = str(os.getpid())


os.register_at_fork(after_in_child=in_each_rank)
