"""The letters that stand for categories."""

from difflib import get_close_matches

import numpy as np
from numpy.typing import NDArray

GAP = "-"
NAMED = {"protein": "ACDEFGHIKLMNPQRSTVWY-", "dna": "ACGT-", "rna": "ACGU-"}
# IUPAC's codes for "one of several", and the two rare amino acids.
_VAGUE = {"protein": "XBZJUO", "dna": "NXRYSWKMBDHV", "rna": "NXRYSWKMBDHV"}
_WORDS = *NAMED, "amino"
_OTHER_GAPS = ".~"

UNKNOWN, FOREIGN = -1, -2


def resolve(alphabet: str) -> str:
    """Return the letters, in upper case, of a name or of letters."""
    if not isinstance(alphabet, str):
        raise TypeError(f"alphabet must be a string, not {type(alphabet).__name__}.")
    letters = NAMED.get(alphabet.lower(), alphabet.upper())
    usable = all("!" <= x <= "~" and x not in ">;#" for x in letters)
    # A name that is cut short or misspelt would otherwise pass for its own letters.
    if alphabet.lower() not in NAMED and get_close_matches(alphabet.lower(), _WORDS, cutoff=0.7):
        usable = False
    if not usable or not 2 <= len(set(letters)) == len(letters):
        raise ValueError(
            f"The alphabet must be protein, dna, rna, or two or more different ASCII letters such "
            f"as ACGT-, not {alphabet!r}."
        )
    return letters


def name(alphabet: str) -> str | None:
    return next((x for x, letters in NAMED.items() if {*letters} == {*alphabet}), None)


def codes(alphabet: str) -> NDArray[np.int8]:
    """Return the category of each byte, or `UNKNOWN` or `FOREIGN`."""
    known = dict.fromkeys("?" + _VAGUE.get(name(alphabet) or "", ""), UNKNOWN)
    if GAP in alphabet:
        known |= dict.fromkeys(_OTHER_GAPS, alphabet.index(GAP))
    table = np.full(256, FOREIGN, np.int8)
    for letter, code in (known | {x: i for i, x in enumerate(alphabet)}).items():
        table[[ord(letter), ord(letter.lower())]] = code
    return table


def guess(letters: NDArray[np.uint8]) -> str:
    """Take bytes for nucleotides if nine in ten of their letters are such."""
    counts = sum(np.bincount(x.ravel(), minlength=256) for x in np.array_split(letters, 64))

    def total(some: str) -> int:
        return int(np.take(counts, [*(some + some.lower()).encode()]).sum())

    if total("ACGTUN") <= 0.9 * total("ABCDEFGHIJKLMNOPQRSTUVWYZ"):
        return NAMED["protein"]
    return NAMED["rna" if total("U") > total("T") else "dna"]
