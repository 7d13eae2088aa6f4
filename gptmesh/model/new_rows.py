"""The rows of tokens that a pretrained model has not learned: finding them, and starting them."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gptmesh.model.layers.block_embeddings import BLOCKS_TABLE
from gptmesh.model.weights import Region, Weights, whole

TABLES = ("wte", "head")
ALL_TABLES = (*TABLES, BLOCKS_TABLE)  # Each has a row for each token.
_BAND_ROWS = 4096
# Rows that training never told apart end up nearly equal. As a share of the usual distance from the
# mean row, the nearest other row is at most 0.03 away for the unused markers of Pythia 70M and
# SmolLM2-135M, and at least 0.17 for the ChatML markers of SmolLM2-135M-Instruct.
_TWIN_DISTANCE = 0.07


def output_table(weights: Weights) -> str:
    return "head" if "head" in weights.shapes else "wte"


def read_rows(weights: Weights, table: str, ids: Sequence[int]) -> np.ndarray:
    columns = whole(weights.shapes[table])[1]
    return np.concatenate([weights.read(table, (slice(i, i + 1), columns)) for i in ids])


def untrained_ids(weights: Weights, table: str, ids: Collection[int], eos_id: int) -> set[int]:
    """Those of `ids` whose row of that table has a twin.

    The end-of-text token is no twin and has none, since closing tokens start as copies of it.
    """
    if not (wanted := np.array(sorted({*ids} - {eos_id}), int)).size:
        return set()
    (n_rows, width), rows = weights.shapes[table], read_rows(weights, table, wanted.tolist())
    nearest, spreads = np.full(len(wanted), np.inf), []
    for top in range(0, n_rows, _BAND_ROWS):
        stop = min(top + _BAND_ROWS, n_rows)
        band = weights.read(table, (slice(top, stop), slice(0, width)))
        mean = band.mean(0)
        band, own = band - mean, rows - mean
        spreads.append(np.square(band).sum(1))
        squares = np.square(own).sum(1)[:, None] + spreads[-1] - 2 * own @ band.T
        others = np.arange(top, stop)
        squares[(others == wanted[:, None]) | (others == eos_id)] = np.inf
        nearest = np.minimum(nearest, squares.min(1))
    limit = _TWIN_DISTANCE**2 * np.median(np.concatenate(spreads))
    return set(wanted[nearest <= limit].tolist())


class GrownWeights:
    """Tables of `n_vocab` rows. Those that the source lacks are zero, unless `rows` has them."""

    def __init__(
        self, weights: Weights, n_vocab: int, rows: Mapping[str, Mapping[int, np.ndarray]]
    ) -> None:
        self._weights, self._rows = weights, rows
        self.shapes = {
            name: (n_vocab, shape[1]) if name in ALL_TABLES else shape
            for name, shape in weights.shapes.items()
        }

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        if name not in ALL_TABLES:
            return self._weights.read(name, region)
        rows, columns = region or whole(self.shapes[name])
        held = slice(rows.start, min(rows.stop, self._weights.shapes[name][0]))
        values = np.zeros((rows.stop - rows.start, columns.stop - columns.start), np.float32)
        if held.stop > held.start:
            values[: held.stop - held.start] = self._weights.read(name, (held, columns))
        for token, row in self._rows.get(name, {}).items():
            if rows.start <= token < rows.stop:
                values[token - rows.start] = row[columns]
        return values


def with_new_rows(
    weights: Weights, n_vocab: int, like: Mapping[int, Sequence[int]], end_ids: Sequence[int]
) -> Weights:
    """Each new id starts as the mean of the rows that it is `like`, unless it has a trained row.

    In the output table, each of the end tokens `end_ids` starts as the first, which ends a text.
    """
    rows: dict[str, dict[int, np.ndarray]] = {}
    for table in (name for name in ALL_TABLES if name in weights.shapes):
        held = {token for token in like if token < weights.shapes[table][0]}
        trained, rows[table] = held - untrained_ids(weights, table, held, end_ids[0]), {}
        for token in like.keys() - trained:
            is_end = token in end_ids and table == output_table(weights)
            others = read_rows(weights, table, end_ids[:1] if is_end else like[token])
            # Cut to bfloat16, so that a table that is held in that type stays so.
            bits = others.mean(0).view(np.uint32) & np.uint32(0xFFFF0000)
            rows[table][token] = bits.view(np.float32)
    return GrownWeights(weights, n_vocab, rows)


def with_closing_rows(weights: Weights, closing_ids: Collection[int], eos_id: int) -> Weights:
    """Their output rows are the end-of-text token's. One that was never predicted is far off."""
    table = output_table(weights)
    rows = dict.fromkeys(closing_ids, read_rows(weights, table, [eos_id])[0])
    return GrownWeights(weights, weights.shapes[table][0], {table: rows})
