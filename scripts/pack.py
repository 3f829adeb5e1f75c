"""Download the wheels that a Linux machine with torch lacks. `scripts/gpu --pack` runs this."""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / "wheels"
USUAL = "numpy\nscipy\npandas\npyarrow\nmatplotlib\nsympy\nlxml"  # these are large, and most GPU images have them
GLIBC = 28  # the minor version that torch's own wheels need

Releases = dict[str, str | None]


def read_packages(listing: str) -> Releases:
    """Read the output of `pip freeze` or `pip list`, or bare names. A release that isn't given is None."""
    found = re.findall(r"(?m)^([A-Za-z0-9][\w.-]*)(?:(?:==| +)(\d[\w.!]*))?", listing)
    return {re.sub(r"[-_.]+", "-", name).lower(): release or None for name, release in found}


def pins(packages: Releases) -> list[str]:
    return [f"{name}=={release}" for name, release in packages.items() if release]


def missing(installed: Releases, python: str, machine: str) -> list[str]:
    """Return what must be added or replaced. An installed release stays if it fits, or if it is unknown."""
    with TemporaryDirectory() as folder:
        chosen, trusted = Path(folder, "chosen.txt"), Path(folder, "trusted.txt")
        chosen.write_text("\n".join(pins(installed)))  # uv prefers the releases that its output file already has
        trusted.write_text("\n".join(["torch", *(name for name, release in installed.items() if not release)]))
        target = ["--python-version", python, "--python-platform", f"{machine}-manylinux_2_{GLIBC}"]
        files = [str(ROOT / "pyproject.toml"), "--excludes", str(trusted), "--output-file", str(chosen)]
        run("uv", "pip", "compile", "--quiet", "--python", sys.executable, "--only-binary=:all:", *target, *files)
        return sorted({*pins(read_packages(chosen.read_text()))} - {*pins(installed)})


def download(requirements: list[str], folder: Path, python: str, machine: str) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(GLIBC, 4, -1))]
    target = ["--python-version", python, *(f"--platform={tag}_{machine}" for tag in tags)]
    run("pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", *target, "--dest", str(folder), *requirements)


def run(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", *arguments]).returncode:
        sys.exit("The wheels could not be packed.")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu --pack", description=(__doc__ or "").partition(" `")[0])
    usual = ", ".join(USUAL.split())
    parser.add_argument("list", nargs="?", type=Path, help=f"that machine's `pip freeze` (default: torch, {usual})")
    parser.add_argument("--python", default="3.12", help="that machine's release of Python (default: 3.12)")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"], help="its processor")
    options = parser.parse_args()
    if options.list and not options.list.is_file():
        parser.error(f"There is no file '{options.list}'. Write it on that machine with `pip freeze`.")
    needed = missing(
        read_packages(options.list.read_text() if options.list else USUAL), options.python, options.machine
    )
    builders = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    shutil.rmtree(WHEELS, ignore_errors=True)
    for requirements, folder in ((builders, WHEELS / "build"), (needed, WHEELS)):
        if requirements:
            download(requirements, folder, options.python, options.machine)
    sizes = [wheel.stat().st_size for wheel in WHEELS.rglob("*.whl")]
    print(f"{len(sizes)} wheels of {sum(sizes) / 2**20:.0f} MiB in all are in {WHEELS}.")
    print("Copy the checkout with that folder to the other machine, and run `scripts/gpu --packed` there.")


if __name__ == "__main__":
    main()
