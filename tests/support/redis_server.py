"""A real redis-server."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from tests.support.ports import free_port, is_listening
from tests.support.process import Process
from tests.support.programs import program


class RedisServer(Process):
    """It saves nothing, so it comes back empty, unless `args` say otherwise ("--appendonly", "yes").

    `args` come last and so override the defaults. `config` is the text of a config file, which a Sentinel needs:
    RedisServer(folder, "--sentinel", config="sentinel monitor ..."). A Cluster node needs a "--cluster-port".
    """

    def __init__(self, folder: Path, *args: object, port: int | None = None, config: str = "") -> None:
        super().__init__(folder / "redis.log")
        self.folder = folder
        self.args: Sequence[object] = args
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        (folder / "redis.conf").write_text(f'save ""\n{config}\n')

    def start(self) -> Self:
        place = ["--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder]
        self.spawn([program("redis-server"), self.folder / "redis.conf", *place, *self.args])
        self.wait_until(lambda: is_listening(self.port))
        return self

    def command(self, *command: object, **connection: Any) -> Any:
        """Runs one command on a new connection. Keywords go to redis.Redis (password=...)."""
        import redis

        with redis.Redis("127.0.0.1", self.port, decode_responses=True, **connection) as client:
            return client.execute_command(*command)
