"""Runs the CUDA tests, measures orchestrator against its peers, and prints one table.

Start it as scripts/gpu-check. It ends within ten minutes, and nothing runs beside a timing.
What fails or finds no time says so in its own row. The status is 1 unless all is well.
"""

import argparse
import csv
import itertools
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.tracking.target import QUIET_MLFLOW

ROOT = Path(__file__).resolve().parent.parent
# The sweep comes late, since a peer that is cut short still gives a bound on its ratio.
ROWS = ("tests", "epoch", "text", "fast", "sweep", "large", "scripts", "full")
INPUTS = {"epoch": ["cifar"], "fast": ["cifar"], "sweep": ["cifar"], "large": ["llama"]}
INPUTS |= {"text": ["banking", "minilm"]}
TEXT_RATES = "0.0002,0.0003,0.0005,0.0007,0.001,0.0015,0.002,0.003"
# Two seeds of `cifar_fast` may differ by so many points of accuracy.
SAME_ACCURACY = 0.5
WITH_PEAK_MEMORY = """
import sys, torch
from orchestrator.cli.main import main
status = main(sys.argv[1:])
from orchestrator.training.gpus import gpu_type
print("peak bytes:", getattr(torch, gpu_type()).max_memory_allocated(), file=sys.stderr)
sys.exit(status)
"""
# A small transformer, which like most small scripts leaves the card waiting for Python.
SMALL_SCRIPT = """
import sys, torch
from orchestrator.training.gpus import gpu_type
layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 4).to(device := gpu_type())
optimiser = torch.optim.AdamW(model.parameters(), float(sys.argv[1]))
for report in range(4):
    for step in range(int(sys.argv[2])):
        rows = torch.randn(12, 64, 128, device=device)
        optimiser.zero_grad()
        (loss := (model(rows) - rows.flip(1)).square().mean()).backward()
        optimiser.step()
    print("loss", loss.item(), flush=True)
"""
# Holds nearly all of each card until the sweep, which is its child, has said that it waits.
COLLEAGUE = """
import subprocess, sys, torch
held = [
    torch.empty(int(0.97 * torch.cuda.mem_get_info(n)[0]), dtype=torch.uint8, device=n)
    for n in range(torch.cuda.device_count())
]
sweep = subprocess.Popen(sys.argv[1:], stderr=subprocess.PIPE, text=True)
for line in sweep.stderr:
    print(line, end="", file=sys.stderr)
    if "Waiting for room" in line:
        held.clear()
        torch.cuda.empty_cache()
sys.exit(sweep.wait())
"""


class Failed(Exception):
    pass


class CutShort(Failed):
    def __init__(self, seconds, out=""):
        super().__init__(f"the time ran out after {seconds:.0f} s")
        self.seconds, self.out = seconds, out


class Done(NamedTuple):
    status: int
    out: str
    err: str
    seconds: float

    @property
    def json(self):
        """A peer's libraries print too, so its result is its last line."""
        return json.loads(self.out if self.out.startswith("{\n") else last_line(self.out))


@dataclass(frozen=True)
class Side:
    text: str
    # More is faster. None if it failed.
    speed: float | None = None
    # A peer that was cut short is slower than its `speed`.
    is_bound: bool = False
    replayed: str = ""
    accuracy: float | None = None


class Row(NamedTuple):
    check: str
    ours: str
    peer: str = ""
    ratio: str = ""
    target: str = ""
    met: str = ""
    replayed: str = ""


