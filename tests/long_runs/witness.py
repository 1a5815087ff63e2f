"""What a generated program imports on the ranks: a record of what it did, and its deaths.

All that it remembers is in files, so no restore can take it back.
"""

import hashlib
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist


class Witness:
    """Call it with each event. A file `fuse-KIND-RANK-N` kills that rank at the Nth of a kind."""

    def __init__(self, folder, pause):
        self.folder, self.pause = folder, pause

    def __call__(self, *event):
        self._note("event", " ".join(map(str, event)))
        time.sleep(self.pause)

    def __getstate__(self):
        if self._file("event").exists():  # There is nothing to go back to before the job begins.
            self._note("snapshot")
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)
        self._note("resume")

    def finish(self):
        """Wait until nobody means to kill a rank, so that each death is the job's."""
        while Path(self.folder, "danger").exists():
            time.sleep(0.005)
        for _ in range(2):  # A rank may die inside the first, and let the other through.
            dist.barrier()

    def _file(self, kind):
        return Path(self.folder, f"{kind}-{os.environ['RANK']}")

    def _note(self, kind, text=""):
        with open(file := self._file(kind), "a") as lines:
            lines.write(f"{os.getpid()} {text}\n")
        fuse = file.with_name(f"fuse-{file.name}-{len(file.read_text().splitlines())}")
        if fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)


def bits(result, device):
    """Give a digest of each part of a program's result, and of the random state."""
    draws = random.random(), np.random.rand(), torch.rand(2), torch.rand(2, device=device)
    parts = {"random state": draws, **result}
    return {name: hashlib.sha1(repr(_plain(v)).encode()).hexdigest() for name, v in parts.items()}


def _plain(value):
    match value:
        case torch.Tensor():
            local = value.to_local() if hasattr(value, "to_local") else value
            return local.detach().cpu().double().tolist(), value.requires_grad
        case torch.nn.Module():
            getattr(value, "reshard", lambda: None)()  # An evaluation leaves FSDP2's root whole.
            modes = [each.training for each in value.modules()]
            return _plain([modes, [*value.parameters()], [*value.buffers()]])
        case torch.Generator():
            return _plain(value.get_state())
        case dict():
            return {key: _plain(each) for key, each in value.items()}
        case list() | tuple():
            return [_plain(each) for each in value]
        case _ if hasattr(value, "state_dict"):
            return _plain({k: v for k, v in value.state_dict().items() if not callable(v)})
    return value
