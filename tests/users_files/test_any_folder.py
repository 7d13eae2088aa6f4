"""Whatever lies under the names that gptmesh uses, no command loses a byte of it."""

import os
import random
import shutil
from pathlib import Path

import pytest

import gptmesh
from gptmesh.cli.main import main
from gptmesh.neo import scripts
from tests.chat_data import conversations, preferences, save_chat_model, write_rows
from tests.helpers import TEXT, contents
from tests.sizes import sized

pytestmark = pytest.mark.usefixtures("uncompiled")

CHECKPOINT = ["manifest.json", "arrays-0.bin", "tokenizer.json"]
TOKENIZER = ["tokenizer.json", "tokenizer.settings.json"]
PREPARED = ["dataset.json", "train-00000.tfrecords", "eval-00000.tfrecords", *TOKENIZER]
EXPORT = ["config.json", "model.safetensors", "README.md", "tokenizer_config.json"]
EXPORT += ["generation_config.json", "tokenizer.json", "gptmesh.json"]
STEPS = [f"step-{step}/{name}" for step in range(3) for name in CHECKPOINT]
IN_A_RUN = {
    **{"checkpoints": STEPS, "reference": STEPS, "best": [*STEPS, ".lock"]},
    "best-export": ["best.json", *(f"step-{n}/{name}" for n in range(3) for name in EXPORT)],
    "frozen-base": [".lock", *(f"weights/{name}" for name in CHECKPOINT)],
    **dict.fromkeys(["prepared-text", "prepared-validation"], (*PREPARED, "unfinished")),
    "prepared-prompts": ["train.jsonl", "validation.jsonl"],
    "evaluator": ["metrics.jsonl", "samples.jsonl", ".lock"],
    **dict.fromkeys(["events", "indexes"], ()),
    **dict.fromkeys(["config.json", "latest.json", "profile.json", "tracker-id.txt"], ()),
    **dict.fromkeys([*TOKENIZER, "metrics.jsonl", "samples.jsonl", ".lock"], ()),
    **dict.fromkeys([".gptmesh-starting", "damaged-lines.txt"], ()),
}
ELSEWHERE = [*EXPORT, *PREPARED, "unfinished", "adapter_config.json", "saved_model.pb", "variables"]
ELSEWHERE += [
    "report.html",
    "model.gguf",
    "vocab.json",
    "vocab.settings.json",
    "mine_0_1.tfrecords",
]
ELSEWHERE += [".mine_0.partial", ".gptmesh-unfinished-notes", "byte-level-bpe.tokenizer.json"]
ELSEWHERE += ["byte-level-bpe.tokenizer.settings.json", "checkpoint", "config.json.partial"]
KINDS = ["file", "folder", "link to a file", "link to a folder", "broken link"]

SHORT = "--set n_ctx=64 --set train_steps=2 --set steps_per_checkpoint=1 --set keep_checkpoints=1"
SHORT += " --set mesh_shape=all:1 --set init_from={base} --set model_path={out}"
TRAINING = {
    "chat": "train chat --data {chats} --eval-data {chats} --profile --set lora_rank=2 --set "
    f"export_on_best=hf --set sample_every=1 --set sample_tokens=1 {SHORT}",
    "dpo": f"train dpo --data {{pairs}} --set lora_rank=0 --set lora_alpha=null {SHORT}",
    "grpo": "train grpo --data {chats} --eval-data {chats} --set grpo_max_tokens=1 --set "
    f"grpo_generations=2 --set train_batch_size=2 {SHORT}",
}
OTHERS = [
    "prepare {text} --tokenizer {base} --output {out}",
    "tokenizer {text} --vocab-size 260 --output {out}/vocab.json",
    "import {base} --output {out}",
    "eval {run} --data {chats} --generate --max-tokens 1 --output {out}/report.html",
    "export {run} --format hf --output {out}",
    "export {run} --format peft --output {out}",
    "export {run} --format gguf --output {out}/model.gguf",
    "report {run} --output {out}/report.html",
    "create_tfrecords --input_dir {texts} --output_dir {out} --name mine --chunk_size 700 "
    "--encoder_path {base}",
    "train_tokenizer --base_dir {texts} --file_type txt --vocab_size 260 --output_dir {out}",
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, uncompiled):
    from gptmesh.cli.main import main

    root = tmp_path_factory.mktemp("inputs")
    (root / "texts").mkdir()
    (root / "texts/text.txt").write_text(TEXT, "utf-8")
    found = {"texts": root / "texts", "text": root / "texts/text.txt", "run": root / "chat"}
    found["base"] = save_chat_model(root / "base")
    found["chats"] = write_rows(root / "chats.jsonl", conversations(4))
    found["pairs"] = write_rows(root / "pairs.jsonl", preferences(8))
    for name, command in TRAINING.items():
        assert main([*command.format(**found, out=root / name).split(), "--set=train_steps=1"]) == 0
    gptmesh.import_model(found["base"], root / "imported")
    return found


