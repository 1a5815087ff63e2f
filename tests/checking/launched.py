"""A script for torchrun, on torch's own process group."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import nbdist
from tests.checking.catalogue import outcome
from tests.checking.catalogue.communication import line, shard_fully
from tests.checking.catalogue.models import Classifier, examples, make, plain_step

dist.init_process_group("gloo")
found = outcome("column_input_gradient_not_reduced", torch.float32)
model = shard_fully(make(Classifier, torch.float32, "cpu"), line(torch.device("cpu")))
batch = examples(torch.float32, "cpu")
said = [found.right, found.wrong, str(nbdist.check(plain_step, model, batch))]
model.set_requires_gradient_sync(False)
plain_step(model, batch)
try:
    nbdist.check(plain_step, model, batch)
except ValueError as error:
    said.append(str(error))
path = Path(sys.argv[1], str(dist.get_rank()))
dist.destroy_process_group()
path.write_text("\n".join(said))
# FSDP2 keeps gloo's threads alive, and with torch alone they often abort a Python that is ending.
os._exit(0)
