import pytest
import torch

from snaketune.builtin.word_problems import write_word_problems
from snaketune.config.eval_set import EvalSet
from snaketune.data.chat import ChatFormat
from snaketune.data.tokenizer import Tokenizer


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Tiny models only wait for more. Generation sets the count too, so it is put back."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.fixture(scope="session")
def problems(tiny_deepseek, tmp_path_factory):
    """The problems step's output for six word problems, under the tiny DeepSeek's template."""
    # Imported here, so that the decoding tests run on a GPU machine without math-verify.
    from snaketune.evaluate.problems import build_problems

    folder = tmp_path_factory.mktemp("problems")
    write_word_problems(folder, "test")
    chat = ChatFormat(Tokenizer(tiny_deepseek))
    build_problems(chat, folder / "test.jsonl", EvalSet(source="any", limit=6)).write(folder)
    return folder
