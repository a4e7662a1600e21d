"""Ollama's own command, pointed at the proxy."""

import os
import subprocess

from tests.live import provision


def test_run_list_show_and_ps_work_and_only_run_is_billed(ollama_server, start_proxy, tmp_path):
    proxy = start_proxy({"upstreams": [ollama_server.entry()]})

    def ollama(*arguments, url=proxy.url):
        env = os.environ | {"HOME": str(tmp_path), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
        done = subprocess.run(
            [provision.ollama(), *arguments], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert ollama("run", "smol", "Say hello, in three words.").strip()
    assert "smol:latest" in ollama("list")
    assert "smol:latest" in ollama("ps")
    assert ollama("show", "smol") == ollama("show", "smol", url=ollama_server.url)
    assert ollama("--version") == ollama("--version", url=ollama_server.url)

    [record] = proxy.records(at_least=1)
    assert (record["endpoint"], record["status"], record["prompt_source"]) == ("/api/generate", 200, "upstream")
    assert record["completion_tokens"] > 0
