"""Generated games, played by the real rules with a greedy policy."""

import random
from pathlib import Path

from datamodules.drop7.engine import Game, matches, record_game

GAMES, MAX_MOVES, EXPLORATION = 400, 70, 0.05


def _merit(game: Game, column: int) -> float:
    """Discs that pop at once, less a little for building high."""
    return len(matches(game.dropped(column))) - 0.2 * sum(map(bool, game.board[column::7]))


def write(folder: Path, scale: float, seed: int) -> None:
    rng = random.Random(seed)

    def policy(game: Game) -> tuple[int, bool]:
        best = max(game.legal, key=lambda column: _merit(game, column) + 0.1 * rng.random())
        column = rng.choice(game.legal) if rng.random() < EXPLORATION else best
        return column, column != best

    first = rng.getrandbits(31)
    with (folder / "games.states").open("wb") as out:
        for number in range(max(3, round(GAMES * scale))):
            out.write(record_game(first + number, policy, MAX_MOVES, depth=1).tobytes())
