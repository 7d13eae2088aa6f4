"""Keeping the prompts that a run answers, in training or in validation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gptmesh import ownership
from gptmesh.config import Config
from gptmesh.data import Reading
from gptmesh.data.preparation import divide
from gptmesh.data.prompt_sets import as_prompt, digest_of, open_prompts, prompts_in
from gptmesh.data.readers.containers import Source
from gptmesh.data.readers.documents import DataFiles
from gptmesh.data.readers.prompts import GivenPrompt
from gptmesh.errors import InputError, option
from gptmesh.runs.prompts import Part, prompt_file, source_of, write_prompt_set
from gptmesh.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class PromptKeeper:
    """A new run `may_replace` what an earlier attempt kept. Any other must be given the same."""

    config: Config
    tokenizer: Tokenizer
    may_replace: bool

    def keep_training(self, data: Sequence[Source], has_eval_data: bool) -> None:
        """For an on-policy run, with the share that it holds out."""
        fraction = 0.0 if has_eval_data else self.config.eval_fraction
        if not self.may_replace and (has_eval_data or self._has_own_validation):
            fraction = source_of(self.config.model_path, "train").get("eval_fraction", 0.0)
        files = open_prompts(data, Reading.of(self.config), self.tokenizer, to_score=False)
        divided = [(part, as_prompt(entry)) for part, entry in divide(files, fraction)]
        self._keep("train", [x for part, x in divided if part == "train"], eval_fraction=fraction)
        if not has_eval_data:
            self._keep_held_out([x for part, x in divided if part == "eval"])
        if self.may_replace:
            files.log_notes()

    def keep_share_of(self, data: Sequence[Source], fraction: float) -> None:
        """For any other run: the very rows that preparing its data has held out."""
        reading = Reading.of(self.config, new_tokens=self.config.new_tokens, wants_all_fields=True)
        divided = divide(DataFiles(data, reading, self.tokenizer), fraction)
        self._keep_held_out([as_prompt(entry) for part, entry in divided if part == "eval"])

    def keep_validation(self, eval_data: Sequence[Source]) -> None:
        """A resumed run may be given these in place of the share that it holds out."""
        files = open_prompts(eval_data, Reading.of(self.config), self.tokenizer, to_score=True)
        prompts = list(prompts_in(files))
        if not self._has_own_validation:
            discard_prompts(self.config.model_path, "validation")
        self._keep("validation", prompts, is_own=True)
        if self.may_replace and self.config.is_on_policy:
            files.log_notes()

    @property
    def _has_own_validation(self) -> bool:
        return bool(source_of(self.config.model_path, "validation").get("is_own"))

    def _keep_held_out(self, prompts: Sequence[GivenPrompt]) -> None:
        if self.may_replace or not self._has_own_validation:
            self._keep("validation", prompts)

    def _keep(self, part: Part, prompts: Sequence[GivenPrompt], **facts: Any) -> None:
        folder, digest = self.config.model_path, digest_of(prompts)
        if self.may_replace or not (kept := source_of(folder, part)):
            write_prompt_set(folder, part, prompts, {"digest": digest, **facts})
        elif kept["digest"] != digest:
            raise InputError(
                f"{prompt_file(folder, part)}: holds other prompts than those given. To go on, "
                f"give the same, or the run folder with no {option('data')}. For other data, start "
                f"afresh with {option('new', True)}, or fine-tune this run with init_from."
            )


def discard_prompts(model_path: str, *parts: Part) -> None:
    for part in parts:
        ownership.remove(prompt_file(model_path, part), ownership.VERSIONED)
