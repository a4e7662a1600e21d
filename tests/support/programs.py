"""Where the programs that tests need are. A missing one is a failure, never a skip."""

import os
import shutil
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".cache" / "tools"


def find_program(name: str) -> str | None:
    """Looks on PATH, then where `make test` and the system's packages put programs."""
    folders = [
        os.environ.get("PATH", ""),
        *sorted(TOOLS.glob("*/bin")),
        *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
        *sorted(Path("/opt/homebrew/opt").glob("postgresql*/bin"), reverse=True),
        *sorted(Path("/usr/local/opt").glob("postgresql*/bin"), reverse=True),
        "/usr/sbin",
    ]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def program(name: str) -> str:
    if found := find_program(name):
        return found
    raise RuntimeError(f"{name} is not installed; `make test` installs it")
