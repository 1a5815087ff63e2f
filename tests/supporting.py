"""The supporting processes of a cluster on this host."""

import psutil


def fork_server_of(cluster):
    return psutil.Process(cluster.status()[0].pid).parent()


def agent_of(cluster):
    return fork_server_of(cluster).parent()


def coordinator_of(cluster):
    return agent_of(cluster).parent()
