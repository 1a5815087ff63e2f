"""A script for torchrun, on torch's own process group."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.checking.catalogue import outcome

dist.init_process_group("gloo")
found = outcome("column_input_gradient_not_reduced", torch.float32)
path = Path(sys.argv[1], str(dist.get_rank()))
dist.destroy_process_group()
path.write_text(f"{found.right}\n{found.wrong}")
