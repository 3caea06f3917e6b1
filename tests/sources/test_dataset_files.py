import pytest
from huggingface_hub import constants, hf_hub_download

from snaketune.errors import UserError
from snaketune.sources.dataset_files import dataset_files
from snaketune.sources.lock import locked_dataset

TWO_CONFIGS = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: 2024
  data_files: "years/**/2024*.jsonl"
---
# A card
"""
FILES = [
    "README.md",
    "main/train-00000-of-00002.parquet",
    "main/train-00001-of-00002.parquet",
    "main/test-00000-of-00001.parquet",
    "years/2024.jsonl",
    "years/old/2024-b.jsonl",
    "years/2025.jsonl",
]


def choose(names, config=None, split="train", card=TWO_CONFIGS):
    return dataset_files(names, lambda name: card.encode(), "lab/set", config, split)


def test_the_card_decides_which_files_a_split_has():
    assert choose(FILES, "main") == FILES[1:3]
    assert choose(FILES, "main", "test") == FILES[3:4]
    assert choose(FILES, "2024") == FILES[4:6]


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        (["test.jsonl", "train.jsonl", "dataset_infos.json"], "test", ["test.jsonl"]),
        (["train.jsonl", "train.parquet"], "train", ["train.parquet"]),
        (["dev/a.csv", "train/a.csv"], "validation", ["dev/a.csv"]),
        (["problems.jsonl.gz", "latest.csv"], "train", ["problems.jsonl.gz"]),
        (
            ["data/train_sft-00000-of-00001.parquet", "data/train-00000-of-00001.parquet"],
            "train",
            ["data/train-00000-of-00001.parquet"],
        ),
    ],
)
def test_without_a_card_the_file_names_decide(names, split, expected):
    assert choose(names, split=split) == expected


@pytest.mark.parametrize(
    ("config", "split", "message"),
    [
        (None, "train", "several configurations: main, 2024"),
        ("mian", "train", "Did you mean 'main'"),
        ("main", "tset", "no split 'tset'.*Did you mean 'test'"),
    ],
)
def test_an_unclear_choice_lists_what_there_is(config, split, message):
    with pytest.raises(UserError, match=message):
        choose(FILES, config, split)


def test_a_partial_hub_cache_is_never_locked_as_the_whole_split(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    series = [f"data/train-0000{number}-of-00002.jsonl" for number in range(2)]
    for repo, names in {"lab/series": series, "lab/loose": ["a.jsonl", "b.jsonl"]}.items():
        hub.publish(repo, {name: name for name in names}, "datasets")
        hf_hub_download(repo, names[0], repo_type="dataset", cache_dir=hub.cache)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(UserError, match="only 1 of the 2 files"):
            locked_dataset("lab/series", None, None, "train")
        assert len(locked_dataset("lab/loose", None, None, "train")["files"]) == 1
    assert len(locked_dataset("lab/loose", None, None, "train")["files"]) == 2


def test_two_splits_come_from_one_commit(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = hub.publish("lab/set", {"train.jsonl": "1", "test.jsonl": "2"}, "datasets")
    locked_dataset("lab/set", None, None, "train")
    hub.publish("lab/set", {"train.jsonl": "2", "test.jsonl": "1"}, "datasets")
    test = locked_dataset("lab/set", None, None, "test")
    assert (test["commit"], list(test["files"])) == (first, ["test.jsonl"])
