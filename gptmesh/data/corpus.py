"""The batches of a run: its data sets, cut into rows, mixed and padded."""

import dataclasses
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gptmesh.config import Config, DatasetRef
from gptmesh.data.datasets import Dataset, Vocabulary, find_dataset, find_datasets
from gptmesh.data.encoding import template_digest
from gptmesh.data.manifest import RecordFile
from gptmesh.data.masking import Masking
from gptmesh.data.record_index import Caches, RecordSet
from gptmesh.data.records import Tokens, unmark
from gptmesh.data.rows import (
    ExampleRow,
    ExampleRows,
    Examples,
    Rows,
    Stored,
    TokenStream,
    rows_for_mode,
)
from gptmesh.data.shuffle import Mixture, by_weight, file_after_file, in_rotation, mix
from gptmesh.errors import InputError, option, require_known_version
from gptmesh.objectives import objective_of
from gptmesh.tokenizer.chat import with_chat_template
from gptmesh.tokenizer.loading import load_tokenizer
from gptmesh.tokenizer.tokenizer import Tokenizer
from gptmesh.waiting import waiting

_log = logging.getLogger(__name__)

_DATA_ORDER = 3  # The version of the rules that cut data into rows. Checkpoints record it.
_SHOWN_CHARACTERS = 600  # Of each trained or untrained stretch of the example that is shown.


class Batch(NamedTuple):
    tokens: Tokens  # [rows, n_ctx]
    # [rows, n_ctx]: the next token or, in masked-token training, the original of a chosen one.
    # It is -1 where none is scored.
    labels: Tokens

    @property
    def features(self) -> dict[str, Tokens]:
        return {"tokens": self.tokens}


class PackedBatch(NamedTuple):
    """The batch of a corpus that has examples."""

    tokens: Tokens
    labels: Tokens
    # [rows, n_ctx]: 0 begins an example, and the padding after the last. In a row of text, ~p
    # begins a document at position p, if documents are masked.
    positions: Tokens

    @property
    def features(self) -> dict[str, Tokens]:
        return {"tokens": self.tokens, "positions": self.positions}


class _OpenPart(NamedTuple):
    dataset: Dataset
    ref: DatasetRef
    records: RecordSet
    rows: Rows


@waiting("Opening and indexing the records")
def open_corpus(
    config: Config, caches: Caches, eval_only: bool = False, validation_folder: str | None = None
) -> "Corpus":
    """Opens and checks `config.datasets`. Seek indexes are kept in the folders of `caches`.

    The training part of the prepared `validation_folder` validates in place of their own.
    """
    if not config.datasets:
        raise InputError(f'there is no data. Give text with {option("data")}, or set "datasets".')
    datasets = find_datasets(config, need_train=not eval_only)
    refs = _as_stored(config.datasets) if config.reads_in_order else config.datasets
    n_trained = len(datasets)
    if validation_folder:
        own = find_dataset(validation_folder, None, need_train=True)
        datasets = [dataclasses.replace(dataset, eval_files=()) for dataset in datasets]
        datasets.append(dataclasses.replace(own, eval_files=own.train_files))
        refs += (DatasetRef(validation_folder),)
    if not config.pack_examples:
        refs = tuple(dataclasses.replace(ref, mode=ref.mode or "slices") for ref in refs)
    vocabulary = Vocabulary(datasets, config.n_vocab, config.eos_id)

    def open_part(number: int, files: Sequence[RecordFile]) -> _OpenPart:
        dataset, ref, seed = datasets[number], refs[number], mix(config.seed, number)
        if not files:
            raise InputError(f'{dataset.origin}: has no training records. Give it a "path".')
        _require_fitting_shape(dataset, ref, config)
        records = RecordSet(files, vocabulary.n_vocab, vocabulary.eos_id, caches)
        if not (stored := _stored_examples(dataset, records, config)):
            _require_fitting_mode(dataset, ref, records, config)
            rows = rows_for_mode(records, dataset, ref, config.n_ctx, seed)
            return _OpenPart(dataset, ref, records, rows)
        examples = Examples(stored, 2 if dataset.shape == "preferences" else 1, config.n_ctx)
        if not len(examples.sizes):
            raise InputError(f"{dataset.origin}: {examples.note_on_cuts()}")
        # In a mixture, an epoch does not end with a batch.
        batch_size = config.train_batch_size if n_trained == 1 else 1
        pack = ref.mode != "slices" and not config.mlm_training
        planned = ExampleRows(examples, config.n_ctx, seed, batch_size, pack, config.reads_in_order)
        return _OpenPart(dataset, ref, records, planned)

    train = [] if eval_only else [open_part(i, datasets[i].train_files) for i in range(n_trained)]
    _require_one_batch(train, config)
    validation: dict[str, _OpenPart] = {}
    for number, dataset in enumerate(datasets):
        if dataset.eval_files:
            if not (part := open_part(number, dataset.eval_files)).records.n_tokens:
                raise InputError(f'{dataset.origin}: "eval_path" holds 0 tokens. Fill or drop it.')
            names = (f"{dataset.name}_{i}" if i > 1 else dataset.name for i in itertools.count(1))
            validation[next(name for name in names if name not in validation)] = part
    return Corpus(config, vocabulary, train, validation)


