"""`gptmesh eval`, and the model that offers it to a program."""

import contextlib
import itertools
import json
import logging
import numbers
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from gptmesh import arguments
from gptmesh.cluster.job import Job
from gptmesh.data import Reading, Recipe, open_corpus, prepare
from gptmesh.data.encoding import encode_examples
from gptmesh.data.prompt_sets import open_prompts, prompts_in
from gptmesh.data.readers.containers import Source
from gptmesh.data.readers.documents import DataFiles
from gptmesh.errors import InputError, option, require_type
from gptmesh.eval.documents import score_examples
from gptmesh.eval.lambada import read_lambada, score_lambada
from gptmesh.evaluator.answers import Judge
from gptmesh.evaluator.validation import Validation, score_validation_sets
from gptmesh.language_model import LanguageModel
from gptmesh.objectives import objective_of
from gptmesh.publishing import publishing_file
from gptmesh.runs.prompts import read_prompt_set
from gptmesh.runs.sources import StoredModel
from gptmesh.tokenizer.new_tokens import missing_markers
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

_SCORED = {
    "text": "all of the text, with no chat template",
    "completions": "the completions alone, each joined to its prompt with no chat template",
    "conversations": "the assistant's turns alone, under the chat template",
}


class LoadedModel(LanguageModel):
    """Made by `gptmesh.load`."""

    overridden: frozenset[str]
    step: int
    is_run: bool

    @classmethod
    def of(cls, stored: StoredModel, job: Job) -> "LoadedModel":
        model = super().of(stored, job)
        assert isinstance(model, LoadedModel)
        model.overridden, model.step = stored.overridden, stored.snapshot.step
        model.is_run = stored.step is not None
        return model

    def evaluate(
        self,
        data: arguments.Data,
        generate: bool = False,
        *,
        limit: int | None = None,
        output: arguments.Path | None = None,
    ) -> dict[str, float]:
        """The metrics of `gptmesh eval --data`, on files or rows.

        With `generate` it answers each row's prompt, and `output` is a new file for the answers.
        """
        sources, generate = arguments.sources("data", data), arguments.switch("generate", generate)
        if not sources:
            raise InputError("`data` is empty. Give it a row or a file.")
        require_type("limit", limit, numbers.Integral | None, "a whole number")
        if limit is not None and limit < 1:
            raise InputError(f"`limit` is {limit}. Give a number above 0, or None for all.")
        if output is not None and not generate:
            raise InputError("`output` is for answers. Add generate=True.")
        path = None if output is None else arguments.path("output", output)
        return self.measure(sources, None, limit, generate, path)

    @waiting("Evaluating")
    def measure(
        self,
        data: Sequence[Source],
        lambada: str | None,
        limit: int | None,
        generate: bool,
        output: str | None,
    ) -> dict[str, float]:
        """On `data` and `lambada` or, with neither, on the run's validation sets and tasks."""
        metrics: dict[str, float] = {"step": self.step}
        limit = limit and min(limit, 2**31)
        passages = read_lambada(lambada, self.tokenizer, limit) if lambada else []
        if generate:
            metrics |= self._judge(data, limit, output)
        elif data:
            metrics |= self._score_files(data, limit)
        elif not lambada:
            validation = Validation.of_run(self, limit)
            if not limit:
                validation.note_if_partial()
            metrics |= validation()
            if validation.has_examples and "answers" not in metrics:
                _point_to_generate(f"{option('data', 'FILE')} with {option('generate', True)}")
        if lambada:
            metrics |= score_lambada(self.scorer, passages)
        for key in ("rewards", "eval_max_tokens") if "answers" not in metrics else ():
            if key in self.overridden and getattr(self.config, key):
                logger.warning('"%s" has no effect without %s.', key, option("generate", True))
        return metrics

    @property
    def _reading(self) -> Reading:
        return Reading.of(self.config, needs_columns="columns" in self.overridden)

    def _judge(
        self, data: Sequence[Source], limit: int | None, output: str | None
    ) -> dict[str, float]:
        files = open_prompts(data, self._reading, self.tokenizer, to_score=True) if data else None
        if files:
            prompts = list(itertools.islice(prompts_in(files), limit))
        else:
            kept = read_prompt_set(self.config.model_path, "validation") if self.is_run else []
            if not (prompts := kept[:limit]):
                raise InputError(
                    f"{self.config.source}: keeps no validation prompts to answer. "
                    f"Give rows with {option('data', 'FILE')}."
                )
        judge = Judge(self, prompts)
        with contextlib.ExitStack() as stack:
            file = None
            if output is not None and self.job.is_chief:
                draft = stack.enter_context(publishing_file(output))
                file = stack.enter_context(open(draft, "w", encoding="utf-8"))
            if files:
                files.log_notes()
            if not (judge.has_expected or self.config.rewards.to_json()):
                logger.warning(
                    "No row has an answer to compare with. Name its field, as in %s.",
                    option("columns", "completion=FIELD"),
                )
            metrics = judge()
            if file:
                file.writelines(json.dumps(line) + "\n" for line in judge.lines())
        return metrics

    def _score_files(self, data: Sequence[Source], limit: int | None) -> dict[str, float]:
        """Scores the tokens that training on the same files would train."""
        reading = self._reading
        files = DataFiles(data, reading, self.tokenizer, to_score=True)
        entries: Iterator[Any] = files.entries()
        first = next(entries)
        if first.shape == "preferences":
            if objective_of(self.config).data_shape != first.shape:
                raise InputError(
                    f"{first.origin}: holds a preference, which only a run that was trained on "
                    "preferences can score. Evaluate such a run, or give conversations or text."
                )
            # As a validation set, since the two sides of a pair must share a row.
            with tempfile.TemporaryDirectory() as folder:
                prepare(data, folder, self.tokenizer, recipe=Recipe(reading, to_score=True))
                config = self.config.replace(datasets=[folder])
                corpus = open_corpus(config, None, eval_only=True, validation_folder=folder)
                corpus.log_notes(tokenizer=None)
                return score_validation_sets(self, corpus, limit)
        entries = itertools.islice(itertools.chain([first], entries), limit)
        if first.shape == "text":
            metrics = self.score("".join(entry.whole()) for entry in entries)
        else:
            encoded = encode_examples((("", entry) for entry in entries), self.tokenizer, reading)
            examples = (tokens for *_, records in encoded for tokens in records)
            metrics = score_examples(self.scorer, self.tokenizer, examples)
        files.log_notes()
        logger.info("Scored %s.", _SCORED[first.shape])
        if first.shape != "text":
            _point_to_generate(option("generate", True))
        if first.shape == "conversations" and (markers := missing_markers(self.tokenizer)):
            logger.warning(
                "The model has no token %s, so its spelling was scored. To compare with a "
                "fine-tune, which has one, go by that run's validation at step 0.",
                markers[0],
            )
        return metrics


def _point_to_generate(how: str) -> None:
    logger.info("Token accuracy is not the share of right answers. For that, use %s.", how)
