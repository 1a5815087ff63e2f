"""The ways in which a check cannot be made."""


class CannotCheck(Exception):
    """The arguments do not fit each other. Every rank raises its text, as a ValueError."""


class NotAlone(Exception):
    """The reference's step has reached for the other ranks, through the call that it names."""