class Corpus:
    """Made by `open_corpus`."""

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        train: Sequence[_OpenPart],
        validation: dict[str, _OpenPart],
    ) -> None:
        self._config, self._vocabulary = config, vocabulary
        self._train, self._validation = train, validation
        parts = [*train, *validation.values()]
        has_examples = [isinstance(part.rows, ExampleRows) for part in parts]
        self._is_packed = any(has_examples) and not config.mlm_training
        self.has_text = not all(has_examples)
        self._template_users = [p.dataset for p in parts if "chat_template" in p.dataset.source]
        self.uses_template = bool(self._template_users)
        self._marked_bos = [~p.dataset.bos_id for p in parts if p.dataset.bos_id is not None]
        self._mixture = _mixture(config, train)
        self._masking = Masking(config, vocabulary.n_data_ids) if config.mlm_training else None
        self.n_vocab = max(vocabulary.n_vocab, self._masking.n_vocab if self._masking else 0)
        self.eos_id = vocabulary.eos_id
        self.eval_sets = list(validation)
        self.eval_shapes = {part.dataset.shape for part in validation.values()}
        self.n_train_tokens = sum(part.records.n_tokens for part in train)
        self.fingerprint = _fingerprint(self.eos_id, train)
        self.eval_fingerprint = _fingerprint(self.eos_id, list(validation.values()))
        self.memory = {"data": self.fingerprint, "data_order": _DATA_ORDER}  # For each checkpoint.
        # GPT-Neo's padding id may lie outside the vocabulary, where it has no embedding.
        padding = self.n_vocab if config.padding_id is None else config.padding_id
        self._padding = padding if padding < self.n_vocab else self.eos_id

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Loaded on first use. None if the data names no tokenizer."""
        return self._vocabulary.tokenizer

    def check_data_order(self, memory: Mapping[str, Any]) -> None:
        """For a run that resumes from a checkpoint with this memory."""
        # Order 1 recorded only the data's fingerprint. An imported model has recorded neither.
        order = memory.get("data_order", 1 if "data" in memory else _DATA_ORDER)
        require_known_version("the run's data order", order, _DATA_ORDER)
        has_examples = any(isinstance(part.rows, ExampleRows) for part in self._train)
        has_slices = any(part.ref.mode == "slices" for part in self._train)
        # Order 2 changed `slices` and examples, and order 3 packs them under linear attention.
        if (order < 2 and (has_examples or has_slices)) or (
            order < 3 and has_examples and "linear" in self._config.layer_attention
        ):
            _log.warning(
                "This run began under data order %d, and goes on under order %d, which makes other "
                "rows of its data. Some of it may repeat or be skipped.",
                *(order, _DATA_ORDER),
            )

    def steps_for(self, epochs: float) -> int:
        """An epoch of a mixture has as many rows as its data sets have together."""
        n_rows = sum(part.rows.n_rows for part in self._train)
        return math.ceil(round(epochs * n_rows / self._config.train_batch_size, 9))

    def with_own_template(self, tokenizer: Tokenizer) -> Tokenizer:
        """The model's tokenizer, with the chat template that the data was prepared under."""
        for dataset in self._template_users:
            if not tokenizer.has_chat_template:
                stored = load_tokenizer(str(dataset.tokenizer)).chat_template
                tokenizer = with_chat_template(tokenizer, stored)
            if template_digest(tokenizer) != dataset.source["chat_template"]:
                raise InputError(
                    f"{dataset.origin}: was prepared under another chat template than the model's. "
                    'Prepare it again, or set "chat_template" to the file that was used.'
                )
        return with_chat_template(tokenizer) if self._template_users else tokenizer

    def require_variables(self, variables: dict[str, Any]) -> None:
        """The data must have been prepared with the template variables that the run will use."""
        for dataset in self._template_users:
            if (own := dataset.source.get("chat_template_kwargs", {})) != variables:
                raise InputError(
                    f'{dataset.origin}: was prepared with "chat_template_kwargs" '
                    f"{json.dumps(own)}. Set the same, or prepare it again."
                )

    def log_examples(self, tokenizer: Tokenizer) -> None:
        """Shows the first example of each data set of whole examples, and how they are packed."""
        for part in self._train:
            if not isinstance(part.rows, ExampleRows):
                continue
            rows, examples = part.rows, part.rows.examples
            n_dropped = part.dataset.source.get("n_dropped", 0) + examples.n_made_equal
            first = "\n".join(_with_brackets(tokens, tokenizer) for tokens in examples.read([0]))
            _log.info(
                f"Data: {len(examples.sizes):,} {part.dataset.shape} "
                f"({np.count_nonzero(examples.cuts):,} cut, {n_dropped:,} dropped) fill "
                f"{rows.filled_share:.0%} of {rows.n_rows:,} rows. The first, with its trained "
                f"part in [[ ]]:\n{first}"
            )

    def log_notes(self, tokenizer: Tokenizer | None) -> None:
        """Warns of cut examples, and of documents that lack this tokenizer's BOS token."""
        once_joined: dict[str, None] = {}
        for kind, parts in ("training", self._train), ("validation", self._validation.values()):
            for dataset, _, _, rows in parts:
                if isinstance(rows, ExampleRows) and (note := rows.examples.note_on_cuts()):
                    _log.warning("%s, %s: %s", dataset.name, kind, note)
                if isinstance(rows, ExampleRows) and dataset.shape == "text":
                    once_joined[dataset.origin] = None
        for origin in once_joined:
            _log.warning(
                "%s: was prepared by an earlier version, whose runs let its examples see one "
                "another. They are now kept apart, in another order, and take no mode but slices.",
                origin,
            )
        if tokenizer is None:
            return
        for dataset in (part.dataset for part in self._train if part.dataset.shape == "text"):
            ids = dataset.bos_id, tokenizer.bos_id
            stored, wanted = (self.eos_id if bos_id is None else bos_id for bos_id in ids)
            if stored != wanted:
                _log.warning(
                    "%s: its documents follow id %d, but the model's tokenizer starts a text with "
                    "id %d. For a new run, prepare the text again with that tokenizer.",
                    *(dataset.origin, stored, wanted),
                )

    def train_batch(self, step: int, rows: range | None = None) -> Batch | PackedBatch:
        """A step's batch, or those rows of it. The seed, the data and the step decide it."""
        size = self._config.train_batch_size
        step, rows = int(step), range(size) if rows is None else rows
        drawn = []
        for dataset, position in (self._mixture(step * size + row) for row in rows):
            source: Any = self._train[dataset].rows
            read = source.stored_row if self._config.reads_in_order else source.train_row
            drawn.append(read(position))
        return self._batch(drawn, step, rows)

    def eval_batches(self, name: str, batch_size: int) -> Iterator[Batch | PackedBatch]:
        """Scores each validation token once. The last batch may have fewer rows."""
        rows: Iterator[Any] = self._validation[name].rows.eval_rows()
        numbers = range(0)
        while batch := list(itertools.islice(rows, batch_size)):
            numbers = range(numbers.stop, numbers.stop + len(batch))
            yield self._batch(batch, None, numbers)

    def _batch(self, rows: Sequence[Any], step: int | None, numbers: range) -> Batch | PackedBatch:
        if self._is_packed:  # A row of text is then one example.
            return self._packed_batch(rows)
        marked = np.full((len(rows), self._config.n_ctx + 1), ~self._padding, np.int32)
        for padded, row in zip(marked, rows, strict=True):
            for tokens in row if isinstance(row, list) else [row]:  # At most one example.
                if self._masking and isinstance(row, list) and tokens[0] not in self._marked_bos:
                    tokens = np.insert(tokens, 0, ~self._padding)[: len(padded)]
                padded[: len(tokens)] = tokens
        if self._masking:  # A row's first token repeats the previous row's last, unless it is BOS.
            own = np.where(np.isin(marked[:, :1], self._marked_bos), marked[:, :-1], marked[:, 1:])
            return Batch(*self._masking.apply(own, step, numbers))
        return Batch(unmark(marked[:, :-1]), np.maximum(marked[:, 1:], -1))

    def _packed_batch(self, rows: Sequence[ExampleRow | Tokens]) -> PackedBatch:
        shape = len(rows), self._config.n_ctx
        batch = PackedBatch(*(np.full(shape, value, np.int32) for value in (self._padding, -1, 0)))
        for tokens, labels, positions, row in zip(*batch, rows, strict=True):
            end = 0
            for example in row if isinstance(row, list) else [row]:
                start, end = end, end + len(example) - 1
                tokens[start:end] = unmark(example[:-1])
                labels[start:end] = np.maximum(example[1:], -1)
                positions[start:end] = np.arange(end - start)
            if self._config.mask_documents and not isinstance(row, list):
                begins = np.flatnonzero(tokens[1:end] == self.eos_id) + 1
                positions[begins] = ~begins
            positions[end:] = np.arange(self._config.n_ctx - end)
        return batch


