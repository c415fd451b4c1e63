from itertools import islice

import numpy as np

from datamodules.drop7.engine import Game, mulberry32, record_game, scramble
from datamodules.drop7.planes import RECORD


def test_known_vectors():
    assert scramble(1) == 0x688990C0
    assert list(islice(mulberry32(0), 3)) == [0x4434B462, 0x00159C37, 0x39285B08]
    game = Game(0x11110000)
    for column in (3, 2, 4, 1, 1):
        game.play(column)
    assert "".join(map(str, game.board[28:])) == "065770089888888888888"


def test_the_engine_replays_real_games_byte_for_byte(real):
    records = np.fromfile(real / "drop7/games.states", RECORD)
    replayed = []
    for game in np.split(records, np.flatnonzero(records["moveIndex"] == 0)[1:]):
        moves = game[["chosenColumn", "explored"]].tolist()
        seed, depth = int(game["gameSeed"][0]), game["behaviorDepth"][0]
        replayed.append(record_game(seed, lambda state, moves=moves: moves[state.move], len(game), depth).tobytes())
    assert b"".join(replayed) == (real / "drop7/games.states").read_bytes()
