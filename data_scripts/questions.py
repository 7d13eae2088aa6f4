"""Writes questions that ask for an answer in JSON: prompts for trying out the `grpo` config.

The held-out ones are of other kinds than those for training. A language model wrote them all.
"""

import argparse
import json
from pathlib import Path

REQUEST = 'Reply in JSON, with the keys "answer" and "reason".'

_KINDS = {
    "What is the capital of {}?": """Spain, Italy, Japan, Egypt, Peru, Canada, Kenya, Norway, India,
        Greece, Chile, Poland, Cuba, Ireland, China, Portugal, Austria, Mexico, Sweden, Thailand""",
    "What colour is {}?": """a lemon, snow, a ripe tomato, coal, a carrot, the sea, a frog, milk,
        a crow, a plum, chocolate, a flamingo, a cherry, spinach, butter, an elephant""",
    "How many legs does {} have?": """a dog, a hen, an ant, a horse, a crab, a duck, a bee, a cow,
        a beetle, a snake, a goat, an owl""",
    "What is the opposite of {}?": """hot, tall, early, wet, heavy, loud, rich, fast, open, young,
        full, light, soft, clean, near, happy""",
    "Name one kind of {}.": """tree, bird, fish, fruit, flower, metal, sport, cheese, dance, boat,
        insect, vegetable, tool, drink, dog, hat""",
    "Which language is spoken in {}?": """Brazil, Germany, Russia, Turkey, Vietnam, Argentina,
        Iceland, Korea, Hungary, Iran, Denmark, Finland""",
    "What is {} used for?": """a hammer, a spoon, an umbrella, a ladder, soap, a key, a pillow,
        a needle, a broom, a kettle, a compass, glue""",
    "Where does {} live?": """a camel, a shark, a polar bear, a kangaroo, a mole, a monkey, a bat,
        a whale, a squirrel, a lion, a beaver, a panda""",
    "What is {}?": """2 + 3, 7 - 4, 6 times 2, 10 + 5, 9 - 8, half of 8, 3 times 3, 20 - 10,
        twice 7, 4 + 4, 12 - 5, 5 times 5""",
}
_HELD_OUT = """Who wrote Hamlet? Who painted the Mona Lisa? Who invented the telephone?
    Who was the first person on the Moon? Who discovered gravity? Who wrote Oliver Twist?
    Who flies an aeroplane? Who treats sick animals? Who bakes bread? Who puts out fires?
    Which planet is the largest? Which planet is nearest the Sun? Which ocean is the largest?
    Which month follows March? Which day comes after Monday? Which season is the coldest?
    Which gas do we breathe to live? Which animal gives us wool? Which organ pumps blood?
    Which river flows through London? Which mountain is the highest? Which bird cannot fly?
    How many days are in a week? How many hours are in a day? How many sides has a triangle?
    How many months are in a year? How many wheels has a bicycle? How long is a century?
    When did the Second World War end? When is Christmas? When do owls hunt? When do leaves fall?
    Is the Sun a star? Is ice hotter than steam? Can fish breathe under water? Do cats lay eggs?
    Is a whale a mammal? Does wood float? Is the Earth flat? Can a dog speak French?
    What do bees make? What do cows eat? What is paper made from? What is frozen water called?
    What is a baby cat called? What sound does a dog make? What shape is a wheel?
    What currency does Japan use? What is the plural of mouse? What melts in the sun?
    In which country are the pyramids? In which city is the Eiffel Tower? Where does the Sun rise?
    On which continent is Nigeria? From which fruit is wine made? Why do we sleep?
    Why do birds fly south? How does sugar taste? How do fish move? How is tea made?"""


def write_questions(folder: Path) -> tuple[Path, Path]:
    """The files for training and for validation."""
    training = [kind.format(x.strip()) for kind, words in _KINDS.items() for x in words.split(",")]
    held_out = [f"{question.strip()}?" for question in _HELD_OUT.split("?")[:-1]]
    paths = folder / "questions.jsonl", folder / "unseen.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    for path, questions in zip(paths, (training, held_out), strict=True):
        rows = ({"prompt": [{"role": "user", "content": f"{x} {REQUEST}"}]} for x in questions)
        with path.open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("data"))
    try:
        print(*write_questions(parser.parse_args().folder), sep="\n")
    except OSError as error:
        raise SystemExit(
            f"error: {error.filename}: {error.strerror}. Name another folder."
        ) from None


if __name__ == "__main__":
    main()
