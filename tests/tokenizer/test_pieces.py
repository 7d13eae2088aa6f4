import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from gptmesh.tokenizer import Tokenizer, load_tokenizer, pieces
from gptmesh.tokenizer.chat import ChatTemplate, Conversation
from tests.chat_data import turn
from tests.tokenizer import hf_folders

STYLES = {
    "gpt2": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "prefix space": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "metaspace": (normalizers.Strip(), pre_tokenizers.Metaspace(prepend_scheme="first")),
    "prepended": (normalizers.Prepend("▁"), pre_tokenizers.Split(" ", "merged_with_next")),
    "trailing space": (None, pre_tokenizers.Split(" ", "merged_with_previous")),
}


def encode_in_pieces(text, tokenizer):
    cut = list(pieces.cut_for_tokenizer([text[:777], text[777:]], tokenizer.encode))
    return cut, [token for x in cut for token in tokenizer.encode(x.text)[x.n_repeated :]]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("spaces", [" ", ""])
def test_pieces_give_the_tokens_of_the_whole_text(prose, monkeypatch, style, spaces):
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 300)
    inner = tokenizers.Tokenizer(models.BPE())
    normalizer, inner.pre_tokenizer = STYLES[style]
    inner.normalizer = normalizer or normalizers.Sequence([])
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["</s>"], show_progress=False)
    inner.train_from_iterator([prose[:30_000]], trainer)
    text = prose[:30_000].replace(" ", spaces)
    expected = inner.encode(text).ids
    cut, ids = encode_in_pieces(text, Tokenizer(inner))
    assert len(cut) > 30
    assert ids == expected


def test_text_with_no_word_ends_is_still_cut_and_kept_whole(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 300)
    monkeypatch.setattr(pieces, "LONGEST_WORD", 1000)
    cut, ids = encode_in_pieces("ACGT" * 2000, load_tokenizer("bytes"))
    assert max(len(piece.text) for piece in cut) < 1400
    assert bytes(ids) == b"ACGT" * 2000


@pytest.mark.parametrize("make", [hf_folders.byte_level, hf_folders.spaced])
def test_a_long_conversation_or_pair_is_the_same_in_pieces(make, tmp_path, monkeypatch):
    source = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end_of_turn>{% endfor %}"
    source += "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    tokenizer = load_tokenizer(hf_folders.save_tokenizer(tmp_path, make(), chat_template=source))
    template = ChatTemplate.of(tokenizer)
    texts = ["".join(hf_folders.random_texts(1 + seed % 20, seed)) for seed in range(40)]
    messages = [turn(["user", "assistant"][i % 2], text) for i, text in enumerate(texts)]
    pair = "".join(texts[:20]), "".join(texts[20:])

    def encoded():
        [records] = template.encode_for_training([Conversation(messages, [*range(1, 40, 2)])])
        whole = template.encode(messages), template.encode_pair(*pair)
        return [x.tolist() for x in records], whole, tokenizer.encode_pairs([pair])

    at_once = encoded()
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 300)
    monkeypatch.setattr(pieces, "WHOLE_CHARACTERS", 300)
    assert len(pair[0]) > 3000 and encoded() == at_once
