"""The errors that pipeline-run raises on purpose. Each message names its cause."""


class PipelineError(Exception):
    """The base class of all of pipeline-run's errors."""


class InputError(PipelineError, ValueError):
    """A bad option, model or prompt. The command line exits with status 2."""


class WireError(PipelineError):
    """A message that is malformed, cut off or past a limit."""


class StateError(PipelineError, ValueError):
    """A position that a sequence cannot reach, or saved state that does not fit its layer."""


class RingError(PipelineError):
    """A failure at run time: a rank is unreachable, lost, or refuses. Exit status 1."""


class DeviceError(RingError):
    """A GPU that is out of memory, is lost, or does not finish its work."""


class KernelError(DeviceError):
    """A GPU kernel that does not compile, or whose results differ from the CPU's."""


class GroupError(RingError):
    """A member of this rank's tensor-parallel group is lost, or cannot be reached."""

    def __init__(self, message: str, member: int = 0) -> None:
        super().__init__(message)
        self.member = member  # its place in the group


class EncoderModelError(InputError):
    """The model is an encoder, where one that writes text was expected."""
