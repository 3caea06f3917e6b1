import pytest
from store.toy import Toy


@pytest.fixture
def toy(tmp_path, no_slurm):
    return Toy(tmp_path)


@pytest.fixture
def built(toy):
    assert toy.invoke() == ["cast", "train", "generate", "merge"]
    return toy
