"""Builds the kernels with other compilers, for other processors and under sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
PACKAGE = ROOT / "engine/paceline_engine"
(EXTENSION,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
KERNELS = [ROOT / source for source in EXTENSION["sources"] if not source.endswith("module.c")]
OPTIONS = [*EXTENSION["extra-compile-args"], "-Wall", "-Werror", f"-I{PACKAGE / 'native'}"]
# Instrumenting the fully optimised tiles takes minutes. See also UNROLLED in prelude.h.
SANITIZERS = ["-O1", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def run(tool, *arguments, **options):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    done = subprocess.run([tool, *arguments], capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()


@cache
def kernels_from(compiler, *flags):
    """Objects in a folder that lasts as long as the process, so that each set is compiled once."""
    folder = TemporaryDirectory()

    def compiled(source):
        path = Path(folder.name) / f"{source.stem}.o"
        run(compiler, *OPTIONS, *flags, "-c", source, "-o", path)
        return path

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return folder, list(pool.map(compiled, KERNELS))


def build(compiler, output, main, *flags, linking=()):
    _, objects = kernels_from(compiler, *flags)
    run(compiler, *OPTIONS, *flags, *linking, main, *objects, "-lm", "-o", output)
    return output


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("cc", tmp_path_factory.mktemp("native") / "check", HERE / "check.c")


@pytest.fixture(scope="module")
def digest(program):
    found = run(program)
    if found == ["none"]:
        pytest.skip("this processor can run no variant")
    return found[1]


def test_every_variant_is_right_and_gives_the_same_bits(program, digest, variant):
    assert run(program, variant) == [variant, digest]


@pytest.mark.parametrize(
    ("compiler", "flags"), [("clang", []), ("gcc", SANITIZERS)], ids=["clang", "sanitizers"]
)
def test_another_build_gives_the_same_bits(tmp_path, native, digest, compiler, flags):
    other = build(compiler, tmp_path / "check", HERE / "check.c", *flags)
    for name in native.variants():
        assert run(other, name) == [name, digest]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 build")
def test_an_older_processor_gets_avx2_or_no_variant(program, digest):
    assert run("qemu-x86_64", "-cpu", "Haswell", program) == ["avx2", digest]
    assert run("qemu-x86_64", "-cpu", "IvyBridge", program) == ["none"]
    assert run("qemu-x86_64", "-cpu", "Nehalem", program) == ["none"]


def test_neon_gives_the_same_bits(tmp_path, digest):
    program = build("aarch64-linux-gnu-gcc", tmp_path / "check", HERE / "check.c", "-static")
    assert run("qemu-aarch64", "-cpu", "cortex-a72", program) == ["neon", digest]
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", program) == ["neon_dot", digest]


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
@pytest.mark.usefixtures("native")
def test_the_python_module_passes_its_tests_under_sanitizers(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("*.so"))
    linking = "-shared", f"-I{sysconfig.get_path('include')}"
    build("gcc", copy / "_native.abi3.so", PACKAGE / "native/module.c", *SANITIZERS, linking=linking)
    # The C++ runtime must be there when the sanitizer starts, or torch's first exception aborts.
    preloaded = [run("gcc", f"-print-file-name={name}")[0] for name in ("libasan.so", "libstdc++.so.6")]
    environment = {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}
    script = (
        "import sys; sys.path.insert(0, sys.argv[1]); import pytest, paceline_engine._native as module;"
        "print(module.__file__); sys.exit(pytest.main(['-qs', '-p', 'no:cacheprovider', *sys.argv[2:]]))"
    )
    names = "kernels", "packing", "narrow_products", "sampling"
    tests = [next(HERE.parent.glob(f"*/test_{name}.py")) for name in names]
    output = run(sys.executable, "-c", script, tmp_path, *tests, cwd=ROOT, env=os.environ | environment)
    assert Path(output[0]).parent == copy
