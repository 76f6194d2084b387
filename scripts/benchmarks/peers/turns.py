"""Lets whole processes take short turns on the machine, so that a quick drift hits all alike."""

import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from peers.harness import ENVIRONMENT

_TURN_SECONDS = 0.5


@dataclass
class Player:
    process: psutil.Popen
    folder: Path
    turns: list[tuple[float, float]] = field(default_factory=list)
    family: list[psutil.Process] = field(default_factory=list)

    def running_seconds(self, start: float, end: float) -> float:
        return sum(max(min(end, stop) - max(start, go), 0) for go, stop in self.turns)

    def output(self, stream: str) -> str:
        return (self.folder / stream).read_text()

    def send(self, action: str) -> None:
        for member in self.family:
            with suppress(psutil.NoSuchProcess):
                getattr(member, action)()


def take_turns(commands: dict[str, list[str]], folder: Path, warm: str) -> dict[str, Player]:
    """Each runs alone until its standard error shows `warm`, and from then on they take turns."""
    players: dict[str, Player] = {}
    with ExitStack() as stack:
        for name, command in commands.items():
            own = folder / str(len(players))
            own.mkdir()
            out, err = (stack.enter_context((own / n).open("w")) for n in ("out", "err"))
            process = psutil.Popen(command, cwd=own, env=ENVIRONMENT, stdout=out, stderr=err)
            players[name] = player = Player(process, own)
            stack.callback(player.send, "resume")
            while warm not in player.output("err"):
                if process.poll() is not None:
                    raise subprocess.SubprocessError(player.output("err"))
                time.sleep(0.02)
            player.family = [process, *process.children(recursive=True)]
            player.send("suspend")
        while playing := [p for p in players.values() if p.process.poll() is None]:
            for player in playing:
                began = time.time()
                player.send("resume")
                time.sleep(_TURN_SECONDS)
                player.send("suspend")
                player.turns.append((began, time.time()))
    for player in players.values():
        if player.process.returncode:
            raise subprocess.SubprocessError(player.output("err"))
    return players
