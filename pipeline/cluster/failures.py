"""What can end an epoch, and whose fault it may be."""

from enum import StrEnum

from pipeline.errors import InputError, PipelineError, RingError


class Fault(StrEnum):
    """The kind of a failure, which decides how the head recovers."""

    RANK = "rank"  # a rank is lost, stuck or broken, and others can do its work
    LINK = "link"  # a rank cannot reach the next, which may or may not be alive
    LEFT = "left"  # a worker took the head for lost
    DEVICE = "device"  # a rank has less of its GPU now, or none, and needs another plan
    WORK = "work"  # a refusal, a mismatch or a NaN: asking again would only repeat it


class RingFailure(RingError):
    """An error that ends the epoch, and from which the head may recover.

    `suspects` are members' addresses; for a link, the receiver's and then the sender's.
    """

    def __init__(
        self,
        reason: str,
        fault: Fault,
        *suspects: str,
        bad_input: bool = False,
        refusal: bool = False,  # a worker said no, so no lost rank can be the cause
    ) -> None:
        super().__init__(reason)
        self.fault, self.suspects = fault, suspects
        self.bad_input, self.refusal = bad_input, refusal

    def as_error(self) -> PipelineError:
        """The error for the user, once nothing more can be done about it."""
        error = (InputError if self.bad_input else RingError)(str(self))
        error.__cause__ = self.__cause__
        return error


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, PipelineError) else repr(error)


def own_failure(head: str, error: Exception, fault: Fault = Fault.WORK) -> RingFailure:
    """The failure for an error in the head's own work. `head` is the head's name."""
    bad_input = isinstance(error, InputError)
    reason = str(error) if bad_input else f"{head}: {reason_of(error)}"
    failure = RingFailure(reason, fault, bad_input=bad_input)
    failure.__cause__ = error
    return failure
