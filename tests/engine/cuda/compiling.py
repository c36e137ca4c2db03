"""Compiles kernels for GPUs that are not here, exactly as their launches would specialise them.

`check_compiles(function)` calls the function in a new process for each GPU, where a launch compiles its
kernel and runs nothing. So the function can use tensors of real sizes on the meta device.
"""

import importlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

# By capability: the multiprocessors of an A100, an RTX 3090 and an H100, and one block's shared memory.
GPUS = {80: (108, 163 << 10), 86: (82, 99 << 10), 90: (132, 227 << 10)}


def check_compiles(function):
    """Returns the kernels' names. `function` is at the top level of a module under tests/."""
    root = Path(__file__).parents[3]
    module = ".".join(Path(function.__code__.co_filename).relative_to(root).with_suffix("").parts)

    def compiled_for(capability):
        command = [sys.executable, "-m", __name__, module, function.__name__, str(capability)]
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"for sm_{capability}:\n{done.stderr[-6000:]}"
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as threads:
        kernels = [each for found in threads.map(compiled_for, GPUS) for each in found]
    faulty = [each for each in kernels if each["spilled"] or each["shared"] > GPUS[each["capability"]][1]]
    assert kernels
    assert not faulty, "\n".join(map(str, faulty))
    return {each["name"] for each in kernels}


def compile_launches(function, capability):
    """The compiled kernels that `function` launches, each with its constant arguments."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from paceline_engine.backends.cuda.kernels import hardware

    hardware.stand_in = hardware.Gpu(capability, GPUS[capability][0])
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled = {}

    def launch(kernel, grid):
        def compile_only(*arguments, **options):
            assert all(0 < size <= 65535 for size in grid[1:]), f"CUDA refuses the grid {grid}"
            made = kernel.run(*arguments, grid=grid, warmup=True, **options)
            compiled[made] = {name: str(each) for name, each in options.items() if not hasattr(each, "shape")}

        return compile_only

    JITFunction.__getitem__ = launch
    function()
    return compiled


def usage(kernel):
    """Registers for each thread, bytes of its stack, which is where spills go, and shared memory."""
    import triton

    with NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        report = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack, local = (
        int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK", "LOCAL")
    )
    return {"registers": registers, "spilled": stack + local, "shared": kernel.metadata.shared}


if __name__ == "__main__":
    module, name, capability = sys.argv[1:]
    kernels = compile_launches(getattr(importlib.import_module(module), name), int(capability))
    described = (
        {"name": kernel.name, "capability": int(capability), **usage(kernel), "options": options}
        for kernel, options in kernels.items()
    )
    print(json.dumps(list(described)))
