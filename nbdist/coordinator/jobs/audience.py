"""The clients that hear of one job, and answer its prompts."""

from collections.abc import Callable
from dataclasses import dataclass

from nbdist.coordinator import events
from nbdist.protocol import requests
from nbdist.protocol.work import Frames

Follower = tuple[str, int]  # A client, and the ticket under which it hears of the job.


@dataclass
class _Question:
    """A rank's prompt, as it was put to a follower."""

    follower: Follower
    rank: int
    answer: requests.Input | None = None


class Audience:
    """A job's followers, and what a late one must be told. A job outlives its followers."""

    def __init__(
        self, post: Callable[[events.Command], None], submitter: Follower | None, background: bool
    ) -> None:
        self.followers: list[Follower] = [submitter] if submitter else []
        self.messages: list[requests.Message | requests.Warned] = []
        self._post = post
        self._absent = submitter if background else None  # It has moved on to other cells.
        self._waiters: set[Follower] = set()  # Their stop button ends only their waiting.
        self._stayed: list[Follower] = []  # To the end. A thread's late output still reaches them.
        self._notice = ""
        self._charted: requests.Charted | None = None
        self._question: _Question | None = None

    @property
    def present(self) -> list[Follower]:
        """Those who wait for the job, and so see its error and can answer a prompt."""
        return [whom for whom in self.followers if whom != self._absent]

    def only_waits(self, whom: Follower) -> bool:
        return whom in self._waiters and whom in self.followers

    def tell(self, message: requests.ToClient) -> None:
        for whom in self.followers:
            self._post(events.ToClient(*whom, message))

    def show(self, output: requests.Output) -> None:
        for whom in (*self.followers, *self._stayed):
            self._post(events.ToClient(*whom, output))

    def notice(self, text: str) -> None:
        """Show what holds for now, in place of the last notice."""
        if text != self._notice:
            self._notice = text
            self.tell(requests.Notice(text))

    def say(self, text: str) -> None:
        """Show something that stays."""
        self.keep(requests.Message(text))

    def keep(self, message: requests.Message | requests.Warned) -> None:
        """Tell the followers, and those who come later."""
        self.messages.append(message)
        self.tell(message)

    def chart(self, era: int) -> None:
        """Announce, once, that the job logs numbers."""
        if self._charted is None:
            self._charted = requests.Charted(era)
            self.tell(self._charted)

    def add(self, whom: Follower, only_waits: bool) -> None:
        self.followers.append(whom)
        if only_waits:
            self._waiters.add(whom)
        self._post(events.ToClient(*whom, requests.Notice(self._notice)))
        if self._charted is not None:
            self._post(events.ToClient(*whom, self._charted))

    def dismiss(self, whom: Follower, done: requests.Done, frames: Frames = ()) -> None:
        """Give a follower its last message."""
        self._post(events.ToClient(*whom, done, frames))
        self.followers.remove(whom)
        if whom not in self._waiters:
            self._stayed.append(whom)

    def forget(self, client: str) -> None:
        self.followers = [whom for whom in self.followers if whom[0] != client]

    @property
    def can_ask(self) -> bool:
        """Whether someone is there, and no prompt is open. One whose client has left is not."""
        question = self._question
        return bool(self.present) and (question is None or question.follower not in self.followers)

    def ask(self, rank: int, wanted: requests.InputWanted) -> None:
        self._question = _Question(self.present[0], rank)
        self._post(events.ToClient(*self.present[0], wanted))

    def hear(self, whom: Follower, answer: requests.Input) -> None:
        if self._question is not None and self._question.follower == whom:
            self._question.answer = answer

    def take_answer(self) -> tuple[int, requests.Input] | None:
        """Give the rank that asked, and its answer, once that has come."""
        question = self._question
        if question is None or question.answer is None:
            return None
        self._question = None
        return question.rank, question.answer

    def withdraw_question(self) -> None:
        self._question = None
