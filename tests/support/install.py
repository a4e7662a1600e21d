"""Installs the programs that a make target needs and the machine lacks: python -m tests.support.install GROUP.

Each is tried with apt (as root, or with passwordless sudo), then from conda-forge into .cache/tools, then with brew.
One that cannot be had is named, and the tests that need it then fail.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from typing import NamedTuple

from tests.support.programs import TOOLS, find_program


class Packages(NamedTuple):
    apt: str | None
    conda: str | None
    brew: str | None


PACKAGES = {
    "redis-server": Packages("redis-server", "redis-server", "redis"),
    "initdb": Packages("postgresql", "postgresql", "postgresql@17"),
    "prometheus": Packages("prometheus", "prometheus", "prometheus"),
    "promtool": Packages("prometheus", None, "prometheus"),
    "systemd-analyze": Packages("systemd", None, None),
    "helm": Packages(None, "kubernetes-helm", "helm"),
    "docker-compose": Packages(None, "docker-compose", "docker-compose"),
    "git": Packages("git", "git", "git"),
    "curl": Packages("curl", "curl", "curl"),
    "jq": Packages("jq", "jq", "jq"),
    "node": Packages("nodejs", "nodejs", "node"),
    "npm": Packages("npm", "nodejs", "node"),
    "chromium": Packages("chromium", None, None),
    "nginx": Packages("nginx-light", "nginx", "nginx"),
}
GROUPS = {"test": PACKAGES.keys() - {"node", "npm"}, "live": {"redis-server", "node", "npm"}}


def run(*command: object) -> bool:
    print("+", *command, flush=True)
    done = subprocess.run([str(part) for part in command], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout[-2000:], done.stderr[-2000:], sep="\n", file=sys.stderr)
    return done.returncode == 0


def with_apt(packages: list[str]) -> None:
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if not shutil.which("apt-get") or (sudo and not (shutil.which("sudo") and run(*sudo, "true"))):
        return
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    run(*apt, "update")
    run(*apt, "install", "-y", "--no-install-recommends", *packages)


def with_conda(packages: list[str]) -> None:
    if conda := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        for package in packages:
            shutil.rmtree(TOOLS / package, ignore_errors=True)
            run(conda, "create", "-y", "-q", "-p", TOOLS / package, "--override-channels", "-c", "conda-forge", package)


def with_brew(packages: list[str]) -> None:
    if shutil.which("brew"):
        run("brew", "install", *packages)


def missing(programs: Iterable[str]) -> list[str]:
    return [name for name in programs if not find_program(name)]


def install(*programs: str) -> None:
    for manager, use in (("apt", with_apt), ("conda", with_conda), ("brew", with_brew)):
        if packages := {getattr(PACKAGES[name], manager) for name in missing(programs)} - {None}:
            use(sorted(packages))
    for name in missing(programs):
        ways = [f"{package} ({manager})" for manager, package in PACKAGES[name]._asdict().items() if package]
        print(
            f"Could not install {name}, so whatever needs it will fail. Install {' or '.join(ways)}.", file=sys.stderr
        )


if __name__ == "__main__":
    install(*sorted(GROUPS[sys.argv[1]]))
