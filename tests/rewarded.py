"""A tiny model, prompts and a reward, for runs that train on their own answers."""

import json
from pathlib import Path

import gptmesh
from tests.chat_data import save_chat_tokenizer, turn
from tests.families.checks import their_model

END = 258  # <|im_end|>
QUESTIONS = ["Why?", "Why not?", "Who is there?", "Café?", "Who is it?", "How so?", "1 + 1", "Hm"]
KEYS = {
    **{"objective": "grpo", "rewards": "thirds", "grpo_generations": 4, "grpo_max_tokens": 12},
    **{"n_ctx": 64, "train_batch_size": 12, "predict_batch_size": 5, "train_steps": 3},
    **{"lr": 0.003, "epsilon": 1e-6, "warmup_steps": 0, "lr_decay": "none", "log_every": 1},
    **{"eval_fraction": 0, "mesh_shape": "all:1"},
}


def save_policy(folder, family="llama", seed=0, **settings):
    """A bias in every token's embedding makes the end likely, so that answers differ in length."""
    shape = {"max_position_embeddings": 64, "eos_token_id": END, "vocab_size": END + 1}
    model = their_model(family, seed, **shape | {"tie_word_embeddings": False} | settings)
    model.get_input_embeddings().weight.data[:, 0] += 20
    model.get_output_embeddings().weight.data[END, 0] += 0.6
    model.save_pretrained(folder)
    return save_chat_tokenizer(Path(folder))


def prompt_rows():
    return [{"prompt": [turn("user", text)], "number": i} for i, text in enumerate(QUESTIONS)]


def thirds(completion_ids, number, **_):
    """The share of ids in one third. One prompt's answers all tie, and some are not scored."""
    return [
        1.0 if row == 5 else None if sum(ids) % 5 == 0 else sum(x % 3 == 1 for x in ids) / len(ids)
        for ids, row in zip(completion_ids, number, strict=True)
    ]


def register_thirds(record=None):
    """With `record`, each call adds its arguments to that file as a line."""

    def recorded(**columns):
        if record:
            with open(record, "a") as file:
                file.write(json.dumps(columns) + "\n")
        return thirds(**columns)

    gptmesh.register_reward("thirds", recorded)


def calls(record):
    return [json.loads(line) for line in Path(record).read_text().splitlines()]


def train_on_rewards(policy, folder, hooks=(), **keys):
    """Gives the reward's calls, which it also records beside the run."""
    register_thirds(record := f"{folder}.calls")
    own = KEYS | {"init_from": str(policy), "model_path": str(folder)} | keys
    gptmesh.train(own, prompt_rows(), hooks=hooks)
    return calls(record) if Path(record).exists() else []
