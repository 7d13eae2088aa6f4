"""Keeping the prompts that a run answers, in training or in validation."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any

from gptmesh import ownership
from gptmesh.cluster.job import ONE_PROCESS, Job
from gptmesh.config import Config
from gptmesh.data import Reading
from gptmesh.data.preparation import discard_prepared, divide
from gptmesh.data.prompt_sets import PromptOrder, as_prompt, digest_of, open_prompts, prompts_in
from gptmesh.data.readers.containers import Source
from gptmesh.data.readers.documents import DataFiles
from gptmesh.data.readers.prompts import GivenPrompt
from gptmesh.errors import InputError, option
from gptmesh.eval.rewards import Rewards
from gptmesh.runs.folder import has_own_validation, text_folder, validation_folder
from gptmesh.runs.job import prepare_in_job
from gptmesh.runs.prompts import Part, prompt_file, read_prompt_set, source_of, write_prompt_set
from gptmesh.runs.sources import StoredModel, require_same_shape
from gptmesh.sampling.answers import Asker
from gptmesh.tokenizer import Tokenizer
from gptmesh.tokenizer.chat import with_chat_template

logger = logging.getLogger(__name__)


def sampling_tokenizer(
    config: Config, source: StoredModel | None, template: str | None
) -> Tokenizer:
    """For a run that samples its answers, whose data adds nothing to its model's tokenizer."""
    if source is None or (own := source.tokenizer) is None:
        raise InputError(
            f"{config.source}: a run that samples its answers needs a model with a tokenizer to "
            'start from. Set "init_from".'
        )
    if config.new_tokens:
        raise InputError(
            f'{config.source}: a model cannot learn "new_tokens" from its own answers. Fine-tune '
            'it on examples first, and give that run as "init_from".'
        )
    where = config.init_from or config.model_path
    require_same_shape(config, source.config, where, keys=["n_vocab"])
    return own if template is None else with_chat_template(own, template)


def open_prompt_order(
    job: Job,
    config: Config,
    tokenizer: Tokenizer,
    data: Sequence[Source],
    eval_data: Sequence[Source],
    resumes: bool,
) -> tuple[PromptOrder, Tokenizer]:
    """Also gives the tokenizer, whose samples end with a turn if the prompts are conversations."""
    folder = config.model_path
    if config.datasets:
        raise InputError(
            f'{config.source}: "datasets" hold tokens, but a run that samples its answers needs '
            f"rows with prompts. Give those with {option('data')}."
        )

    def keep(replace: bool) -> None:
        keeper = _Keeper(config, tokenizer, replace)
        if data:
            keeper.keep_training(data, bool(eval_data))
        if eval_data:
            keeper.keep_validation(eval_data)
        if data and replace:  # An earlier attempt may have had another objective.
            discard_prepared(text_folder(folder))
            discard_prepared(validation_folder(folder))

    prepare_in_job(job, keep, resumes)
    if not (prompts := read_prompt_set(folder, "train")):
        raise InputError(f"there is no data. Give rows with prompts with {option('data')}.")
    has_turns = not all(isinstance(prompt.asked, str) for prompt in prompts)
    return PromptOrder(config, prompts), with_chat_template(tokenizer) if has_turns else tokenizer


def keep_validation_prompts(
    config: Config,
    tokenizer: Tokenizer | None,
    data: Sequence[Source],
    eval_data: Sequence[Source],
    share_held_out: float,
    eval_fingerprint: str,
    replace: bool,
) -> None:
    """For a run on given answers, whose prepared tokens lack the fields that a reward may read."""
    folder = config.model_path
    if replace:
        _discard(folder, "train")
    is_given_anew = replace and (data or eval_data)
    if is_given_anew or source_of(folder, "validation").get("prepared_as") != eval_fingerprint:
        _discard(folder, "validation")  # They may be among the rows that are now trained on.
    if not (config.judges_answers and tokenizer):
        return
    keeper = _Keeper(config, tokenizer, replace, eval_fingerprint)
    if eval_data:
        keeper.keep_validation(eval_data)
    elif data and not has_own_validation(folder):
        keeper.keep_share_of(data, share_held_out)


