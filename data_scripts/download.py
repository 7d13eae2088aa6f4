"""Downloads Tiny Shakespeare and the LAMBADA test set, and checks them."""

import hashlib
import http.client
import posixpath
import sys
import urllib.request
from typing import NamedTuple

from gptmesh import ownership, storage
from gptmesh.cli import terminal
from gptmesh.errors import GptMeshError, InputError, RunError

_MAX_BYTES = 1 << 24  # Several times the largest file.
_TIMEOUT_SECONDS = 60


class PublicFile(NamedTuple):
    name: str
    url: str
    sha256: str


FILES = {
    "shakespeare": PublicFile(
        "tinyshakespeare.txt",
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    ),
    "lambada": PublicFile(
        "lambada_test.jsonl",
        "https://openaipublic.blob.core.windows.net/gpt-2/data/lambada_test.jsonl",
        "4aa8d02cd17c719165fc8a7887fddd641f43fcafa4b1c806ca8abc31fabdb226",
    ),
}


def download(file: PublicFile, folder: str, mirror: str | None = None) -> str:
    """Returns the file's path. A file that is already there is checked, and never replaced."""
    path = storage.join(folder, file.name)
    if storage.exists(path):
        if hashlib.sha256(storage.read_bytes(path)).hexdigest() != file.sha256:
            raise InputError(f"{path}: exists with other content. Move it, or change --output.")
        return path
    url = posixpath.join(mirror, file.name) if mirror else file.url
    fix = "Check the network, or name another source with --mirror."
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RunError(f"{url}: cannot be downloaded ({error}). {fix}") from None
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise RunError(f"{url}: what came has the wrong checksum, and was not kept. {fix}")
    storage.make_dirs(folder)
    ownership.require_new(path)
    storage.write_bytes(path, content)
    return path


def main(argv: list[str] | None = None) -> int:
    parser = terminal.Parser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{' or '.join(FILES)}; else both")
    parser.add_argument("--output", default="data", metavar="DIR", help="default: data")
    parser.add_argument("--mirror", metavar="URL", help="a folder that serves the same files")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in FILES]:
        parser.error(f"there is no data set {unknown[0]!r}. Choose {' or '.join(FILES)}.")
    try:
        for name in args.names or FILES:
            terminal.write(f"{download(FILES[name], args.output, args.mirror)}\n")
    except (GptMeshError, OSError) as error:
        print(terminal.printable(f"error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
