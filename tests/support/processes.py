"""The supporting processes of a cluster on this host."""

import psutil

from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.protocol import registry
from tests.support import leaks


def fork_server_of(cluster):
    return psutil.Process(cluster.status()[0].pid).parent()


def agent_of(cluster):
    return fork_server_of(cluster).parent()


def coordinator_of(cluster):
    return agent_of(cluster).parent()


def processes_of(name):
    coordinator = psutil.Process(registry.read(registry.folder_of(name)).pid)
    return [coordinator, *coordinator.children(recursive=True)]


def stop_named_clusters():
    """They are nobody's children, so the check of this process's descendants would miss them."""
    for record in registry.running().values():
        if record.owner is None:
            processes = processes_of(record.name)
            Session(None, Observer(), record.name).stop()
            leaks.assert_all_end(processes, 15)
