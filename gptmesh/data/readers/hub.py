"""The subsets and splits that a Hugging Face data set's README declares."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gptmesh.errors import InputError

README = "README.md"
_FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


def declared_splits(
    name: str, readme: str, files: Sequence[str], subset: str
) -> dict[str, list[str]]:
    """Which of `files` each split of the subset has. Empty if the README has no `configs`."""
    header = _FRONT_MATTER.match(readme)
    if not header or not re.search(r"^configs:", header[1], re.MULTILINE):
        if subset:
            raise InputError(f'{name}: its README declares no subsets. Drop ":{subset}".')
        return {}
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name}: its README declares subsets and splits, which the datasets library reads. "
            "Run `pip install 'gptmesh[datasets]'`."
        ) from None
    # The library is shown empty files of the same names. So it downloads nothing, finds no script
    # to run, and gives the same answer offline.
    with tempfile.TemporaryDirectory() as scratch:
        copy = os.path.join(os.path.realpath(scratch), "data")
        by_path = {f"{copy}/{file}": file for file in [*files, README]}
        for path in map(Path, by_path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(header[0] + "\n" if path.name == README else "", "utf-8")
        try:
            subsets = datasets.get_dataset_config_names(copy)
            chosen = subset or datasets.get_dataset_default_config_name(copy)
            if chosen in subsets:
                builder = datasets.load_dataset_builder(copy, chosen, cache_dir=scratch)
                splits = builder.config.data_files.items()
                if empty := [str(split) for split, paths in splits if not paths]:
                    raise FileNotFoundError(f'no file is in the split "{empty[0]}"')
                return {str(split): [by_path[x] for x in paths] for split, paths in splits}
        except Exception as error:  # A bad README raises errors of many types.
            cause = " ".join(str(error).replace(copy, name).split())[:300]
            raise InputError(
                f'{name}: the "configs" in its README cannot be followed ({cause}). Correct them, '
                "or name the files themselves."
            ) from None
    fault = f'has no subset "{subset}"' if subset else "has several subsets"
    listed = ", ".join(subsets[:30]) + " and others" * (len(subsets) > 30)
    raise InputError(f"{name}: {fault}. Choose from {listed}, as in {name}:{subsets[0]}")
