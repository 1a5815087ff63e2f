"""The states of a rank, the cluster, a launcher's run and a job, and the changes allowed."""

from enum import StrEnum


class RankPhase(StrEnum):
    STARTING = "starting"  # Forked, but not yet taking tasks.
    IDLE = "idle"
    BUSY = "busy"  # From being sent a task until it reports the end.
    HALTED = "halted"  # Its cell stands at a safe point, where it takes tasks as if idle.
    LOST = "lost"  # Its host is gone, or seems so.
    DEAD = "dead"


class ClusterPhase(StrEnum):
    NEW = "new"
    STARTING = "starting"
    READY = "ready"
    DEGRADED = "degraded"  # The next job has to recover it first.
    BROKEN = "broken"  # Only a restart helps.
    STOPPING = "stopping"
    STOPPED = "stopped"


class DeploymentPhase(StrEnum):
    RUNNING = "running"  # From the order to launch.
    STOPPING = "stopping"
    STOPPED = "stopped"  # Or never launched.


class JobPhase(StrEnum):
    QUEUED = "queued"
    PREPARING = "preparing"  # Recovering from what happened before it.
    RUNNING = "running"
    HALTED = "halted"  # At a safe point, while other jobs visit.
    RECOVERING = "recovering"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


def _transitions(**allowed: str) -> frozenset[tuple[str, str]]:
    return frozenset((old, new) for old, some in allowed.items() for new in some.split())


RANK_TRANSITIONS = _transitions(
    starting="idle lost dead",
    idle="busy lost dead",
    busy="idle halted lost dead",
    halted="busy lost dead",
    lost="starting idle busy halted dead",
)
CLUSTER_TRANSITIONS = _transitions(
    new="starting stopping",
    starting="ready stopping",
    ready="degraded broken starting stopping",
    degraded="ready broken starting stopping",
    broken="starting stopping",
    stopping="stopped",
)
JOB_TRANSITIONS = _transitions(
    queued="preparing running failed cancelled",
    preparing="running failed cancelled",
    running="preparing halted recovering succeeded failed cancelled",
    halted="running failed",
    recovering="preparing running succeeded failed cancelled",
)
