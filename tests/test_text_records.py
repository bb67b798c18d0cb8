"""Records, separated stories and compressed files: the same documents give the same tokens."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys
import tarfile
import tracemalloc
import zipfile
from compression import zstd

import pytest
import test_text_corpus
from test_text_corpus import sides

from distgpt.data import decompress, json_records, matching, reading, records
from distgpt.data.documents import texts_to_score
from distgpt.data.options import TextOptions
from distgpt.errors import DistgptError, InputError

load, write = test_text_corpus.load, test_text_corpus.write  # fixtures

COMPRESS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
TEXTS = [f'História {index}, "ação"; fim\nlinha {index * index}' for index in range(40)]
AWKWARD = [
    *"ab  é🙂,;\t\"'\\{}[]|\n",
    "\r\n",
    "e\u0301",
    "\u2028",
    "\ufeff",
    "text",
    "null",
    "x <|endoftext|>",
]


def as_jsonl(texts, name="text", **details):
    return "".join(json.dumps({"id": i, name: text}, **details) + "\n" for i, text in enumerate(texts))


def as_table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def as_csv(texts, **dialect):
    return as_table([("id", "Text", "note"), *((i, text, "0,5") for i, text in enumerate(texts))], **dialect)


def as_parquet(**columns):
    pyarrow, file = pytest.importorskip("pyarrow"), io.BytesIO()
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table(columns), file, row_group_size=7)
    return file.getvalue()


def in_every_format(texts):
    """File names, and their content."""
    stories = "".join(
        f"{text}{'' if text.rstrip('\ufeff').endswith(('\n', '\u2028')) else '\n'}<|endoftext|>\n"
        for text in texts
    )
    files = {
        "a.jsonl": as_jsonl(texts),
        "b.JSONL": as_jsonl(texts, "TEXT", ensure_ascii=False).replace("\n", "\r\n").encode("utf-8-sig"),
        "strings.json": json.dumps(texts),
        "records.json": json.dumps([{"body": text} for text in texts], indent=2, ensure_ascii=False),
        "lines.json": as_jsonl(texts),
        "list.jsonl": json.dumps([{"text": text} for text in texts]),
        "a.csv": as_csv(texts),
        "excel.csv": ("A title;;\r\n;;\r\n" + as_csv(texts, delimiter=";")).encode("utf-8-sig"),
        "one.csv": as_table([["text"], *zip(texts, strict=True)]),
        "a.tsv": as_csv(texts, delimiter="\t").encode("utf-16"),
        "a.parquet": as_parquet(id=range(len(texts)), text=texts),
        "stories.txt": stories,
    }
    for (suffix, compress), name in zip(
        COMPRESS.items(), ("a.jsonl", "a.csv", "strings.json", "stories.txt"), strict=True
    ):
        files[f"{name}.{suffix}"] = compress(files[name].encode())
    return files


def random_texts(generator):
    """Short, middling or long ones, with blanks, copies and shared passages among them."""
    usual = generator.choice([10, 300, 3000])
    lengths = [generator.choice([usual] * 20 + [0, 1500, 22_000]) for _ in range(generator.randint(35, 45))]
    texts = ["".join(generator.choices(AWKWARD, k=length)) for length in lengths]
    for _ in range(generator.randint(0, 6)):
        copied = generator.choice(texts)
        texts.insert(generator.randrange(len(texts)), generator.choice([copied, f"new {copied}"]))
    return texts


@pytest.mark.parametrize("seed", range(8))
def test_any_records_give_the_same_tokens_in_every_format(write, load, tmp_path, monkeypatch, seed):
    generator = random.Random(seed)
    texts, options = random_texts(generator), {"clean": seed % 3 == 1, "lines": seed % 4 == 3}
    for index, text in enumerate(texts):
        write(f"each/{index:03}", text)
    expected = load(tmp_path / "each", **options)
    for name, content in in_every_format(texts).items():
        monkeypatch.setattr(reading, "CHUNK_BYTES", generator.choice([97, 1000, 1 << 16]))
        monkeypatch.setattr(records, "BATCH_CHARACTERS", generator.choice([1, 5000, 1 << 16]))
        path = write(f"in/{name}/{name}", content)
        corpus = load(generator.choice([path, path.parent]), **options)
        assert corpus.fingerprint == expected.fingerprint, name
        assert (corpus.short_documents, corpus.repetition) == (expected.short_documents, expected.repetition)


@pytest.mark.parametrize("chunk", [1, 2, 7, 300])
def test_separators_and_json_do_not_depend_on_where_chunks_end(write, load, monkeypatch, chunk):
    monkeypatch.setattr(reading, "CHUNK_BYTES", chunk)
    texts = ["y" * 3000 + "---", "---x", *TEXTS]
    expected = sorted(text + "\n" for text in texts)
    stories = write("a", "---\n \n---\n" + "\n ---\t\n".join(texts) + "\n---\n\n")
    listed = write("a.json", json.dumps([{"n": -1.5e-7, "b": False, "text": text} for text in texts]))
    for path in (stories, listed):
        training, held = sides(load(path, separator="---"))
        assert sorted(training + held) == expected


@pytest.mark.parametrize(("count", "holdout"), [(60, "spread"), (60, "tail"), (5, "spread")])
def test_records_are_held_out_whole_unless_very_long(write, load, count, holdout):
    generator = random.Random(0)
    *texts, long = ("".join(generator.choices("abcdef\n", k=k)) + "!\n" for k in [5000] * count + [90_000])
    corpus = load(write("a.jsonl", as_jsonl([*texts, long])), holdout=holdout)
    training, held = sides(corpus)
    assert not corpus.short_documents
    assert sorted(training[:-1] + held[:-1]) == sorted(texts) and held[:-1]
    assert len(training[-1] + held[-1]) == len(long)


def test_equal_records_fall_on_one_side(write, load):
    training, held = sides(load(write("a.jsonl", as_jsonl(TEXTS * 3))))
    assert held and set(training).isdisjoint(held)
    training, held = sides(
        load(write("a.csv", as_csv(TEXTS)), validation=[write("v.json", json.dumps(TEXTS[5:7]))])
    )
    assert (len(training), len(held)) == (38, 2) and set(training).isdisjoint(held)


def test_a_repeated_record_is_left_out_whole(write, load):
    generator = random.Random(0)
    texts = ['"' + "".join(generator.choices("abcdef", k=1200)) + '"\n' for _ in range(30)]
    corpus = load(write("a.jsonl", as_jsonl([*texts, texts[3], "x\n", texts[9], texts[10]])))
    training, held = sides(corpus)
    assert sorted(training + held) == sorted([*texts, "x\n"])
    assert corpus.repetition.repeats == 3 * len(texts[0])


@pytest.fixture
def read(write):
    def read(name, content, **options):
        read.log = []
        return list(texts_to_score([write(name, content)], TextOptions(**options), read.log.append))

    return read


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.txt", "a\n\n \nb", {}, ["a", "", "", "b"]),
        ("a.txt", "a\nb\n<|endoftext|>\nc\n", {}, ["a\nb", "c"]),
        ("a.txt", "a\nb\n<|endoftext|>\nc\n", {"lines": True}, ["a", "b", "", "c"]),
        ("a.txt", "a\n<|endoftext|>\n", {"separator": ""}, ["a", "<|endoftext|>"]),
        ("a.jsonl", '{"text":"a"}\n\n{"text":null}\n{"Text":" "}\nnull\n"b"', {}, ["a", "", "", "", "b"]),
        ("a.jsonl", '{"text":"a"}', {"raw": True}, ['{"text":"a"}']),
        ("a.jsonl", '{"text":"a","b":"c"}', {"field": "B"}, ["c"]),
        ("a.jsonl", '{"q":1.50,"a":true}', {"template": r"{{{q}}}\n{a}{q}"}, ["{1.50}\ntrue1.50"]),
        ("a.jsonl", '{"q":"{a}\\\\n","a":null}\n{"q":"","a":null}', {"template": "Q{q}{a}"}, ["Q{a}\\n", ""]),
        ("a.csv", "sep=;\nid;text\n\n1;a,b\n;\n2;\nid;text\n3;c;\n", {}, ["a,b", "", "c"]),
        ("a.csv", 'id, text\n1, "a, b"\n', {}, ["a, b"]),
        ("a.csv", "name\nAna\n\nSilva, Rui\nEva\n", {}, ["Ana", "", "Silva, Rui", "Eva"]),
        ("a.csv", "All our names\n\nname\nAna\n", {}, ["Ana"]),
        ("a.csv", "# Exported today\n# by Rui\nname\nAna\n", {}, ["Ana"]),
        ("a.csv", ",name\n0,Ana\n1,Rui\n", {}, ["Ana", "Rui"]),
        ("a.csv", "Ana\nRui\n", {"field": "1"}, ["Ana", "Rui"]),
        ("a.csv", '2,"a\nb"\n3,c\n', {"template": "{2}{1}"}, ["a\nb2", "c3"]),
        (
            "a.csv",
            "id;título\n1;ação\n".encode("cp1252"),
            {"encoding": "cp1252", "field": "Título"},
            ["ação"],
        ),
        ("a.tsv", 'id\ttext\n1\t"Oi," disse\n2\t"b\n', {}, ['"Oi," disse', '"b']),
        ("a.txt.gz", "already decompressed", {}, ["already decompressed"]),
    ],
)
def test_how_files_are_read(read, name, content, options, expected):
    assert read(name, content, **options) == expected


def test_a_cell_of_megabytes(read):
    texts = ['a,"\n' * 800_000 + "!", "b"]
    assert read("a.csv", as_csv(texts)) == read("a.json", json.dumps(texts)) == texts


def test_the_log_says_how_a_table_was_read(read):
    read("a.csv", "Title;;\n\n" + as_csv(["a", "", "b"], delimiter=";"))
    assert read.log[0].endswith(
        "(2 records of CSV; split at semicolons; header in line 3: id, Text, note; "
        "field Text; 1 empty skipped)"
    )


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", '{"q":"why","a":"so"}', {}, r"(?s)q: why\n  a: so\n.*--field.*--template"),
        ("a.jsonl", '{"q":"a"}', {"template": "{q.__class__}"}, "no field is named q.__class__"),
        ("a.jsonl", '{"text":"a"}\n\n{"text":"b', {}, "a.jsonl, line 3: the JSON is broken or cut"),
        ("a.jsonl", '{"text":"a"}\n{"id":2}', {}, "line 2: the record lacks the field text"),
        ("a.jsonl", '{"id":1}\n{"id":2,"text":"a"}', {}, "line 2: earlier records have only the field id"),
        ("a.jsonl", '{"text":["a"]}', {}, "line 1: the field text holds a list"),
        ("a.jsonl", '"a"\n"b\\u0000"', {}, "line 2: .* a NUL"),
        ("a.jsonl", '"a"\n"b\\ud83d"', {}, "line 2: .* surrogate"),
        ("a.json", '["a", "b"', {}, "after record 2: the list is cut short"),
        ("a.json", '["a", {"text": }, "c"]', {}, "record 2: the JSON is broken"),
        ("a.json", "[1, 2]", {}, "record 1: 1 is neither"),
        ("a.csv", "id,kind,body\n1,text,a\n", {}, "kind: text\n  body: a"),
        ("a.csv", "text,text\na,b\n", {}, "more than one field"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,"c\nd', {}, "line 4: a quoted cell is never closed"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", {}, "line 3: the row has 3 cells"),
        ("a.csv", "id,text,n\n1,a,0\n2,b", {}, "line 3: the row has 2 cells"),
        ("a.csv", "id,text\n1,ação\n".encode("cp1252"), {}, "(?s)line 2: byte 0xE7.*--encoding"),
        ("a.txt", "a", {"field": "a", "template": "{a}"}, "not both"),
        ("a.txt", "a", {"template": "a"}, "must name a field"),
        ("a.txt", "a", {"field": "a", "raw": True}, "--raw reads no records"),
    ],
)
def test_bad_records_are_explained(read, name, content, options, message):
    with pytest.raises(InputError, match=message):
        read(name, content, **options)


def test_parquet_faults_are_explained(read, monkeypatch):
    with pytest.raises(InputError, match="q: why\n  a: 1"):
        read("a.parquet", as_parquet(q=["why"], a=[1]))
    with pytest.raises(InputError, match=r"a.parquet: it is not Parquet, or is damaged"):
        read("a.parquet", as_parquet(text=TEXTS)[:-20])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DistgptError, match=r'pip install ".\[parquet\]"'):
        read("a.parquet", b"PAR1")


@pytest.mark.parametrize("suffix", COMPRESS)
def test_cut_damaged_and_explosive_compression_is_refused(read, monkeypatch, suffix):
    whole = COMPRESS[suffix](as_jsonl(TEXTS).encode())
    with pytest.raises(InputError, match=f"a.jsonl.{suffix} is cut short"):
        read(f"a.jsonl.{suffix}", whole[:-9])
    with pytest.raises(InputError, match="is damaged"):
        read(f"a.jsonl.{suffix}", whole[:10] + b"\xff" * 50 + whole[60:])
    monkeypatch.setattr(decompress, "RATIO_APPLIES_FROM", 1000)
    with pytest.raises(InputError, match="expands to over 500 times"):
        read(f"a.txt.{suffix}", COMPRESS[suffix](b"a\n" * 2_000_000))


@pytest.mark.parametrize("name", ["a.jsonl", "strings.json", "a.csv", "a.parquet"])
def test_a_record_over_the_limit_is_refused(read, monkeypatch, name):
    for module in (records, json_records):
        monkeypatch.setattr(module, "LONGEST_RECORD", 1000)
    with pytest.raises(InputError, match=r"(line|record|row) [23]: the record has over 1,000 characters"):
        read(name, in_every_format(["a", "b" * 100_000])[name])


def test_documents_and_archives_are_refused_or_skipped(write, load, tmp_path):
    zipped, tarred = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive, tarfile.open(fileobj=tarred, mode="w:gz") as tar:
        archive.writestr("a", "b")
        tar.addfile(tarfile.TarInfo("a"))
    cases = {
        "a.pdf": (b"%PDF-1.4\nonly ASCII", "a PDF", "pdftotext"),
        "a.DOCX": (zipped.getvalue(), "a Word document", "pandoc"),
        "a.epub": (zipped.getvalue(), "an EPUB book", "pandoc"),
        "a.xlsx": (zipped.getvalue(), "a spreadsheet", "--convert-to csv"),
        "a.zip": (zipped.getvalue(), "a zip archive", "unzip"),
        "a.tar.gz": (tarred.getvalue(), "a tar archive", "tar -xf"),
    }
    for name, (content, kind, cure) in cases.items():
        with pytest.raises(InputError, match=f"{name} is {kind}.*{cure}"):
            load(write(f"in/{name}", content))
    write("in/text", "\n".join(TEXTS))
    skipped = {path.name: reason for path, reason in load(tmp_path / "in").skipped}
    assert skipped == {name: kind for name, (_, kind, _) in cases.items()}


def test_stray_files_of_records_do_not_stop_a_folder(write, load, tmp_path):
    strays = {
        "numbers.json": "[1, 2]",
        "package.json": '{"name": "demo"}',
        "prices.csv": "maçã,preço\n1,2,3\n".encode("cp1252"),
        "tsconfig.json": '{\n// a comment\n"a": 1}',
    }
    paths = [write(f"in/{name}", content) for name, content in strays.items()]
    with pytest.raises(InputError, match=r"skipped .*no field is named text"):
        load(tmp_path / "in")
    code = write("in/main.js", "\n".join(TEXTS))
    corpus = load(tmp_path / "in")
    assert (corpus.read, [path for path, _ in corpus.skipped]) == ((code,), paths)
    write("in/shard.jsonl", as_jsonl(TEXTS)[:-5])
    with pytest.raises(InputError, match=r"shard.jsonl, line 40"):
        load(tmp_path / "in")


def test_renaming_a_file_changes_its_format_despite_the_cache(write, load, tmp_path):
    path = write("in/a.txt", as_jsonl(TEXTS))
    assert "{" in load(tmp_path / "in").vocabulary.tokens
    path.rename(path.with_suffix(".jsonl"))
    assert "{" not in load(tmp_path / "in").vocabulary.tokens


@pytest.mark.parametrize("name", ["a.jsonl", "strings.json", "a.csv", "stories.txt"])
def test_memory_does_not_grow_with_the_records(write, load, monkeypatch, name):
    monkeypatch.setattr(matching, "MAX_INDEXED", 2000)
    generator = random.Random(0)
    texts = [generator.randbytes(50).hex() for _ in range(50_000)]
    content = {
        "a.jsonl": as_jsonl,
        "strings.json": json.dumps,
        "a.csv": as_csv,
        "stories.txt": "\n<|endoftext|>\n".join,
    }
    path = write(name, content[name](texts + texts[:3000]))
    tracemalloc.start()
    try:
        assert load(path).repetition.repeats
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()
