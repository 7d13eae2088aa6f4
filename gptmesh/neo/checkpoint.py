"""Reads the TensorFlow checkpoints that GPT-Neo's own trainer writes."""

import contextlib
import itertools
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from gptmesh import storage
from gptmesh.config import KEYS, SHAPE_KEYS, Config, read_config_values
from gptmesh.config.messages import show
from gptmesh.data.datasets import find_dataset, find_description
from gptmesh.errors import InputError, option, setting
from gptmesh.model.weights import LazyWeights, Shape, weight_shapes
from gptmesh.neo import DEFAULTS
from gptmesh.publishing import require_empty
from gptmesh.runs.checkpoint import Snapshot
from gptmesh.runs.sources import StoredModel, write_run
from gptmesh.runtime import tf
from gptmesh.tokenizer import Tokenizer, load_tokenizer
from gptmesh.waiting import waiting

logger = logging.getLogger(__name__)

_GPT2_VOCABULARIES = range(50257, 50305)  # As it is, or padded to a multiple of 128.
# The options under which GPT-Neo's trainer and gptmesh compute the same from the same weights.
_SHARED_KEYS = (
    *("n_layer", "n_head", "n_embd", "n_inner", "n_ctx", "n_vocab", "attention_types"),
    *("local_attention_radius", "activation_function", "norm_epsilon", "axial_pos_emb"),
    *("rotary_emb", "rotary_base", "moe_params"),
)
_AXIAL_TABLES = {"wpe_rows": "axial_wpe_1", "wpe_columns": "axial_wpe_2"}
_SCOPE = "gpt2/"
_SLOTS = ("/adam_m", "/adam_v")
_ADAFACTOR_SLOT = re.compile(r".*_slot_(v|vr|vc|m)")


def import_checkpoint(
    source: str, output: str, config_file: str, resume: bool | None, overrides: Sequence[str]
) -> StoredModel:
    """`resume` keeps its optimizer state and step. None keeps them if it has such state."""
    require_empty(output)
    given = read_config_values(config_file, overrides)
    config = given.build(**DEFAULTS)
    with waiting(f"Opening {source}"):
        checkpoint = open_checkpoint(source, config)
    n_vocab = checkpoint.weights.shapes["wte"][0]
    tokenizer = _tokenizer(config, "tokenizer" in given.values, n_vocab)
    if tokenizer.n_vocab > n_vocab:
        raise InputError(
            f"{config_file}: its tokenizer has {tokenizer.n_vocab} ids, but the model only "
            f"{n_vocab}. Name the model's own with {setting('tokenizer', 'FILE')}."
        )
    has_slots = "wte/adam_m" in checkpoint.weights.shapes
    if resume and not has_slots:
        fix = f"Drop {option('resume', True)}."
        raise InputError(f"{source}: has no optimizer slots to resume with. {fix}")
    config = config.replace(n_vocab=n_vocab, eos_id=tokenizer.eos_id)
    model = StoredModel(config, tokenizer, checkpoint)
    return write_run(model, output, has_slots if resume is None else resume, overrides)


def _tokenizer(config: Config, named: bool, n_vocab: int) -> Tokenizer:
    """The one named by `tokenizer` or by the first dataset config, else GPT-2's if that fits."""
    if named:
        return load_tokenizer(config.tokenizer, config.eos_id)
    reason, advice = f"{config.source}: names no tokenizer.", setting("tokenizer", "FILE")
    for ref in config.datasets[:1]:
        try:
            find_description(ref.name, config.config_dir)
        except InputError as error:  # EleutherAI's checkpoints come without theirs.
            reason = str(error)
            break
        if (dataset := find_dataset(ref.name, config.config_dir, need_train=False)).tokenizer:
            return load_tokenizer(dataset.tokenizer, dataset.eos_id)
    if n_vocab not in _GPT2_VOCABULARIES:
        fault = f"The model's {n_vocab:,} ids are not GPT-2's"
        raise InputError(f"{reason} {fault}, so name its tokenizer with {advice}.")
    logger.warning("%s Using GPT-2's tokenizer; %s names another.", reason, advice)
    return load_tokenizer("openai-community/gpt2")