class Check:
    def __init__(self, options, folder):
        self.options, self.small, self.folder, self.rows = options, options.small, folder, []
        self.deadline, self.numbers = time.monotonic() + options.seconds, itertools.count()
        self.logs = options.logs or folder
        self.logs.mkdir(parents=True, exist_ok=True)
        self.inputs = {
            name: getattr(options, name, None) for name in ("cifar", "banking", "minilm")
        }
        needed = {name for row in options.only for name in INPUTS.get(row, ())}
        self.made_up = sorted(name for name in needed if not self.inputs.get(name))
        self.env = os.environ | QUIET_MLFLOW | {"ORCHESTRATOR_CACHE": str(folder / "cache")}
        self.env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_COLOR": "1"}
        for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
            self.env.pop(name, None)
        self.our_env, self.peer_env = on_path(ROOT), on_path(ROOT, ROOT / "scripts/benchmarks")
        if self.small:
            self.our_env = on_path(ROOT / "tests/second_device/site", ROOT)
            self.our_env |= {"SIMULATED_LANES": "4"}
            self.peer_env |= {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}

    def size(self, full, small):
        return small if self.small else full

    def python(self, name, words, env, limit, folder=None, check=True):
        """`limit` keeps one that hangs from taking the time of the others."""
        began, name = time.monotonic(), f"{next(self.numbers):02}-{name}"
        patience = min(self.size(limit, math.inf), self.deadline - began)
        if patience < 1:
            raise Failed("no time was left")
        # Not pipes, which would stay open for as long as any descendant lives.
        logs = [self.logs / f"{name}.{end}" for end in ("out", "err")]
        with logs[0].open("w") as out, logs[1].open("w") as err:
            process = subprocess.Popen(
                [sys.executable, *map(str, words)],
                cwd=folder or tempfile.mkdtemp(dir=self.folder),
                env=self.env | env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            status, seconds = process.poll(), time.monotonic() - began
        finally:
            end(process)
        done = Done(status, *(log.read_text(errors="replace") for log in logs), seconds)
        say(f"{name}: {seconds:.0f} s, status {status}")
        if status != 0:
            say(done.out[-2500:], done.err[-1500:])
        if status is None:
            raise CutShort(seconds, done.out)
        if status and check:
            causes = re.findall(r"^error: .*|.*\wError: .*", done.err, re.M)
            raise Failed(causes[-1] if causes else f"status {status}: {last_line(done.err)}")
        return done

    def peer(self, name, *words, limit):
        return self.python(name, ["-m", f"peers.{name}", *words], self.peer_env, limit)

    def ours(self, name, *words, limit, start=("-m", "orchestrator")):
        """What it printed, and each run's reports. Work that was left undone would look fast."""
        done = self.python(name, [*start, *words, "--json"], self.our_env, limit)
        runs = done.json.get("trials") or [done.json]
        for run in runs:
            if run["status"] != "finished":
                raise Failed(f"a run's status is {run['status']}: {run.get('reason')}")
            if not run["gpu_seconds"]:
                raise Failed("it trained on the CPU")
        files = (Path(run["dir"], "metrics.jsonl") for run in runs)
        return done, [list(map(json.loads, file.read_text().splitlines())) for file in files]

    def make(self, name):
        self.peer("made_up", name, self.folder / name, self.size("full", "small"), limit=90)
        self.inputs[name] = self.folder / name

    def input(self, name):
        if not self.inputs.get(name):
            raise Failed(f"the input '{name}' could not be made")
        return self.inputs[name]

    def add(self, row):
        say(line_of(row))
        self.rows.append(row)

    def compare(self, title, ours, peer, target):
        ratio, met = "", "FAILED"
        if ours.speed and peer.speed:
            times = ours.speed / peer.speed
            ratio = f"over {times:.2f}" if peer.is_bound else f"{times:.2f}"
            met = "yes" if times >= target else "UNKNOWN" if peer.is_bound else "NO"
            if peer.accuracy and ours.accuracy < peer.accuracy - SAME_ACCURACY:
                met = "NO: less accurate"
            met = self.size(met, "not judged")
        self.add(Row(title, ours.text, peer.text, ratio, f"{target:g}", met, ours.replayed))

    def run(self, rows):
        """First, side by side, all that is not timed. That also warms the disk's cache."""
        with ThreadPoolExecutor(self.size(16, 2)) as pool:
            machine = pool.submit(attempt, self.machine)
            making = {name: pool.submit(attempt, self.make, name) for name in self.made_up}
            shares = range(self.size(10, 1) if "tests" in rows else 0)
            tests = [pool.submit(self.test_share, number, len(shares)) for number in shares]
            if "fast" in rows and not self.small:
                if "cifar" in making:
                    making["cifar"].result()
                attempt(self.plain_script, 100)  # It fills the compiler's cache.
        self.add(Row("Machine", machine.result().text))
        if tests:
            self.tests([share.exception() or share.result() for share in tests])
        for row in rows:
            if row != "tests":
                getattr(self, row)()

    def machine(self):
        words = ["-m", "orchestrator", "doctor", "--json"]
        found = self.python("doctor", words, self.our_env, 90, check=False).json
        cards = self.size(", ".join(gpu["name"] for gpu in found["gpus"]), "simulated")
        made_up = f"; made up: {', '.join(self.made_up)}" if self.made_up else ""
        return Side(f"{cards}; {found['cpus']} cores; PyTorch {found['torch']}{made_up}")

    def test_share(self, number, count):
        words = ["-u", "-m", "pytest", "tests/gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
        words += ["-o", "filterwarnings=", f"--basetemp={self.folder}/tests-{number}"]
        words += self.size([], ["-k", "same_command"])
        env = self.our_env | {"GPU_TESTS_SHARE": f"{number}/{count}", "OMP_NUM_THREADS": "1"}
        limit = 100 if len(self.options.only) > 1 else math.inf
        return self.python("tests", words, env, limit, ROOT, check=False)

    def tests(self, shares):
        printed = "\n".join(getattr(share, "out", "") for share in shares)
        results = re.findall(r"^tests/\S+::(\S+).* (PASSED|FAILED|ERROR|SKIPPED)", printed, re.M)
        counts = Counter(result.lower() for _, result in results)
        parts = [f"{count} {result}" for result, count in counts.items()]
        parts += [name for name, result in results if result in ("FAILED", "ERROR")][:12]
        if unended := sum(not isinstance(share, Done) or share.status > 1 for share in shares):
            parts.append(f"{unended} of {len(shares)} processes did not get to their end")
        is_well = counts["passed"] and not unended and not any(s.status for s in shares)
        self.add(Row("CUDA tests", "; ".join(parts), met="yes" if is_well else "FAILED"))

    def cifar(self, experiment="cifar"):
        small = ["train.epochs=2", "train.batch_size=8", "resources.cpus=1"]
        return [f"+exp={experiment}", f"data.path={self.input('cifar')}", *self.size([], small)]

    def epoch(self):
        def side(lines, **more):
            seconds = 1 / reports_a_second([lines])
            return Side(f"{seconds:.3f} s", 1 / seconds, **more)

        def ours():
            done, [lines] = self.ours("epoch", *self.cifar(), limit=70)
            return side(lines, replayed=replayed(done))

        def loop():
            work = self.input("cifar"), *self.size((4, 128), (2, 8))
            return side(self.peer("cifar_eager", *work, limit=45).json)

        title = "2. An epoch of `cifar` with validation and save, against an eager loop"
        self.compare(title, attempt(ours), attempt(loop), 4)

    def text(self):
        batch_size = self.size(32, 16)

        def ours(*words):
            words += (f"data.path={self.input('banking')}/train.csv", "data.label=category")
            words += ("data.text=text", f"model.hub={self.input('minilm')}")
            words += (f"train.batch_size={batch_size}", *self.size([], ["train.epochs=2"]))
            done, runs = self.ours("text", "+exp=finetune_text", *words, limit=80)
            with (self.input("banking") / "train.csv").open("rb") as file:
                texts = len(list(csv.reader(line.decode() for line in file))) - 1
            speed = math.ceil(0.9 * texts / batch_size) * reports_a_second(runs)
            text = f"{speed:,.0f} steps/s; the command {done.seconds:.0f} s"
            return Side(text, speed, replayed=replayed(done))

        def trainer():
            work = self.input("banking") / "train.csv", self.input("minilm"), batch_size
            speed = self.peer("hf_steps", *work, limit=60).json
            return Side(f"{speed:,.1f} steps/s", speed)

        # `Trainer` takes a sweep's trials one after another, so no faster than it takes one.
        title, peer = "3. `finetune_text` on MiniLM{}, against `Trainer`", attempt(trainer)
        self.compare(title.format(""), attempt(ours, "launcher=local"), peer, 8)
        sweep = ["-m", *self.size([f"optim.lr={TEXT_RATES}"], ["seed=1,2", "launcher=local"])]
        self.compare(title.format(" in a sweep of eight"), attempt(ours, *sweep), peer, 15)

    def plain_script(self, limit):
        work = self.input("cifar"), *self.size((8, 2000), (2, 25))
        done = self.peer("fast_cifar", *work, limit=limit)
        return fast_side(done.json["speed"], done.json["accuracy"], done)

    def fast(self):
        def ours():
            words = *self.cifar("cifar_fast"), "launcher=local", *self.size([], ["model.views=1"])
            done, [lines] = self.ours("fast", *words, limit=60)
            speed = statistics.median(line["samples_per_second"] for line in lines)
            accuracy = 100 - done.json["metrics"]["test_err1"]
            return fast_side(speed, accuracy, done, replayed=replayed(done))

        title = "4. `cifar_fast`, against the plain script with a warm compiler cache"
        if "cifar" in self.made_up:
            title += " (made-up images: the accuracies say little)"
        self.compare(title, attempt(ours), attempt(self.plain_script, 60), 1)

    def sweep(self):
        trials, epochs, batch_size, actors = self.size((64, 10, 128, 16), (2, 2, 8, 2))
        rates = ",".join(f"{0.003 * 64 ** (n / trials):.5f}" for n in range(trials))

        def side(seconds, trained, **more):
            if trained != trials * epochs:
                raise Failed(f"it trained {trained} epochs, and not {trials * epochs}")
            return Side(f"{seconds:.0f} s", 1 / seconds, **more)

        def ours():
            done, runs = self.ours("sweep", "-m", *self.cifar(), f"optim.lr={rates}", limit=240)
            return side(done.seconds, sum(map(len, runs)), replayed=replayed(done))

        def tune():
            work = self.input("cifar"), epochs, batch_size, rates, actors
            try:
                done = self.peer("cifar_tune", *work, limit=400)
            except CutShort as cut:
                return Side(f"cut short at {cut.seconds:.0f} s", 1 / cut.seconds, is_bound=True)
            return side(done.seconds, done.json)

        title = f"1. {trials} trials of `cifar`, whole command, against the tuned Tune"
        self.compare(title, attempt(ours), attempt(tune), 2.5)

    def large(self):
        def ours(deterministic):
            folder, (every, length) = self.input("llama"), self.size((20, 512), (4, 16))
            words = [
                "+exp=finetune_lm",
                f"model.hub={folder}/model",
                f"data.path={folder}/text.txt",
            ]
            words += [f"data.max_length={length}", "data.val_fraction=0.03", "task.sample_length=1"]
            words += [f"train.steps={3 * every}", f"train.eval_every={every}", "launcher=local"]
            words += [f"train.deterministic={deterministic}", "trial.isolate=false"]
            done, [lines] = self.ours("large", *words, limit=120, start=("-c", WITH_PEAK_MEMORY))
            speed = statistics.fmean(line["samples_per_second"] for line in lines[1:]) / 4
            peak = int(re.findall(r"peak bytes: (\d+)", done.err)[-1]) / 2**30
            return Side(f"{speed:.1f} steps/s; {peak:.2f} GiB", speed, replayed=replayed(done))

        title = "Llama 1B with LoRA, 4 x 512 tokens: deterministic, against not"
        if self.deadline - time.monotonic() < 50:
            return self.add(Row(title, "no time was left: run it with --only large"))
        strict, free = attempt(ours, "true"), attempt(ours, "false")
        ratio = f"{strict.speed / free.speed:.2f}" if strict.speed and free.speed else ""
        met = "" if ratio else "FAILED"
        return self.add(Row(title, strict.text, free.text, ratio, "", met, strict.replayed))

    def scripts(self):
        def ours(trials, *words):
            words += (
                f"lr={','.join(str((n + 1) / 10_000) for n in range(trials))}",
                "--metric",
                r"loss=loss (.+)",
            )
            words += ("--", sys.executable, script, "{lr}", self.size(250, 1))
            done = self.python("scripts", [*start, *words], self.our_env, 120)
            if done.json["counts"] != {"finished": trials}:
                raise Failed(f"its trials ended as {done.json['counts']}")
            # Without the command's start, which would weigh more on the side with fewer trials.
            spans = [span_of(run) for run in done.json["trials"]]
            speed = 3600 * trials / (max(end for _, end in spans) - min(spans)[0])
            peak = max(run["gpu_peak_bytes"] or 0 for run in done.json["trials"]) / 2**30
            return Side(f"{speed:,.0f} trials an hour; {peak:.1f} GiB each", speed)

        title = "A sweep of a small script, against one trial at a time"
        if self.deadline - time.monotonic() < 90:
            text = "no time was left: run it with --only scripts"
            return self.add(Row(title, text, met="UNKNOWN"))
        (script := self.folder / "small.py").write_text(SMALL_SCRIPT)
        start = "-m", "orchestrator", "-m", "--json"
        shared, alone = attempt(ours, self.size(16, 2)), attempt(ours, 2, "sweep.max_concurrent=1")
        return self.compare(title, shared, alone, 3)

    def full(self):
        def ours():
            sweep = [
                sys.executable,
                "-m",
                "orchestrator",
                "-m",
                "+exp=digits",
                "seed=1,2",
                "--json",
            ]
            done = self.python("full", ["-c", COLLEAGUE, *sweep], self.our_env, 60)
            if "Waiting for room" not in done.err or done.json["counts"] != {"finished": 2}:
                raise Failed(f"its trials ended as {done.json['counts']}, or did not wait")
            if not all(run["gpu_peak_bytes"] for run in done.json["trials"]):
                raise Failed("a trial's peak memory was not recorded")
            return Side("it waited, and then finished", 1)

        title = "A full card delays a sweep, and fails no trial"
        if self.small:  # The simulated card has no NVML.
            return None
        if self.deadline - time.monotonic() < 30:
            return self.add(Row(title, "no time was left: run it with --only full", met="UNKNOWN"))
        side = attempt(ours)
        return self.add(Row(title, side.text, met="yes" if side.speed else "FAILED"))


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        if not isinstance(error, Failed):
            traceback.print_exc()
        return Side(f"FAILED: {str(error)[:300] or type(error).__name__}")


def fast_side(speed, accuracy, done, **more):
    text = f"{speed:,.0f} images/s; {accuracy:.2f}% right; the command {done.seconds:.0f} s"
    return Side(text, speed, accuracy=accuracy, **more)


def span_of(run):
    """When its script began and ended. Its folder may be older, since it waited for a worker."""
    first = json.loads(Path(run["dir"], "metrics.jsonl").read_text().partition("\n")[0])
    return first["time"] - first["epoch_seconds"], Path(run["dir"], "outcome.json").stat().st_mtime


def reports_a_second(runs):
    """From the first report to the last, with all validation and saving, and later runs' starts."""
    times = sorted(line["time"] for lines in runs for line in lines)
    return (len(times) - 1) / (times[-1] - times[0])


def replayed(done):
    notice = re.search(r".*not replayed.*", done.err)
    return f"no: {notice[0].strip()[:200]}" if notice else "yes"


def end(process):
    """With its own process group. An interrupt lets pytest tell what has failed so far."""
    for signal_number, seconds in ((signal.SIGINT, 4), (signal.SIGKILL, 2)):
        if process.poll() is None:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal_number)
                process.wait(seconds)


def on_path(*folders):
    paths = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}


