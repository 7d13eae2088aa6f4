"""LAMBADA (Paperno et al., 2016): predicting the last word of a passage."""

import itertools
import statistics

from tqdm import tqdm

from gptmesh.errors import InputError
from gptmesh.eval.metrics import exp
from gptmesh.eval.scoring import Request, Scorer, completion_requests
from gptmesh.text_files import read_json_objects
from gptmesh.tokenizer import Tokenizer


def read_lambada(path: str, tokenizer: Tokenizer, limit: int | None = None) -> list[Request]:
    pairs = []
    for line, entry in itertools.islice(read_json_objects(path), limit):
        text = entry.get("text") if isinstance(entry, dict) else None
        context, _, word = text.rpartition(" ") if isinstance(text, str) else ("", "", "")
        if not context or not word:
            raise InputError(
                f'{path}: line {line} has no "text" that ends in a space and a word. '
                "Use LAMBADA in OpenAI's format, which data_scripts/download.py fetches."
            )
        pairs.append((context, f" {word}"))
    if not pairs:
        raise InputError(f"{path}: holds no passages. Fetch it with data_scripts/download.py.")
    return completion_requests(tokenizer, pairs)


def score_lambada(scorer: Scorer, passages: list[Request]) -> dict[str, float]:
    with tqdm(total=len(passages), desc="LAMBADA", disable=None, leave=False) as progress:
        words = list(scorer.score(passages, progress.update))
    log_ppl = statistics.fmean(word.nll.sum() for word in words)
    return {
        "lambada_acc": statistics.fmean(word.correct.all() for word in words),
        "lambada_log_ppl": log_ppl,
        "lambada_ppl": exp(log_ppl),
        "lambada_last_token_acc": statistics.fmean(word.correct[-1] for word in words),
        "lambada_passages": len(words),
    }
