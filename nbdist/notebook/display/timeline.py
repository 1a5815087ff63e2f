from nbdist.messages.reports import Trace


def show(traces: list[Trace], cell: int | None) -> None:
    print(traces)


def save(traces: list[Trace], file: str) -> None:
    raise NotImplementedError