def _fingerprint(eos_id: int, parts: Sequence[_OpenPart]) -> str:
    content = json.dumps([eos_id, [part.records.checksums for part in parts]])
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def _stored_examples(dataset: Dataset, records: RecordSet, config: Config) -> Stored | None:
    if dataset.shape != "text":
        return Stored.one_a_record(records)
    if config.mlm_training or not len(records.unscored_edges):
        return None
    stored = Stored.in_stream(TokenStream(records, False, dataset.bos_id))
    is_text = stored.n_prompt == 1  # Long texts among the prompts must not be cut like examples.
    return None if is_text.all() or (stored.lengths[is_text] > config.n_ctx + 1).any() else stored


def _require_fitting_mode(
    dataset: Dataset, ref: DatasetRef, records: RecordSet, config: Config
) -> None:
    if config.reads_in_order and ref.mode == "slices":
        raise InputError(
            f'{config.source}: "sequential_input" reads text as it is stored, so '
            '"pack_examples" cannot be false. Drop one of the two.'
        )
    by_document = config.mask_documents or ref.mode not in (None, "chunks")
    if by_document and dataset.manifest and dataset.source.get("special_tokens_in_text"):
        parts = dataset.manifest.train, dataset.manifest.eval
        if len(records.eos_positions) >= max(part.n_documents for part in parts):
            raise InputError(
                f"{dataset.origin}: its texts hold end-of-text, so they cannot be kept apart. Drop "
                'the mode, "mask_documents" and "pack_examples", or give conversations.'
            )


