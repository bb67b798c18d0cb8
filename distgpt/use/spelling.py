"""Token ids as a `str` whose code points are those ids, so that Python's fast string methods apply."""

import sys
from collections.abc import Sequence

NATIVE_UTF16 = f"utf-16-{sys.byteorder[0]}e"


def spelled(ids: Sequence[int]) -> str:
    if isinstance(ids, memoryview):
        text = str(ids, NATIVE_UTF16, "surrogatepass")
        if len(text) == len(ids):  # Otherwise the vocabulary is so large that two ids passed for a pair.
            return text
    return "".join(map(chr, ids))
