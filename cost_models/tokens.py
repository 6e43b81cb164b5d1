"""What a run of a causal model's tokens costs, and so how many parts a sequence gets and where it is cut.

Each part reads all the weights again, so short sequences want few parts. Later tokens attend to more, so parts of equal
time get shorter towards the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from cost_models.actions import ScheduleKind
from cost_models.schedule import StageCost, make_schedule

#: The numbers of parts that are tried unless the user gives one.
COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
#: On a GPU, reading a layer's weights takes about as long as multiplying them with this many tokens.
USUAL_OVERHEAD = 256
#: What a decoding step loses at each cut, to copy a token and to launch the next device's work.
HOP_S = 1e-4
#: Matrix kernels work on tiles, so long parts end at a multiple of this.
_TILE = 64
#: More parts must save this share of the time.
_WORTHWHILE = 0.02


@dataclass(frozen=True)
class TokenCosts:
    """Measured on a call of ``samples`` sequences of ``length`` tokens. The unit of work is a sequence's first token.

    Attributes:
        overhead: The work of a part however short it is.
        slope: What each earlier token adds to the work of a token.
    """

    samples: int = 1
    length: int = 1
    overhead: float = 0.0
    slope: float = 0.0

    def lengths(self, length: int, count: int) -> tuple[int, ...]:
        """The lengths of ``count`` parts that take equal times, or of ``length`` parts if that is fewer."""
        count = min(count, length)
        tile = min(_TILE, 1 << max((length // count).bit_length() - 6, 0))
        ends = [0]
        for part in range(1, count):
            work = self._work(length) * part / count
            end = 2 * work / (1 + math.sqrt(1 + 2 * self.slope * work))
            ends.append(min(max(tile * round(end / tile), ends[-1] + 1), length - (count - part)))
        return tuple(end - start for start, end in pairwise([*ends, length]))

    def fewest(self, planned: int, samples: int, length: int) -> int:
        """With this many parts, a call that is smaller than the measured one is sure to need no more memory."""
        return min(math.ceil(planned * self._growth(samples, length)), planned)

    def fastest(self, stages: Sequence[StageCost], planned: int, kind: ScheduleKind, samples: int, length: int) -> int:
        """The number of parts for a call of any size. ``stages`` are the costs of one of the ``planned`` parts."""
        growth, least = self._growth(samples, length), self.fewest(planned, samples, length)
        if len({stage.device for stage in stages}) == 1 or (samples, length) == (self.samples, self.length):
            return least
        planned_work = self.overhead + self.samples * self._work(self.length) / planned

        def time_s(count: int) -> float:
            work = self.overhead + samples * self._work(length) / count
            scaled = [stage.scaled(work / planned_work, growth * planned / count) for stage in stages]
            return make_schedule(scaled, count, kind).end_s

        best, best_s = least, time_s(least)
        for count in (each for each in COUNTS if least < each <= max(samples, length)):
            if (own_s := time_s(count)) > best_s * (1 - _WORTHWHILE):
                break
            best, best_s = count, own_s
        return best

    def _growth(self, samples: int, length: int) -> float:
        return samples * length / (self.samples * self.length)

    def _work(self, length: int) -> float:
        return length + self.slope * length**2 / 2
