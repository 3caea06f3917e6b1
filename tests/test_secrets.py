"""A secret in a config is refused, without being shown, before anything is written."""

import pytest
from workflow.work_folder import TINY, WorkFolder

from snaketune.config.origins import read_yaml
from snaketune.config.runs import load_runs
from snaketune.errors import UserError

HUSH = "hunter2"


def environment(**variables):
    return {"cluster": {"environment": variables}}


def setup(line):
    return {"cluster": {"stages": {"train": {"setup": ["module load cuda", line]}}}}


def served(*words):
    return {"eval": {"sets": ["gsm8k"], "backend": "server", "server": {"extra_args": list(words)}}}


def image(**args):
    return {"cluster": {"runtime": "enroot", "image": {"source": "cuda", "args": args}}}


@pytest.mark.parametrize(
    "changes",
    [
        environment(HF_TOKEN=HUSH),
        environment(AWS_SECRET_ACCESS_KEY=HUSH),
        *(environment(**{name: HUSH}) for name in ("PGPASSWORD", "MYSQL_PWD", "SECRET_KEY_BASE")),
        *(environment(DB_PASSWORD=start + HUSH) for start in ("1-", "$", "/" + "x" * 32)),
        setup(f"echo {HUSH} | docker login --password-stdin"),
        setup(f"aws configure set aws_secret_access_key {HUSH}"),
        environment(HUB=f"hf_{HUSH * 4}"),
        environment(SITE=f"X{HUSH * 4}"),
        environment(https_proxy=f"http://me:{HUSH}@proxy:3128"),
        setup(f"pip config set global.index-url https://me:{HUSH}@mirror/simple"),
        setup(f"git clone https://{HUSH * 3}@host/repo"),
        setup(f"export WANDB_API_KEY='{HUSH}'"),
        setup(f"hf auth login --token {HUSH}"),
        setup(f"curl -H 'Authorization: Bearer {HUSH}' https://host"),
        setup(f"curl -u me:{HUSH} https://host"),
        setup(f"wget https://host/file?access_token={HUSH}"),
        {"cluster": {"sbatch_flags": f"--export=ALL,HF_TOKEN={HUSH}"}},
        image(GITHUB_TOKEN=HUSH),
        image(TORCH_INDEX_URL=f"https://me:{HUSH}@mirror/whl"),
        served("--api-key", HUSH),
        served(f"--hf-token={HUSH}"),
        {"sweep": {"values": {"eval.server.extra_args": [["--api-key", HUSH]]}}},
        {"model": {"source": f"https://me:{HUSH}@host/model"}},
    ],
)
def test_a_secret_is_refused_with_the_safe_way_and_not_shown(changes):
    with pytest.raises(UserError, match=r"seems to hold a secret.*(Export|export)") as refusal:
        load_runs(read_yaml(TINY)[0] | changes)
    assert HUSH not in str(refusal.value)


@pytest.mark.parametrize(
    "changes",
    [
        environment(TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_IMPLICIT_TOKEN="1"),
        environment(HF_TOKEN_PATH="token", GOOGLE_APPLICATION_CREDENTIALS="/keys/mine.json"),
        environment(NCCL_IB_PKEY="0x7fff", HF_TOKEN=None, https_proxy="http://proxy:3128"),
        setup('export HF_TOKEN="$(cat ~/.hf-token)"'),
        setup("git clone https://me:$GIT_TOKEN@host/repo; git clone ssh://git@host/repo"),
        setup('curl -H "Authorization: Bearer $KEY" https://host/a@b'),
        image(NCCL_COMMIT="0123456789abcdef0123456789abcdef01234567"),
        served("--max-num-batched-tokens", "8192", "--tokenizer-mode", "auto"),
        {"data": {"train": "a", "system": "Password=nothing, as in db://user:password@host"}},
        environment(WANDB_NAME="Qwen3Base8BLoraRank16Run2", TORCH_CACHE_KEY="v2"),
        setup("git clone https://alice@host/repo; cat ~/.pw | docker login --password-stdin host"),
    ],
)
def test_what_only_resembles_one_is_accepted(changes):
    assert load_runs(read_yaml(TINY)[0] | changes).configs


def test_the_workflow_writes_and_prints_none_of_it(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(f"{TINY.read_text()}cluster:\n  environment:\n    HF_TOKEN: {HUSH}\n")
    work = WorkFolder(tmp_path / "work", config)
    status, output = work.attempt("all")
    assert status == 1 and "'cluster.environment.HF_TOKEN' seems" in output
    written = [path.read_text() for path in work.path.rglob("*") if path.is_file()]
    assert not any(HUSH in text for text in [output, *written])