def last_line(text):
    return text.strip().rpartition("\n")[2]


def line_of(cells):
    return f"| {' | '.join(' '.join(cell.replace('|', '/').split()) for cell in cells)} |"


def say(*texts):
    print(*texts, sep="\n", file=sys.stderr, flush=True)


def parse_options():
    def path(text):
        if not Path(text).is_dir():
            raise argparse.ArgumentTypeError(f"{text} is not a folder")
        return Path(text).absolute()

    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=ROWS, default=ROWS, help="the rows to run")
    add("--cifar", type=path, help="the folder of CIFAR-10's .bin files; else made-up images")
    add("--banking", type=path, help="the folder of Banking77's train.csv; else made-up texts")
    add("--minilm", type=path, help="the folder of MiniLM; else its shape with random weights")
    add("--small", action="store_true", help="tries this script out, on a simulated GPU")
    add("--seconds", type=float, default=560, help="for everything (default: %(default)s)")
    add("--output", type=Path, help="a file for the table too")
    add("--logs", type=Path, help="a folder for all that each command prints")
    return parser.parse_args()


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        check = Check(options, Path(scratch))
        try:
            check.run([row for row in ROWS if row in options.only])
        finally:
            header = [[name.capitalize() for name in Row._fields], ["---"] * len(Row._fields)]
            # The numbered rows come first, in their order.
            rows = sorted(check.rows, key=lambda row: min(row.check[0], "9"))
            table = "".join(f"{line_of(row)}\n" for row in (*header, *rows))
            print(table, end="", flush=True)
            if options.output:
                options.output.write_text(table)
    return any(row.met[:1].isupper() for row in check.rows)


if __name__ == "__main__":
    sys.exit(main())
