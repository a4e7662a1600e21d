"""Real servers as fixtures. Every test in this folder is marked `live`.

The session's servers are shared, so a test that stops one, or cares what is in its cache, starts its own.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.live.servers import LlamaCpp, LlamaCppPython, Ollama


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.live)
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory: pytest.TempPathFactory) -> Iterator[LlamaCpp]:
    with LlamaCpp(tmp_path_factory.mktemp("llama-cpp")) as server:
        yield server


@pytest.fixture(scope="session")
def ollama_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Ollama]:
    with Ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture
def start_llama_cpp(parts) -> Callable[..., LlamaCpp]:
    """start_llama_cpp("--cache-ram", 0, slots=1) is a server of the test's own."""
    return lambda *options, **settings: parts.start(LlamaCpp(parts.folder("llama-cpp"), *options, **settings))


@pytest.fixture
def llama_cpp_python(parts) -> LlamaCppPython:
    return parts.start(LlamaCppPython(parts.folder("llama-cpp-python")))
