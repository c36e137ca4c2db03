"""Generate the Python stubs of every .proto under proto/ into client/paceline/."""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTO = ROOT / "proto"
CLIENT = ROOT / "client"
STUB_PATTERN = "*_pb2*.py*"
PACKAGE_INIT = '"""Generated from proto/ by scripts/generate_stubs.py. Do not edit."""\n'


def read_stubs(folder: Path) -> dict[Path, str]:
    paths = (path for path in folder.rglob(STUB_PATTERN) if path.suffix in (".py", ".pyi"))
    return {path.relative_to(folder): path.read_text(encoding="utf-8") for path in paths}


def generate() -> dict[Path, str]:
    """Return the text of each generated file, by its path under client/."""
    plugins = Path(sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={PROTO}"]
        command += [f"--python_out={out}", f"--grpc_python_out={out}"]
        for plugin in ("mypy", "mypy_grpc"):
            command.append(f"--plugin=protoc-gen-{plugin}={plugins / f'protoc-gen-{plugin}'}")
            command.append(f"--{plugin}_out=quiet:{out}")
        if subprocess.run([*command, *sorted(map(str, PROTO.rglob("*.proto")))]).returncode:
            sys.exit("protoc failed")
        files = read_stubs(Path(out))
    # The top package, paceline/, is written by hand.
    packages = {parent for path in files for parent in path.parents if len(parent.parts) > 1}
    return files | {package / "__init__.py": PACKAGE_INIT for package in packages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if a stub is stale")
    check = parser.parse_args().check

    wanted = generate()
    orphans = sorted(read_stubs(CLIENT).keys() - wanted.keys())
    stale = [
        path
        for path, text in sorted(wanted.items())
        if not (CLIENT / path).exists() or (CLIENT / path).read_text(encoding="utf-8") != text
    ]
    if check:
        if stale or orphans:
            sys.exit(f"Stale stubs; run `make stubs`: {', '.join(map(str, stale + orphans))}")
        return
    for path in orphans:
        (CLIENT / path).unlink()
    for path in stale:
        (CLIENT / path).parent.mkdir(parents=True, exist_ok=True)
        (CLIENT / path).write_text(wanted[path], encoding="utf-8")


if __name__ == "__main__":
    main()
