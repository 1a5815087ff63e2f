"""The coordinator's invariants, under random sequences of events."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.coordinator import events
from nbdist.coordinator.cluster.phases import CLUSTER_TRANSITIONS, JOB_TRANSITIONS, RANK_TRANSITIONS
from nbdist.protocol import requests, tasks
from tests.coordinator.fake_cluster import FakeCluster

WORDS = ["ok", "print", "barrier", "barrier", "raise", "sleep", "deaf", "input", "die"]
WORDS += ["train", "plod", "stall", "save"]
ALLOWED = RANK_TRANSITIONS | JOB_TRANSITIONS | CLUSTER_TRANSITIONS


class RandomUse:
    """Clients and faults at random. After each step the invariants hold."""

    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.fake = FakeCluster(3, dice.choice([1, 3]), dice=dice)
        self.clients, self.requests = ["a"], []

    def act(self):
        fake, dice = self.fake, self.dice
        client, roll = dice.choice(self.clients), dice.randrange(24)
        request, training = None, " ".join([dice.choice(["train", "plod"])] * 3)
        if roll < 5:
            request = fake.cell(
                client, " ".join(dice.choices(WORDS, k=3)), timeout=dice.choice([None, 1])
            )
        elif roll < 7 and self.requests:
            fake.cancel(dice.choice(self.requests[-3:]))
        elif roll == 7 and fake.processes:
            fake.kill(dice.choice(sorted(fake.processes)))
        elif roll == 8:
            fake.leave(client)
            self.clients[self.clients.index(client)] = client = f"{client}'"
            request = fake.send(client, requests.Attach())
        elif roll == 9:
            self.clients.append(f"c{len(self.clients)}")
            request = fake.send(self.clients[-1], requests.Attach())
        elif roll == 10:
            request = fake.send(client, requests.GetOutput(follow=True))
        elif roll == 11:
            specs = [requests.Restart(fake.options, requests.Environment()), requests.Replace([1])]
            request = fake.submit(client, dice.choice(specs))
        elif roll == 12:
            look = {1: tasks.LookUp([])}
            spec = dice.choice([requests.Query(look, 1), requests.Run(look, 3)])
            request = fake.submit(client, spec, 1, dice.random() < 0.5)
        elif roll == 13:
            request = fake.send(client, requests.GetStacks([0, 1]))
        elif roll == 14 and len(fake.agents) > 1:
            fake.cut ^= {"host2"}
        elif roll in (15, 16, 17):
            flags = {"background": roll < 17, "restarts": dice.choice([0, 0, 2])}
            request = fake.cell(client, training, **flags)
        elif roll == 18:
            request = fake.send(client, requests.Wait(cancels=True))
        elif roll == 19:
            request = fake.cell(client, "ok ok ok", timeout=0.3)  # It may not wait for a step.
        elif roll == 20:
            every, folder = dice.choice([None, 0.5]), dice.choice([None, "folder"])
            request = fake.submit(client, requests.TakeSnapshot(["weights"], every, folder))
        elif roll == 21:
            request = fake.submit(client, requests.Restore())
        else:
            fake.let_go()
        self.requests += [request] * bool(request)
        for _ in range(dice.choice([1, 3, 10, 60, 60, 600 if fake.cut else 5])):
            self.step()

    def step(self):
        fake = self.fake
        fake.step()
        cluster, machine = fake.cluster, fake.machine
        for command in fake.commands:
            if isinstance(command, events.Log):
                assert "SECRET" not in str(command) and command.event.change != "internal error"
                old, arrow, new = command.event.change.partition(" → ")
                assert not arrow or old == "new" or (old, new) in ALLOWED
        assert [rank.rank for rank in cluster.ranks] == list(range(len(cluster.ranks)))
        for rank in cluster.ranks:
            assert (rank.exit is not None) == (rank.phase in ("lost", "dead"))
        assert all(job.phase == "queued" for job in machine.scheduler.queue)
        assert machine.scheduler.job is not None or cluster.task is None
        if machine.scheduler.job is None and cluster.phase == "ready":
            assert all(rank.configured and not rank.exit for rank in cluster.ranks)
        for process in fake.processes.values():  # In order, and again only after a death.
            assert process.cells == sorted(set(process.cells)) or cluster.newcomers
        assert all(len(steps) == 1 for steps in fake.meetings.values()), "The ranks did not meet."
        assert all(len(each) == 1 for each in fake.cells_on_top.values())
        if any(rank.phase == "halted" for rank in cluster.ranks):
            assert machine.scheduler.job is not None
        assert all(len(serials) == 1 for serials in fake.restored.values())

    def settle(self):
        """With the stop button, whatever is going on comes to an end."""
        fake = self.fake
        fake.cut.clear()
        fake.send("last", requests.Attach())
        for _ in range(len(self.requests) + 3):
            fake.wait(1)
            if fake.exited or not fake.machine.busy:
                break
            fake.cancel(fake.send("last", requests.GetOutput(follow=True)))
            for _ in range(300):
                fake.let_go()
                self.step()
        assert fake.exited or not fake.machine.busy


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_random_sequences_keep_the_invariants(seed):
    use = RandomUse(seed)
    fake = use.fake
    for _ in range(25):
        use.act()
    use.settle()
    for request in use.requests:
        ends = len(fake.heard(request, requests.Done))
        assert ends == 1 or (ends == 0 and (fake.exited or request[0] not in use.clients))
        assert not ends or isinstance(fake.inbox[request][-1], requests.Done | requests.Output)
        assert len({text for _, text in fake.printed(request)}) <= 1  # Only its own cell's.
    if fake.exited:  # A restart was stopped or failed half way.
        assert not fake.processes
        return
    fake.let_go(WORDS)  # A cell that lost a host has left the other ranks running.
    fake.wait(1)
    first = fake.finish(
        fake.cell("last", "ok ok ok")
    ).error  # It may tell of a death between cells.
    assert first is None or "This cell was not run" in first.text
    assert fake.finish(fake.cell("last", "barrier barrier barrier")).error is None
    fake.send("last", requests.Stop())
    fake.until(lambda: fake.exited)
    assert not fake.processes
