"""Shares out the bytes of a file or a slab."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

BLOCK = 4096  # direct I/O moves whole blocks


class Piece(NamedTuple):
    start: int  # in the buffer
    place: int  # in the tier
    nbytes: int


class Copy:
    """A buffer's place in a slower tier, which is free again once nothing refers to this."""

    __slots__ = ("_returned", "origin", "pieces", "tier")

    def __init__(
        self,
        tier: str,
        pieces: list[Piece],
        returned: deque[list[Piece]] | None = None,
        origin: Any = None,
    ) -> None:
        """Takes an `origin` if it borrows its place, which that keeps taken."""
        self.tier, self.pieces, self._returned, self.origin = tier, pieces, returned, origin

    def __del__(self) -> None:
        if self._returned is not None:
            self._returned.append(self.pieces)  # this may be any thread, at any moment

    def run(self, offset: int, nbytes: int, start: int = 0) -> list[Piece]:
        """Returns the pieces that pair `nbytes` from `offset` with a buffer's from `start`."""
        found = []
        for piece in self.pieces:
            low, high = max(offset, piece.start), min(offset + nbytes, piece.start + piece.nbytes)
            if low < high:
                found.append(
                    Piece(start + low - offset, piece.place + low - piece.start, high - low)
                )
        return found

    def part(self, offset: int, nbytes: int) -> "Copy":
        """Returns a range of this copy, which is valid for as long as this copy is."""
        return Copy(self.tier, self.run(offset, nbytes), origin=self.origin)


def joined(copies: list[Copy]) -> Copy:
    """Returns copies in one tier as a single copy, one after the other."""
    pieces, start = [], 0
    for copy in copies:
        nbytes = sum(piece.nbytes for piece in copy.pieces)
        pieces += copy.run(0, nbytes, start)
        start += nbytes
    return Copy(copies[0].tier, pieces, origin=copies)


class Extents:
    """A copy is split over the lowest holes, so a tier is never larger than what it once held."""

    def __init__(self, tier: str) -> None:
        self._tier = tier
        self.end = 0
        self._holes: list[tuple[int, int]] = []  # start and end, highest first
        self._returned: deque[list[Piece]] = deque()

    def take(self, nbytes: int) -> Copy:
        self._reclaim()
        pieces, start = [], 0
        while start < nbytes:
            wanted = whole_blocks(nbytes - start)
            low, high = self._holes.pop() if self._holes else (self.end, self.end + wanted)
            if low + wanted < high:
                self._holes.append((low + wanted, high))
            pieces.append(Piece(start, low, min(high - low, nbytes - start)))
            start += pieces[-1].nbytes
            self.end = max(self.end, high)
        return Copy(self._tier, pieces, self._returned)

    @property
    def unused(self) -> bool:
        self._reclaim()
        return sum(high - low for low, high in self._holes) == self.end

    def _reclaim(self) -> None:
        if not self._returned:
            return
        holes, self._holes = self._holes, []
        while self._returned:
            holes += [(p.place, p.place + whole_blocks(p.nbytes)) for p in self._returned.pop()]
        for low, high in sorted(holes, reverse=True):
            if self._holes and self._holes[-1][0] == high:
                high = self._holes.pop()[1]
            self._holes.append((low, high))


def whole_blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK) * BLOCK


def cut(pieces: list[Piece], unit: int) -> Iterator[Piece]:
    """Yields the same bytes, in the fewest pieces that cross no multiple of `unit` in the tier."""
    for start, place, nbytes in _coalesced(pieces):
        while nbytes:
            size = min(nbytes, unit - place % unit)
            yield Piece(start, place, size)
            start, place, nbytes = start + size, place + size, nbytes - size


def _coalesced(pieces: list[Piece]) -> list[Piece]:
    """Joins each piece to the one before, if it follows that both in the buffer and in the tier."""
    found = pieces[:1]
    for piece in pieces[1:]:
        start, place, nbytes = found[-1]
        if piece[:2] == (start + nbytes, place + nbytes):
            found[-1] = Piece(start, place, nbytes + piece.nbytes)
        else:
            found.append(piece)
    return found
