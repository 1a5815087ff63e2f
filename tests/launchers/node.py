"""The command of one node. As the leader it obeys lines of Python, and answers each in JSON."""

import json
import signal
import sys

from nbdist.client.cluster import Cluster
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.errors import DistributedError
from nbdist.protocol import requests
from nbdist.protocol.options import Options, Rendezvous
from nbdist.ranksets import BadOption
from nbdist.scripts import nodes


class Progress(Observer):
    def notice(self, text):
        print(text, file=sys.stderr, flush=True)


def lead(rendezvous):
    session = Session(Options(device="cpu", rendezvous=rendezvous), Progress())
    assert "torch" not in sys.modules

    def finish(code, text):
        session.ask(requests.Farewell(code, text))
        session.stop()

    names = {"cluster": Cluster(session), "finish": finish}
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        try:
            answer = eval(line, names)
        except DistributedError as error:
            answer = f"{type(error).__name__}: {error}"
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    given = Rendezvous(**json.loads(sys.argv[1]))
    try:
        code = (
            lead(given)
            if nodes.leads(given)
            else nodes.follow(given, {"GIVEN": "yes"}, [signal.SIGTERM])
        )
    except (DistributedError, BadOption) as error:
        sys.exit(str(error))
    assert code is None or "torch" not in sys.modules
    sys.exit(code)
