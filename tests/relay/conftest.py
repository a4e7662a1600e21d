import pytest

from tests.support.rig import rigged


@pytest.fixture(scope="session")
def counted_by_smol(smol_tokenizer_folder):
    return {"models": {"smol": {"tokenizer": smol_tokenizer_folder}}}


@pytest.fixture(scope="session")
def rig(tmp_path_factory, counted_by_smol):
    with rigged(tmp_path_factory.mktemp("rig"), counted_by_smol) as started:
        yield started
