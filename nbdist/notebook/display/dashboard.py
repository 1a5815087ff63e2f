from nbdist.cluster.session import Session
from nbdist.notebook.display.slots import Block


def show(session: Session) -> None:
    print(session.summary())


class Strip:
    def __init__(self, session: Session) -> None:
        self._session = session

    def block(self) -> Block | None:
        return None

    def close(self) -> None:
        pass
