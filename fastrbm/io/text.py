"""Turning a file's bytes into text."""

# A table has too few words to tell one code page from another.
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"


def decoded(raw: bytes, encoding: str | None) -> tuple[str, str]:
    """Return the text, and the encoding in which to write its like."""
    import chardet

    if not encoding:
        found = chardet.detect(raw, include_encodings=_ENCODINGS, max_bytes=len(raw) + 1)
        if not (encoding := found["encoding"]):
            raise ValueError("it is not text, .npy, .npz or IDX. If it is text, pass --encoding.")
    try:
        return raw.decode(encoding).removeprefix("\ufeff"), encoding
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{error}. Name its encoding with --encoding.") from None
