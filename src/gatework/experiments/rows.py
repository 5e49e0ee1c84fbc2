"""A row of the table: one method on one task, with the paper's figures for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from numpy.random import Generator

from gatework.experiments import nets
from gatework.experiments.protocols import Protocol, Task
from gatework.experiments.students import Student

PATIENCE = 5  # times the paper's count

MakeStudent = Callable[[Task, Generator], Student]


class Published(NamedTuple):
    solved: int | None = None  # per cent of trials
    sequences: int | None = None
    test: float | None = None
    is_verified: bool = True  # read from the paper itself


@dataclass(frozen=True, eq=False)
class Row:
    experiment: str
    setting: str
    kind: str  # "paper", "departure" from it, "baseline" or "today"
    method: str
    protocol: Protocol
    student: MakeStudent
    published: Published
    limit: int  # sequences
    give_up: int | None  # the paper's own limit

    @property
    def label(self) -> str:
        return f"{self.experiment}, {self.setting}, {self.kind}: {self.method}"


class Case:
    """The rows for one task. One for which the paper has no count gets as long as `count` would."""

    def __init__(
        self, experiment: str, setting: str, protocol: Protocol, count: int, give_up: int | None = None
    ) -> None:
        self.experiment, self.setting, self.protocol, self.count, self.give_up = (
            experiment,
            setting,
            protocol,
            count,
            give_up,
        )

    def row(
        self,
        kind: str,
        method: str,
        student: MakeStudent,
        published: Published | None = None,
        protocol: Protocol | None = None,
    ) -> Row:
        published = published or Published()
        limit = min(PATIENCE * (published.sequences or self.count), self.give_up or 1 << 62)
        return Row(
            self.experiment,
            self.setting,
            kind,
            method,
            protocol or self.protocol,
            student,
            published,
            limit,
            self.give_up,
        )

    def paper(self, method: str, student: MakeStudent, test: float | None = None) -> Row:
        """The row that `count` is from, where the paper solved every trial."""
        return self.row("paper", method, student, Published(100, self.count, test))

    def today(self) -> Row:
        return self.row("today", "LSTM, BPTT, Adam, chrono", nets.lstm)

    def plain(self) -> Row:
        return self.row("baseline", "plain RNN, BPTT, Adam", nets.plain_rnn)