def _require_fitting_shape(dataset: Dataset, ref: DatasetRef, config: Config) -> None:
    shape, wants_preferences = dataset.shape, objective_of(config).data_shape == "preferences"
    if wants_preferences and shape != "preferences":
        fault = f'"objective": "{config.objective}" needs rows with "chosen" and "rejected". '
        fault += "Give those, or use lm"
    elif shape == "preferences" and not wants_preferences:
        fault = 'those need "objective": "dpo". Set that, or train the dpo config'
    elif shape == "preferences" and config.n_ctx < 2:
        fault = 'a pair does not fit a row. Raise "n_ctx"'
    elif shape not in ("text", "completions") and config.mlm_training:
        fault = '"mlm_training" needs text. Turn it off'
    elif shape != "text" and ref.mode not in (None, "slices"):
        fault = f"the mode {ref.mode} is for text. Give no mode, or slices for one example a row"
    else:
        return
    raise InputError(f"{dataset.origin}: holds {shape}, but {fault}.")


def _with_brackets(tokens: Tokens, tokenizer: Tokenizer) -> str:
    stream, shown = tokenizer.stream(), ""
    for is_trained, run in itertools.groupby(tokens.tolist(), lambda token: token >= 0):
        text = "".join(stream.push(max(token, ~token)) for token in run) + stream.flush()
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        shown += f"[[{text}]]" if is_trained else text
    # A control character in the data must not reach the terminal.
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in shown)


def _as_stored(refs: Sequence[DatasetRef]) -> tuple[DatasetRef, ...]:
    plain = tuple(DatasetRef(x.name, mode="chunks" if x.mode == "chunks" else None) for x in refs)
    if plain != tuple(refs):
        _log.info('With "sequential_input", a data set\'s stitch, mode and weight have no effect.')
    return plain


def _mixture(config: Config, parts: Sequence[Any]) -> Mixture:
    if config.reads_in_order:
        seed = config.seed if config.shuffle_input_filenames else None
        return file_after_file([part.rows.file_edges for part in parts], seed)
    if config.dataset_mixing == "rotation":
        return in_rotation(len(parts), config.train_batch_size)
    return by_weight([part.ref.weight for part in parts])


def _require_one_batch(parts: Sequence[_OpenPart], config: Config) -> None:
    batch_size = config.train_batch_size
    take_turns = config.dataset_mixing == "rotation" and not config.reads_in_order
    for part in parts:
        shares_batches = not take_turns and part.rows.n_rows > 0
        n_rows = sum(p.rows.n_rows for p in parts) if shares_batches else part.rows.n_rows
        if n_rows < batch_size and not isinstance(part.rows, ExampleRows):
            raise InputError(
                f"{part.dataset.origin}: its {part.records.n_tokens:,} training tokens fill "
                f"{part.rows.n_rows:,} rows of {config.n_ctx:,}, and one batch takes "
                f'{batch_size:,} rows. Add text, or lower "n_ctx" or "train_batch_size".'
            )
