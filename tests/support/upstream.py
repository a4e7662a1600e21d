"""The generating upstream (generator.py), on a thread of the test's process or as a process of its own."""

import asyncio
import json
import sys
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

from tests.support.generator import Behaviour, Generator, Seen, Truth
from tests.support.http import fetch
from tests.support.ports import free_port, is_listening
from tests.support.process import ROOT, Process

MAIN = "from tests.support.generator import main; main()"


class BaseUpstream:
    def __init__(self, **behaviour: Any) -> None:
        self.behaviour = Behaviour(**behaviour)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def entry(self, name: str = "gpu", **settings: Any) -> dict[str, Any]:
        """Its entry for a config's `upstreams`."""
        return {"name": name, "url": self.url, **settings}

    def behave(self, **changes: Any) -> None:
        """Changes the Behaviour of requests that arrive from now on."""
        self.behaviour = replace(self.behaviour, **changes)
        assert fetch(f"{self.url}/_control/behaviour", changes).status == 200

    def truth(self) -> Truth:
        """A copy of what it has seen and generated since it last started."""
        told = fetch(f"{self.url}/_control/truth").json()
        return Truth([Seen(**seen) for seen in told["requests"]], told["paths"])


class Upstream(BaseUpstream):
    """Starts at once, and goes on answering while the test blocks. Keywords are Behaviour's."""

    _thread: threading.Thread | None = None

    def start(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="upstream", daemon=True)
        self._thread.start()
        self._runner = self._call(Generator(self.behaviour).listen(self.port))
        return self

    def kill(self) -> None:
        """Breaks every connection and stops listening. start() brings it back on the same port."""
        if self._thread is not None:
            self._call(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._thread = None

    def _call(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()


class UpstreamProcess(BaseUpstream, Process):
    """For load, since it does not share the test's interpreter, and for freeze() and a real kill -9."""

    def __init__(self, folder: Path, **behaviour: Any) -> None:
        BaseUpstream.__init__(self, **behaviour)
        Process.__init__(self, folder / "upstream.log")

    def start(self) -> Self:
        self.spawn([sys.executable, "-c", MAIN, self.port, json.dumps(asdict(self.behaviour))], cwd=ROOT)
        self.wait_until(lambda: is_listening(self.port))
        return self
