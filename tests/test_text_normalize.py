import random

import pytest

from distgpt.data.normalize import normalize, normalize_chunks


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\r\nb\rc\nd\x85e\u2028f", "a\nb\nc\nd\ne\nf"),
        ("\ufeffac\u0327a\u0303o", "ação"),
        ("“Oi”  — disse… ! ", "“Oi”  — disse… ! "),
    ],
)
def test_without_clean(text, expected):
    assert normalize(text, clean=False) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("“Oi” — d’água… «sim»", '"Oi" - d\'água... "sim"'),
        ("a \t\xa0 b  ", "a b "),
        ("Oi , tudo  bem ?", "Oi, tudo bem?"),
        ("a..... b.. c . . . . d……", "a... b.. c... d..."),
        ("a!!!! b?!?!? c! ! !", "a!! b?! c!!"),
        ("a\n\n\nb", "a\n\n\nb"),
    ],
)
def test_clean(text, expected):
    assert normalize(text, clean=True) == expected


@pytest.mark.parametrize("clean", [False, True])
def test_chunk_borders_change_nothing(clean):
    generator = random.Random(0)
    alphabet = "ae\r\n  ..!?,…—\t\ufeff\u0301\u0323\u0327\u1100\u1161\u11a8\u09c7\u09be\u037e\u2000🙂"
    for _ in range(30):
        runs = (generator.choice(alphabet) * generator.choice([1, 1, 1, 2, 5]) for _ in range(1500))
        text = "".join(runs) + generator.choice(" .!\r") * 3000 + generator.choice(alphabet)
        cuts = sorted(generator.choices(range(len(text)), k=generator.choice([1, 5, 200])))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert "".join(normalize_chunks(chunks, clean)) == normalize(text, clean)
