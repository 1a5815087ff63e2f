"""Compares the steps that run a second time with their first run."""

import math
from dataclasses import replace

from nbdist.protocol.reports import Repeats
from nbdist.rank.repeats.ring import Digest

_JUDGED_AFTER_NOISE = 4  # Training magnifies any noise, so later losses prove nothing.
_GROWTH = 20.0


class Comparison:
    """One restart's findings on one rank, up to the first step that differs."""

    def __init__(self, ticket: int, until: int) -> None:
        self.found = Repeats(ticket)
        self.until = until  # The count of the last step that is repeated.
        self._noisy_from: int | None = None
        self._scale = 0.0  # A loss near zero is a difference of larger terms.

    def add(self, step: int, first: Digest, again: Digest, noise: float) -> None:
        found, both = self.found, first.has_loss and again.has_loss
        gap = self._gap(first.loss, again.loss) if both else 0.0
        judged = self._noisy_from is None or step - self._noisy_from <= _JUDGED_AFTER_NOISE
        what = []
        # Inputs that give the very same loss differ in nothing that matters, such as a time.
        if -1 != first.batch != again.batch != -1 and (gap or not both):
            what.append("its batch is another")
        if first.rates != again.rates:
            rates = f"is {again.rate:.9g}, and was {first.rate:.9g}"
            what.append(
                f"its rate {rates if first.rate != again.rate else 'is another in a group'}"
            )
        if judged and gap > max(noise, _GROWTH * found.noise):
            what.append(f"its loss is {again.loss:.7g}, and was {first.loss:.7g}")
        if what:
            return self.differ(step, "; ".join(what))
        if gap and self._noisy_from is None:
            self._noisy_from = step
        compared, losses = found.compared + (step != found.matched), found.losses or both
        noise = max(found.noise, gap) if judged else found.noise
        self.found = replace(found, compared=compared, matched=step, noise=noise, losses=losses)

    def differ(self, step: int, how: str) -> None:
        self.found = replace(self.found, step=step, difference=how)

    def _gap(self, first: float, again: float) -> float:
        if math.isfinite(first):
            self._scale = max(0.9 * self._scale, abs(first))
        if first == again or (math.isnan(first) and math.isnan(again)):
            return 0.0
        gap = abs(first - again) / (self._scale or 1)
        return gap if math.isfinite(gap) else math.inf
