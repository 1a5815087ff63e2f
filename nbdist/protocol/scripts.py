"""A script that `nbdist run` runs, and what passes between that command and its node's ranks."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# The address of the command's socket, from which a rank gets its standard streams.
CONSOLE_VARIABLE = "NBDIST_CONSOLE"


@dataclass(frozen=True)
class Script:
    """The program to which a cluster's ranks are given over, as `python` would be told it."""

    argv: tuple[str, ...]  # The file or the module, and then its arguments.
    is_module: bool = False
    directory: str = "."
    fills_cores: bool = False  # With no GPU and no count, each core gets a rank.
    role: str = "default"
    run_id: str = "none"
    attempt: int = 0  # How often every rank has been started again,
    max_attempt: int = 0  # and how often that may be.
    restarts: int = 0  # How many deaths it may be resumed after.
    folder: str | None = None  # For its snapshots,
    every: float | None = None  # and the seconds between them.
    is_named: bool = False  # A notebook may attach.
    stays_open: bool = False  # After a failure.
    synced_file: str | None = None  # Where `--sync` puts it,
    synced_path: tuple[str, ...] = ()  # and the import path into that copy.
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def command(self) -> str:
        """Its words as they were typed, which a folder of snapshots is kept for."""
        return shlex.join(["-m"] * self.is_module + [*self.argv])

    def variables(self, rank: int, size: int) -> dict[str, object]:
        """Give what torchrun adds to a rank's environment, beyond its place."""
        return {
            "ROLE_NAME": self.role,
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": size,
            "TORCHELASTIC_RESTART_COUNT": self.attempt,
            "TORCHELASTIC_MAX_RESTARTS": self.max_attempt,
            "TORCHELASTIC_RUN_ID": self.run_id,
            **self.env,
        }


@dataclass(frozen=True)
class Hello:
    """A new rank's word to the command on its node, as JSON."""

    rank: int
    local_rank: int
    attempt: int
    run_id: str


@dataclass(frozen=True)
class Welcome:
    """The answer, which carries three descriptors. A node's command may differ from the others'."""

    argv: Sequence[str]
    directory: str
    env: Mapping[str, str]
    is_redirected: bool  # Its standard error is a log, and not the command's.
