"""Brings the ranks back into step after a fault, keeping their variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbdist.cluster import diagnosis
from nbdist.cluster.fleet import Fleet
from nbdist.cluster.observer import Observer
from nbdist.cluster.stop_button import StopButton
from nbdist.cluster.supervision import Outcome, Supervisor
from nbdist.errors import StartError
from nbdist.messages import control, tasks
from nbdist.messages.reports import WORLD, GroupSpec

_ATTEMPTS = 5


@dataclass
class Healing:
    """How it went."""

    replaced: dict[int, control.Exited] = field(default_factory=dict)
    busy: Sequence[int] = ()  # Healing has to wait for these.
    reformed: bool = False
    dropped_gradients: bool = False
    models: dict[int, Sequence[tasks.Model | tasks.LostGraph]] = field(default_factory=dict)
    problem: str | None = None  # Why it cannot be done.
    interrupted: bool = False

    @property
    def done(self) -> bool:
        return not self.busy and self.problem is None


class Healer:
    def __init__(self, fleet: Fleet, stop: StopButton, observer: Observer) -> None:
        self._fleet = fleet
        self._stop = stop
        self._observer = observer
        self._healing = Healing()
        self._repair = False

    def heal(self, failed_task: int) -> Healing:
        """A fault during an attempt leads to another, which starts from whatever is there."""
        healing = self._healing
        for _ in range(_ATTEMPTS):
            healing.problem = None
            try:
                if self._attempt(failed_task):
                    break
            except StartError as error:
                healing.problem = str(error)
                break
            except KeyboardInterrupt:
                healing.interrupted = True
                healing.problem = "It was interrupted."
        return healing

    def form(self, groups: Sequence[GroupSpec], group_count: int) -> Outcome:
        fleet = self._fleet
        fleet.generation, fleet.aborted = fleet.generation + 1, False
        fleet.switchboard.forget_before(fleet.generation)
        outcome = self._on_all(tasks.Form(fleet.generation, groups, group_count))
        if not outcome.failed and not outcome.busy:
            for rank, finished in outcome.finished.items():
                fleet.members[rank].formed = finished.value
        return outcome

    def _attempt(self, failed_task: int) -> bool:
        fleet, healing = self._fleet, self._healing
        if not self._replace_dead():
            return fleet.cannot_replace() is not None
        # One that is busy with a later task, such as a completion, takes ours next.
        healing.busy = [m.rank for m in fleet.members if m.busy and m.submitted <= failed_task]
        if healing.busy:
            return True
        survey = self._on_all(tasks.Survey(failed_task))
        if not self._went_well(survey):
            return bool(healing.busy or survey.broken)
        standings: dict[int, tasks.Standing] = {r: f.value for r, f in survey.finished.items()}
        formed = {m.rank: standings[m.rank] for m in fleet.members if m.formed is not None}
        made_calls = any(standing.made_calls for standing in standings.values())
        healing.dropped_gradients |= any(standing.mid_step for standing in standings.values())
        self._repair |= made_calls or healing.dropped_gradients
        counts = {standing.group_count for standing in standings.values()}
        if (
            fleet.aborted
            or len(formed) < len(standings)
            or len(counts) > 1
            or any(report.damaged for report in survey.reports.values())
            or (made_calls and not diagnosis.in_step(survey.reports))
        ):
            healing.reformed = self._repair = True
            forming = self.form(common_groups(fleet, formed), max(1, *counts))
            if not self._went_well(forming):
                return bool(healing.busy or forming.broken)
        if self._repair:
            repair = self._on_all(tasks.RepairModels(healing.dropped_gradients))
            if not self._went_well(repair):
                return bool(healing.busy or repair.broken)
            healing.models = {rank: done.value for rank, done in repair.finished.items()}
        return True

    def _replace_dead(self) -> bool:
        fleet, healing = self._fleet, self._healing
        dead = {m.rank: m.exit for m in fleet.members if m.exit is not None}
        healing.replaced = dead | healing.replaced
        if dead and (obstacle := fleet.cannot_replace()):
            healing.problem = obstacle
            for rank in dead:
                fleet.members[rank].mourned = True
            if len(dead) < len(fleet.members):
                healing.problem += " The others keep their variables, for `%dist pull --rank`."
            fleet.abort()
            return False
        if dead:
            fleet.abort()
            fleet.spawn([fleet.members[rank].place for rank in dead], self._stop, self._observer)
        else:
            fleet.connect(self._stop, self._observer)
        stillborn = next((m for m in fleet.members if m.exit and not m.connected), None)
        if stillborn is not None and stillborn.exit is not None:
            healing.problem = f"The new rank {stillborn.rank} ended at once.\n{stillborn.exit.log}"
        return stillborn is None

    def _on_all(self, work: Any) -> Outcome:
        everyone = dict.fromkeys(range(len(self._fleet.members)), work)
        return Supervisor(self._fleet, self._stop, self._observer).run(everyone)

    def _went_well(self, outcome: Outcome) -> bool:
        healing = self._healing
        healing.interrupted |= outcome.interrupted
        healing.busy = outcome.busy
        failures = [done.failure for done in outcome.finished.values() if done.failure]
        if outcome.broken:
            healing.problem = outcome.broken
        elif outcome.deaths:
            healing.problem = "Ranks keep dying."
        elif failures:
            healing.problem = failures[0].summary
        return healing.done


def world_group(fleet: Fleet) -> GroupSpec:
    on_gpus = fleet.members[0].place.device != "cpu"
    backend = "nccl" if on_gpus and fleet.options.backend != "gloo" else "gloo"
    return GroupSpec(WORLD, range(len(fleet.members)), backend, "default_pg")


def common_groups(fleet: Fleet, standings: Mapping[int, tasks.Standing]) -> list[GroupSpec]:
    """Those that all their surviving members have. The rest were half made or half destroyed."""
    holders: dict[GroupSpec, int] = {}
    for standing in standings.values():
        for spec in standing.groups:
            holders[spec] = holders.get(spec, 0) + 1
    kept = [
        spec
        for spec, count in holders.items()
        if spec.name != WORLD and count == sum(rank in standings for rank in spec.ranks)
    ]
    return [world_group(fleet), *kept]
