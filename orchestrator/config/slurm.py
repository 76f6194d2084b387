"""What each Slurm job of `launcher=slurm` asks for."""

import re
import shlex
from typing import Any

from pydantic import field_validator

from orchestrator.schema import Config, Count, Natural, Text

# Options of sbatch that a key sets, since trials are planned by it.
_KEY_OF_OPTION = {
    r"-c.*|--cpus-per-.*": "cpus",
    r"-G.*|--gpus.*|(--gres=)?(.*,)?gpu:.*\d|--gres=gpu": "gpus",
}
# A job is one process on one node, and is found again by its name.
_OWN_OPTIONS = re.compile(
    r"-[JNnaWM].*|--(job-name|nodes|ntasks[\w-]*|array|wait|wrap|test-only|export|clusters?)"
    r"(=.*)?",
    re.DOTALL,
)


class SlurmConfig(Config):
    partition: Text | None = None
    account: Text | None = None
    time: Text | None = None
    # Such as 2 or a100:2. Like `cpus`, it is by default what one trial needs.
    gpus: Natural | str | None = None
    cpus: Count | None = None
    mem: Text | None = None
    max_jobs: Count = 4
    # Further words for sbatch.
    options: list[Text] = []

    @property
    def cards(self) -> int | None:
        return int(self.gpus.rpartition(":")[2]) if isinstance(self.gpus, str) else self.gpus

    @field_validator("time", mode="before")
    @classmethod
    def _is_not_base_60(cls, time: Any) -> Any:
        if type(time) is int and time >= 60:
            raise ValueError(
                f"found the number {time}. Put the time in quotes, since YAML reads 4:00:00 as "
                "14400, which Slurm would take for minutes."
            )
        return time

    @field_validator("gpus")
    @classmethod
    def _ends_in_a_count(cls, gpus: int | str | None) -> int | str | None:
        if isinstance(gpus, str) and not re.fullmatch(r"([\w.-]+:)?[0-9]+", gpus):
            raise ValueError(f"expected a count, or a type and a count such as a100:2: {gpus!r}.")
        return gpus

    @field_validator("options", mode="before")
    @classmethod
    def _text_is_split_into_words(cls, options: Any) -> Any:
        return shlex.split(options) if isinstance(options, str) else options

    @field_validator("options")
    @classmethod
    def _leave_the_job_its_shape(cls, options: list[str]) -> list[str]:
        for word in options:
            for pattern, key in _KEY_OF_OPTION.items():
                if re.fullmatch(pattern, word):
                    raise ValueError(f"in place of {word}, set cluster.slurm.{key}.")
            if _OWN_OPTIONS.fullmatch(word):
                raise ValueError(f"{word} is for launcher=slurm to decide. Leave it out.")
        return options
