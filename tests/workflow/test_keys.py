"""A step's key covers what the step reads, and only that."""

import ctypes
import os
import struct
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from data.chat_models import CHATML
from json_lines import write_rows
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from workflow.in_process import sums

from snaketune.store import runner
from snaketune.store.local import visible_files
from snaketune.store.product import Product
from snaketune.store.step import Local

IN_OPEN, IN_ISDIR = 0x20, 0x40000000


@contextmanager
def recording_opens(roots, opened):
    """The kernel's own record, since safetensors and tokenizers open files outside Python."""
    libc = ctypes.CDLL(None)
    queue = libc.inotify_init1(os.O_NONBLOCK)
    folders = [Path(folder) for root in roots for folder, _, _ in os.walk(root)]
    watches = {libc.inotify_add_watch(queue, bytes(each), IN_OPEN): each for each in folders}
    assert queue >= 0 and -1 not in watches
    try:
        yield
        with suppress(BlockingIOError):
            while events := os.read(queue, 1 << 20):
                while events:
                    watch, mask, _, size = struct.unpack_from("iIII", events)
                    name, events = events[16 : 16 + size].rstrip(b"\0"), events[16 + size :]
                    if not mask & IN_ISDIR:
                        opened.add(watches[watch] / name.decode())
    finally:
        os.close(queue)


def files_in_key(plan, step):
    for source in step.inputs.values():
        if isinstance(source, Local):
            root, names = Path(source.path), source.files
        else:
            root, names = Product(plan.store, source.product).output / source.read, None
        yield from [root] if root.is_file() else (root / n for n in names or visible_files(root))


def opened_outside_the_key(project, **changes):
    """By step, of the user's files and other steps' outputs."""
    outside = {}

    @contextmanager
    def around(plan, step):
        others = [Product(plan.store, name).output for name in plan.steps if name != step.product]
        opened = set()
        with recording_opens([project.model, project.folder / "data", *others], opened):
            yield
        outside.setdefault(step.name, set()).update(opened - set(files_in_key(plan, step)))

    project.around = around
    project.run("all", "export", **changes)
    return outside


def write_data_folder(folder):
    folder.mkdir()
    write_rows(folder / "Train.jsonl", sums(range(10)))
    write_rows(folder / "validation.jsonl", sums(range(10, 12)))
    write_rows(folder / "Test.jsonl", sums(range(20, 26)))
    (folder / "README.md").write_text("Sums")
    return {"data": {"train": "data", "validation": "data"}, "eval": {"sets": {"exam": "data"}}}


def save_adapter_beside(project):
    adapted = get_peft_model(project.base, LoraConfig(init_lora_weights=False, lora_alpha=64))
    adapted.save_pretrained(project.model)


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_no_stage_opens_a_file_that_is_not_in_its_key(project, tiny_deepseek):
    changes = write_data_folder(project.folder / "data")
    save_adapter_beside(project)
    for name in (
        "LICENSE",
        "notes.txt",
        "trainer_state.json",
        "additional_chat_templates/default.jinja",
    ):
        (project.model / name).parent.mkdir(exist_ok=True)
        (project.model / name).write_text(CHATML)
    changes["eval"] |= {"checkpoints": [1], "examples": 1}
    changes["merge"] = {"checkpoint": "best"}
    outside = opened_outside_the_key(project, **changes)
    project.model = tiny_deepseek
    fp8 = {"model": {"source": str(tiny_deepseek)}, "train": {"frozen_weights": "bf16"}}
    outside |= {f"fp8 {k}": v for k, v in opened_outside_the_key(project, **changes, **fp8).items()}
    assert {"fp8 cast", "prepare", "train", "export", "validate.base", "card"} <= outside.keys()
    assert {"examples", "generate.tuned.examples", "best", "code"} <= outside.keys()
    assert {name: files for name, files in outside.items() if files} == {}


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_a_stage_that_is_shown_a_whole_folder_is_caught(project, monkeypatch):
    monkeypatch.setattr(runner, "make_view", lambda source, store: Path(source.path))
    outside = opened_outside_the_key(project, **write_data_folder(project.folder / "data"))
    assert project.folder / "data/Test.jsonl" in outside["prepare"]


def test_a_folder_gives_each_stage_its_split_and_its_readme_reruns_nothing(project):
    changes = write_data_folder(project.folder / "data")
    project.run(**changes)
    metrics = project.metrics()
    assert [metrics["data"][split]["samples"] for split in ("train", "validation")] == [10, 2]
    assert metrics["sets"]["exam"]["problems"] == 6
    (project.folder / "data/README.md").write_text("Sums, described better")
    assert project.run(**changes) == set()


def test_a_single_file_beside_an_index_is_the_model(project):
    (project.model / "model.safetensors").unlink()
    project.base.save_pretrained(project.model, max_shard_size="20KB")
    project.run("train")
    weights = project.base.state_dict()
    for scale in (2, 3):
        changed = weights | {"model.norm.weight": scale * torch.ones(32)}
        save_file(changed, project.model / "model.safetensors", {"format": "pt"})
        assert "train" in project.run("train")


def test_an_additional_chat_template_makes_the_samples_again(project):
    template = project.model / "additional_chat_templates/default.jinja"
    template.parent.mkdir()
    for text in (CHATML, f"Hello{CHATML}"):
        template.write_text(text)
        assert "prepare" in project.run("prepare")
    assert len({path.read_bytes() for path in project.folder.glob("store/*/*/train/tok*")}) == 2


def test_an_adapter_beside_the_weights_is_used_by_no_stage(project):
    save_adapter_beside(project)
    project.run(train={"lr": 1e-12})
    assert len(project.replies()) == 1


def test_a_corrected_gold_answer_is_graded_again_and_generates_nothing(project):
    project.run()
    write_rows(
        project.folder / "exam.jsonl", [row | {"answer": "7"} for row in sums(range(20, 24))]
    )
    kinds = {name.partition(".")[0] for name in project.run()}
    assert kinds == {"problems", "overlap", "grade", "compare", "report"}


def test_a_damaged_shard_of_a_result_does_not_reach_another_run(project):
    project.run()
    (shard,) = project.results().glob("merged/*.safetensors")
    sound = shard.read_bytes()
    shard.chmod(0o644)
    with shard.open("r+b") as file:
        file.seek(len(sound) // 2)
        file.write(bytes(len(sound) // 4))
    assert project.run(name="other") == {"merge", "report", "card"}
    assert (project.results("other") / "merged" / shard.name).read_bytes() == sound