@dataclasses.dataclass(frozen=True)
class _Keeper:
    """A new run `may_replace` what an earlier attempt kept. Any other must be given the same."""

    config: Config
    tokenizer: Tokenizer
    may_replace: bool
    prepared_as: str | None = None  # The fingerprint of the validation rows' tokens, if any.

    def keep_training(self, data: Sequence[Source], has_eval_data: bool) -> None:
        """With the share that the run holds out."""
        fraction = 0.0 if has_eval_data else self.config.eval_fraction
        if not self.may_replace and (has_eval_data or self._has_own_validation):
            fraction = source_of(self.config.model_path, "train").get("eval_fraction", 0.0)
        files = open_prompts(data, Reading.of(self.config), self.tokenizer, to_score=False)
        divided = [(part, as_prompt(entry)) for part, entry in divide(files, fraction)]
        trained = [x for part, x in divided if part == "train"]
        self._keep("train", trained, self.may_replace, eval_fraction=fraction)
        if not has_eval_data:
            self._keep_held_out([x for part, x in divided if part == "eval"])
        if self.may_replace:
            files.log_notes()

    def keep_share_of(self, data: Sequence[Source], fraction: float) -> None:
        """The very rows that preparing the data has held out."""
        reading = Reading.of(self.config, new_tokens=self.config.new_tokens, judges_answers=True)
        divided = divide(DataFiles(data, reading, self.tokenizer), fraction)
        self._keep_held_out([as_prompt(entry) for part, entry in divided if part == "eval"])

    def keep_validation(self, eval_data: Sequence[Source]) -> None:
        """A resumed run may be given these in place of the share that it holds out."""
        files = open_prompts(eval_data, Reading.of(self.config), self.tokenizer, to_score=True)
        may_replace = self.may_replace or not self._has_own_validation
        self._keep("validation", list(prompts_in(files)), may_replace, is_own=True)
        if self.may_replace and self.config.is_on_policy:
            files.log_notes()

    @property
    def _has_own_validation(self) -> bool:
        return bool(source_of(self.config.model_path, "validation").get("is_own"))

    def _keep_held_out(self, prompts: Sequence[GivenPrompt]) -> None:
        if self.may_replace or not self._has_own_validation:
            self._keep("validation", prompts, self.may_replace)

    def _keep(
        self, part: Part, given: Sequence[GivenPrompt], may_replace: bool, **facts: Any
    ) -> None:
        folder, digest = self.config.model_path, digest_of(given)
        if may_replace or not (kept := source_of(folder, part)):
            prompts = self._usable(given)
            write_prompt_set(
                folder, part, prompts, {"digest": digest, "prepared_as": self.prepared_as, **facts}
            )
        elif kept["digest"] != digest:
            raise InputError(
                f"{prompt_file(folder, part)}: holds other prompts than those given. To go on, "
                f"give the same, or the run folder with no {option('data')}. For other data, start "
                f"afresh with {option('new', True)}, or fine-tune this run with init_from."
            )

    def _usable(self, given: Sequence[GivenPrompt]) -> list[GivenPrompt]:
        """Checked before they are stored, since a resumed run cannot be given others."""
        config, ask = self.config, Asker(self.config, self.tokenizer)
        fits = list(map(ask.fits, given))
        prompts = list(itertools.compress(given, fits))
        if given and not prompts:
            ask(given[0])  # It raises.
        if config.judges_answers:
            Rewards(config, ONE_PROCESS, self.tokenizer).require_answers(prompts)
        if not all(fits):
            logger.warning(
                "%s of %s prompts, such as %s, fill the context of %s, and are left out. "
                'To keep them, give the data to a new run with a larger "n_ctx".',
                *(f"{fits.count(False):,}", f"{len(fits):,}", given[fits.index(False)].origin),
                f"{config.n_ctx:,}",
            )
        return prompts


def _discard(model_path: str, part: Part) -> None:
    ownership.remove(prompt_file(model_path, part), ownership.VERSIONED)
