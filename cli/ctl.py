"""pipeline-ctl: inspects and steers a cluster."""

from . import ctl_cache, ctl_devices, ctl_expert_mode, ctl_info, ctl_keygen, ctl_plan
from .commands import command_parser, run_command
from .flags import Parser
from .program import run_program

_EXAMPLES = """examples:
  make a key for a cluster:
    pipeline-ctl keygen ring.key
  see how a model would be split:
    pipeline-ctl plan -m model.gguf --discover --cluster-key ring.key
  one command's flags:
    pipeline-ctl plan --help
"""


def make_parser() -> Parser:
    commands = ctl_info, ctl_devices, ctl_plan, ctl_expert_mode, ctl_keygen, ctl_cache
    return command_parser("pipeline-ctl", "Inspect and steer a cluster.", _EXAMPLES, commands)


def main() -> None:
    run_program("pipeline-ctl", lambda: run_command(make_parser()))


if __name__ == "__main__":
    main()
