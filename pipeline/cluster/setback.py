"""What can end an epoch, and whose fault it may be."""

from enum import StrEnum

from ..errors import InputError, PipelineError, RingError


class Fault(StrEnum):
    RANK = "rank"  # it is lost, stuck or broken, and others can do its work
    LINK = "link"  # a rank cannot reach the next, which may or may not be alive
    LEFT = "left"  # a worker took the head for lost
    WORK = "work"  # a refusal, a mismatch or a NaN: asking again would only repeat it


class Setback(RingError):
    """`suspects` are members' addresses; for a link, the receiver's and then the sender's."""

    def __init__(self, reason: str, fault: Fault, *suspects: str, bad_input: bool = False) -> None:
        super().__init__(reason)
        self.fault, self.suspects, self.bad_input = fault, suspects, bad_input

    def as_error(self) -> PipelineError:
        """For the user, once nothing more can be done about it."""
        error = (InputError if self.bad_input else RingError)(str(self))
        error.__cause__ = self.__cause__
        return error


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, PipelineError) else repr(error)
