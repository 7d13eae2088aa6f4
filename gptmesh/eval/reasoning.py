"""What an answer says after its reasoning."""

from gptmesh.sampling.answers import Answer
from gptmesh.tokenizer.framing import AROUND_REASONING

_OPENINGS, _CLOSINGS = (tuple(map(str.strip, tags)) for tags in zip(*AROUND_REASONING, strict=True))


def after_reasoning(text: str) -> str:
    """Without its outer spaces. It is empty if the reasoning never ends."""
    for closing in _CLOSINGS:
        text = text.rpartition(closing)[2]
    return "" if text.lstrip().startswith(_OPENINGS) else text.strip()


def conclusion(answer: Answer) -> str:
    opened_by_prompt = answer.question.prompt.text.rstrip().endswith(_OPENINGS)
    if opened_by_prompt and not answer.stopped and not any(x in answer.text for x in _CLOSINGS):
        return ""
    return after_reasoning(answer.text)