def open_checkpoint(path: str, config: Config) -> Snapshot:
    """Opens a checkpoint by its prefix, or a folder's newest, and checks it against `config`.

    The weights include `<weight>/adam_m` and `<weight>/adam_v`, if the checkpoint has them.
    """
    _refuse_other_options(config)
    prefix = _find_prefix(path)
    with _reading(prefix):
        reader = tf.train.load_checkpoint(prefix)
        stored = {name: tuple(shape) for name, shape in reader.get_variable_to_shape_map().items()}
        step = int(reader.get_tensor("global_step")) if "global_step" in stored else _step(prefix)
    if not stored.get(f"{_SCOPE}wte"):
        raise InputError(f'{prefix}: has no "{_SCOPE}wte". Give a checkpoint written by GPT-Neo.')

    shapes = weight_shapes(config.replace(n_vocab=config.n_vocab or stored[f"{_SCOPE}wte"][0]))
    suffixes = ("", *_SLOTS) if any(name.endswith(_SLOTS) for name in stored) else ("",)
    ours, variables, needed = {}, {}, {}
    for (name, shape), end in itertools.product(shapes.items(), suffixes):
        ours[name + end], variables[name + end] = shape, _their_name(name) + end
        needed[variables[name + end]] = _their_shape(name, shape)
    _check_variables(stored, needed, prefix, config.source)
    load = _reading(prefix)(lambda name: reader.get_tensor(variables[name]))
    return Snapshot(LazyWeights(ours, load), step)


def _refuse_other_options(config: Config) -> None:
    values = config.to_dict()
    for key in SHAPE_KEYS:
        plain = DEFAULTS.get(key, KEYS[key].default)
        if key not in _SHARED_KEYS and getattr(config, key) != plain:
            raise InputError(
                f'{config.source}: "{key}" is {show(values[key])}, which GPT-Neo\'s trainer lacks '
                "or computes differently, so its checkpoint cannot be imported. Remove the key, "
                "if the model was trained without it."
            )
    for kind in {"linear", "none"}.intersection(config.layer_attention):
        raise InputError(
            f'{config.source}: "attention_types" holds "{kind}", which GPT-Neo\'s trainer computes '
            "differently, so its checkpoint cannot be imported. Train the model anew."
        )


def _find_prefix(path: str) -> str:
    # Ignore the folder's `checkpoint` file: in a copied folder it names the old path.
    indexes = [name for name in storage.list_dir(path) if name.endswith(".index")]
    if indexes:
        return storage.join(path, max((name.removesuffix(".index") for name in indexes), key=_step))
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    if not storage.exists(f"{prefix}.index"):
        raise InputError(
            f"{path}: no TensorFlow checkpoint here. Give the folder that holds "
            "model.ckpt-N.index, or the prefix model.ckpt-N."
        )
    return prefix


def _step(prefix: str) -> int:
    match = re.search(r"-(\d+)$", prefix)
    return int(match[1]) if match else 0


def _their_name(name: str) -> str:
    name = re.sub(r"(attn/[qkvo])/kernel", r"\1", _AXIAL_TABLES.get(name, name))
    name = name.replace("attn/o/bias", "attn/compute_output_bias/o_b")
    return _SCOPE + name.replace("mlp/", "mlp/conv1d_main/")


def _their_shape(name: str, shape: Shape) -> Shape:
    """They keep heads and their features as one axis."""
    if len(shape) < 3:
        return shape
    cut = 2 if name.endswith("/o/kernel") else 1
    return math.prod(shape[:cut]), math.prod(shape[cut:])


def _check_variables(
    stored: Mapping[str, Shape], needed: Mapping[str, Shape], prefix: str, source: str
) -> None:
    extra = (x for x in sorted(stored) if x.startswith(_SCOPE) and not _ADAFACTOR_SLOT.fullmatch(x))
    for name in (*needed, *extra):
        if name not in stored:
            fault = f'lacks "{name}", which {source} needs'
        elif name not in needed:
            fault = f"holds {show(name)}, which {source} has no use for"
        elif stored[name] != needed[name]:
            fault = (
                f'"{name}" has the shape {[*stored[name]]}, but {source} needs {[*needed[name]]}'
            )
        else:
            continue
        raise InputError(f"{prefix}: {fault}. Give the config that the model was trained with.")


@contextlib.contextmanager
def _reading(prefix: str) -> Iterator[None]:
    try:
        yield
    # TensorFlow's reader turns only some of its faults into `OpError`.
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{prefix}: is incomplete or damaged ({cause}). Copy all of its files again."
        ) from None
