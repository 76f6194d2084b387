"""Print the script that makes Tab complete commands in SHELL: bash, zsh or fish."""

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput

_SHELLS = ("bash", "zsh", "fish")


def run(call: Call) -> int:
    from argcomplete.shell_integration import shellcode

    if len(call.operands) != 1 or call.operands[0] not in _SHELLS:
        raise BadInput(f"Usage: orchestrator completion {'|'.join(_SHELLS)}")
    script = shellcode(["orchestrator"], shell=call.operands[0])
    if call.options.json:
        call.emit({"script": script})
    else:
        call.stdout.write(script)
    return 0
