"""The rules of five-move Drop7, with the random streams that a game's seed stands for."""

from collections.abc import Callable, Iterator

import numpy as np

from datamodules.drop7.planes import RECORD

EMPTY, SOLID, CRACKED = 0, 8, 9
MOVES_PER_RISE = 5
_MASK = 0xFFFFFFFF
_LINES = [range(7 * row, 7 * row + 7) for row in range(7)] + [range(column, 49, 7) for column in range(7)]
_NEIGHBOURS = [
    [other for other in range(49) if abs(other // 7 - cell // 7) + abs(other % 7 - cell % 7) == 1] for cell in range(49)
]


def scramble(x: int) -> int:
    x &= _MASK
    x = (x ^ x >> 16) * 0x7FEB352D & _MASK
    x = (x ^ x >> 15) * 0x846CA68B & _MASK
    return x ^ x >> 16


def mulberry32(state: int) -> Iterator[int]:
    while True:
        state = (state + 0x6D2B79F5) & _MASK
        a = (state ^ state >> 15) * (state | 1) & _MASK
        b = a ^ (a + (a ^ a >> 7) * (a | 61)) & _MASK
        yield b ^ b >> 14


def _die(draw: int) -> int:
    return 1 + (7 * draw >> 32)


def matches(board: list[int]) -> set[int]:
    """The discs whose number equals the length of the unbroken row or column that they are in."""
    found = set()
    for line in _LINES:
        run: list[int] = []
        for cell in (*line, None):
            if cell is not None and board[cell]:
                run.append(cell)
            elif run:
                found.update([member for member in run if board[member] == len(run)])
                run = []
    return found


class Game:
    """A game in progress. Cell `7 * row + column` of `board` has row 0 at the top."""

    def __init__(self, seed: int) -> None:
        self.seed, self.move, self.rises, self.over = seed, 0, 0, False
        self.board = [EMPTY] * 42 + [SOLID] * 7

    @property
    def disc(self) -> int:
        return _die(scramble(self.seed ^ (self.move + 1) * 0x9E3779B9 ^ 0x4E455854))

    @property
    def legal(self) -> list[int]:
        return [column for column in range(7) if not self.board[column]]

    def dropped(self, column: int) -> list[int]:
        """The board with the next disc in `column`, before anything pops."""
        board = self.board.copy()
        board[max(cell for cell in range(column, 49, 7) if not board[cell])] = self.disc
        return board

    def play(self, column: int) -> tuple[int, int]:
        """Plays one move. Returns how many discs it cleared and how many covers it opened."""
        dice = mulberry32(scramble(self.seed ^ (self.move + 1) * 0x85EBCA6B ^ 0x5245564C))
        self.board = self.dropped(column)
        clears, reveals = self._cascade(dice)
        self.move += 1
        if self.move % MOVES_PER_RISE == 0:
            self.over = any(self.board[:7])
            if not self.over:
                self.board, self.rises = self.board[7:] + [SOLID] * 7, self.rises + 1
                more_clears, more_reveals = self._cascade(dice)
                clears, reveals = clears + more_clears, reveals + more_reveals
        self.over = self.over or not self.legal
        return clears, reveals

    def _cascade(self, dice: Iterator[int]) -> tuple[int, int]:
        board, clears, reveals = self.board, 0, 0
        while popping := matches(board):
            for cell in sorted({near for hit in popping for near in _NEIGHBOURS[hit] if board[near] >= SOLID}):
                if board[cell] == SOLID and len(popping.intersection(_NEIGHBOURS[cell])) == 1:
                    board[cell] = CRACKED
                else:
                    board[cell], reveals = _die(next(dice)), reveals + 1
            clears += len(popping)
            for column in {cell % 7 for cell in popping}:
                stack = [board[cell] for cell in range(column, 49, 7) if board[cell] and cell not in popping]
                board[column::7] = [EMPTY] * (7 - len(stack)) + stack
        return clears, reveals


Policy = Callable[[Game], tuple[int, bool]]


def record_game(seed: int, policy: Policy, max_moves: int, depth: int) -> np.ndarray:
    """Plays a game and returns its records. `policy` gives a column, and whether it was an exploration."""
    game, moves = Game(seed), []
    while not game.over and game.move < max_moves:
        column, explored = policy(game)
        before = {
            "board": game.board,
            "nextDisc": game.disc,
            "legalMask": sum(1 << legal for legal in game.legal),
            "chosenColumn": column,
            "explored": explored,
            "risesToDeath": game.rises,
        }
        clears, reveals = game.play(column)
        moves.append(before | {"clearsThisMove": min(clears, 255), "revealsThisMove": reveals})
    records, index = np.zeros(len(moves), RECORD), np.arange(len(moves))
    for field in moves[0]:
        records[field] = [move[field] for move in moves]
    records["risesToDeath"] = game.rises - records["risesToDeath"]
    records["movesRemaining"] = MOVES_PER_RISE - index % MOVES_PER_RISE
    records["movesToDeath"], records["moveIndex"] = len(moves) - index, index
    records["occupiedCells"] = np.count_nonzero(records["board"], axis=1)
    records["behaviorDepth"], records["censoredGame"], records["gameSeed"] = depth, not game.over, seed
    return records