class User:
    """Puts things into a folder, and remembers them."""

    def __init__(self, seed, root):
        self.random, self.root = random.Random(seed), root
        self.owns = {}

    def put(self, path, inside=(), kinds=KINDS):
        if os.path.lexists(path) or any(map(Path.is_symlink, path.parents)):
            return
        kind, before = self.random.choice(kinds), contents(self.root)
        target = self.root / f"elsewhere/{len(before)}" if "link" in kind else path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            return
        files = [target / name for name in ("notes.txt", *inside)] if "folder" in kind else [target]
        for file in files if kind != "broken link" else ():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.random.choice([b"", b'{"mine": 1}\n']) + self.random.randbytes(9))
        if "link" in kind:
            path.symlink_to(target)
        self.owns |= {name: x for name, x in contents(self.root).items() if name not in before}

    def lost(self):
        """--new takes what is in a run folder along to the run's new name."""
        now = contents(self.root)
        return [
            name
            for name, content in self.owns.items()
            if content not in (now.get(name), now.get(name.replace("out/", "out.old-1/", 1)))
        ]


def run(cli, capsys, command, inputs, user):
    """Gives the exit status, once it is clear that the user has lost nothing."""
    out = user.random.choice(["", "file://"]) + str(user.root / "out")
    name, *words = command.format(**inputs, out=out).split()
    if hasattr(scripts, name):
        status, errors = main(words, getattr(scripts, name)), capsys.readouterr().err
    else:
        status, _, errors = cli(name, *words)
    assert user.lost() == [], (command, out, errors)
    assert status == 0 or (status == 2 and errors.count("error: ") == 1), (command, errors)
    return status


def test_these_tests_know_every_name_in_a_run(inputs):
    known = {*IN_A_RUN, *(f"{top}/{name}" for top, names in IN_A_RUN.items() for name in names)}
    for run_name in (*TRAINING, "imported"):
        written = set(contents(inputs["run"].parent / run_name))
        assert len(written) > 4 and {x for x in written if "tfevents" not in x} <= known


@pytest.mark.parametrize("name", IN_A_RUN)
def test_no_run_begins_where_one_of_its_names_is_taken(name, inputs, tmp_path, cli, capsys):
    for number, kind in enumerate(KINDS):
        user = User(f"{name} {kind}", tmp_path / str(number))
        user.put(user.root / "out" / name, IN_A_RUN[name], [kind])
        before, command = contents(user.root), user.random.choice(list(TRAINING.values()))
        assert run(cli, capsys, command + user.random.choice(["", " --new"]), inputs, user) == 2
        assert contents(user.root) == before


@pytest.mark.parametrize("seed", sized(range(3), slow=range(3, 12), release=range(12, 90)))
def test_training_in_a_run_folder_leaves_the_users_things_there(
    seed, inputs, tmp_path, cli, capsys
):
    user, folder = User(seed, tmp_path), tmp_path / "out"
    start, command = [*TRAINING.items(), ("imported", TRAINING["dpo"])][seed % 3]
    shutil.copytree(inputs["run"].parent / start, folder)
    if start == "imported":
        command = command.replace("--set init_from={base}", "")
    for subfolder in [folder, *filter(Path.is_dir, folder.rglob("*"))]:
        user.put(subfolder / "notes")
    for top in ("checkpoints", "best", "best-export", "reference"):
        user.put(folder / top / "step-0/mine.gguf")
        user.put(folder / top / "step-1-kept", CHECKPOINT)
    # The first few are sure to train. Later ones may find a name taken, and be refused.
    for _ in range(seed // 6 % 3):
        top = user.random.choice(list(IN_A_RUN))
        user.put(folder / top)
        user.put(folder / top / user.random.choice(["step-0", "step-2"]), CHECKPOINT, KINDS[2:])
    new = " --new" * (seed % 6 > 2 and start != "imported")
    assert run(cli, capsys, command + new, inputs, user) == 0 or seed >= 6


@pytest.mark.parametrize("command", OTHERS)
@pytest.mark.parametrize("seed", sized([0], release=range(1, 10)))
def test_no_other_command_replaces_a_file(command, seed, inputs, tmp_path, cli, capsys):
    names = [*ELSEWHERE, *IN_A_RUN]
    for number in range(8):
        user = User(f"{command} {seed} {number}", tmp_path / str(number))
        if number == 0:
            user.put(user.root / "out")
        for name in user.random.sample(names, [0, 1, 2, 4, 8, 16, 32, len(names)][number]):
            user.put(user.root / "out" / name, IN_A_RUN.get(name, ()))
        before = contents(user.root)
        assert run(cli, capsys, command, inputs, user) == 0 or contents(user.root) == before


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_separate_evaluator_keeps_to_its_own_files(kind, inputs, tmp_path, cli, capsys):
    user, folder = User(kind, tmp_path), shutil.copytree(inputs["run"], tmp_path / "out")
    user.put(folder / "evaluator" / user.random.choice(["metrics.jsonl", ".lock"]), kinds=[kind])
    assert run(cli, capsys, "eval {out} --watch", inputs, user) == 2
