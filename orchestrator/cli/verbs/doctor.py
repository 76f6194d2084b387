"""Say what this machine can train on, and how to mend a GPU that is not used."""

import argparse
import os
import platform
from typing import Any

from orchestrator.cli.call import Call
from orchestrator.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(call: Call) -> int:
    call.take_operands()
    if call.overrides:
        raise BadInput(
            f"{call.overrides[0]}: `doctor` looks at the machine, and takes no override."
        )

    import psutil
    import torch

    from orchestrator.launch.resources import this_machine
    from orchestrator.training.gpus import MPS_SWITCH, gpu_trouble, gpu_type, usable_gpus

    cpus, memory = this_machine().cpus, psutil.virtual_memory().total / 2**30
    gpus = [_tried(f"{gpu_type()}:{index}") for index in range(usable_gpus())]
    problems = [gpu["problem"] for gpu in gpus if gpu["problem"]]
    problems += [str(trouble)] if (trouble := gpu_trouble()) else []
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    call.say(f"Python   {platform.python_version()} on {platform.system()} {platform.machine()}")
    call.say(f"PyTorch  {torch.__version__}, built {build}")
    call.say(f"CPU      {cpus:g} core(s) and {memory:.1f} GiB of memory")
    for gpu in gpus:
        size = f", {gpu['free_gib']} of {gpu['memory_gib']} GiB free" if gpu["memory_gib"] else ""
        call.say(f"GPU      {gpu['device']}: {gpu['name']}{size}")
    if not gpus:
        switches = [name for name in ("CUDA_VISIBLE_DEVICES", MPS_SWITCH) if name in os.environ]
        settings = "".join(f"; {name} is '{os.environ[name]}'" for name in switches)
        call.say(f"GPU      none that PyTorch can use{settings}")
    where = "a GPU, unless you set resources.gpus=0" if gpus else "the CPU"
    call.say("\n" + "\n".join(problems or [f"Nothing needs mending. Trials train on {where}."]))
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    machine = {"cuda": torch.version.cuda, "cpus": cpus, "memory_gib": round(memory, 1)}
    call.emit(versions | machine | {"gpus": gpus, "problems": problems})
    return int(bool(problems))


def _tried(device: str) -> dict[str, Any]:
    """A convolution and a product start cuDNN and cuBLAS, which is where a bad install shows."""
    import torch

    is_card = device.startswith("cuda")
    name = torch.cuda.get_device_name(device) if is_card else "Apple's Metal (MPS)"
    gpu: dict[str, Any] = {"device": device, "name": name}
    gpu |= dict.fromkeys(("free_gib", "memory_gib", "problem"))
    try:
        image = torch.ones(1, 1, 4, 4, device=device)
        torch.nn.functional.conv2d(image @ image, image).item()
        if is_card:
            free, total = (round(size / 2**30, 1) for size in torch.cuda.mem_get_info(device))
            gpu |= {"free_gib": free, "memory_gib": total}
    except RuntimeError as error:
        gpu["problem"] = (
            f"The {name} fails a small test: {str(error).splitlines()[0]}\n"
            "Another program may be holding it. To train without it, set resources.gpus=0."
        )
    return gpu
