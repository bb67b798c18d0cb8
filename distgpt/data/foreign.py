"""Documents and archives that distgpt does not read, and the commands that get the text out of them."""

import os
import re
import shlex
from pathlib import Path

from distgpt.data.decompress import read_bytes
from distgpt.data.options import TextOptions
from distgpt.data.sources import NotTextError

_ZIP, _OLE = rb"PK(\x03\x04|\x05\x06)", rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_PANDOC = "Convert it to text: pandoc {file} -t plain --wrap=none -o {text}"
_OFFICE = "Convert it to text: soffice --headless --convert-to txt:Text {file}"
_TO_CSV = "Save it as CSV: soffice --headless --convert-to csv {file}"

# How the file begins, its suffixes (any, if there are none), what it is, and the cure. The first fit counts.
_KINDS = (
    (rb"%PDF-\d", (), "a PDF", "Convert it to text: pdftotext {file} {text}"),
    (rb"\{\\rtf1", (), "an RTF document", _PANDOC),
    (_ZIP, (".docx", ".docm"), "a Word document", _PANDOC),
    (_ZIP, (".odt",), "an OpenDocument text", _PANDOC),
    (_ZIP, (".epub",), "an EPUB book", _PANDOC),
    (_ZIP, (".xlsx", ".xlsm", ".xlsb", ".ods", ".csv"), "a spreadsheet", _TO_CSV),
    (_ZIP, (), "a zip archive", "Unpack it, and name the folder: unzip {file} -d {folder}"),
    (_OLE, (".xls", ".xlsx", ".csv"), "a spreadsheet", _TO_CSV),
    (_OLE, (".doc", ".docx"), "a Word document", _OFFICE),
    (rb"(?s:.{257})ustar(\0|  \0)", (), "a tar archive", "Unpack it, and name what it holds: tar -xf {file}"),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", (), "an archive", "Unpack it, and name what it holds: 7z x {file}"),
)
_MAY_BE_ASCII = (b"%PDF", b"{\\rtf")  # --raw reads these.


def refuse_foreign(path: Path, options: TextOptions) -> None:
    start = next(read_bytes(path, 512, decompress=True), b"")
    if options.raw and start.startswith(_MAY_BE_ASCII):
        return
    for signature, suffixes, kind, cure in _KINDS:
        if re.match(signature, start) and (not suffixes or path.suffix.lower() in suffixes):
            file, text, folder = map(_quoted, (path, f"{path.stem}.txt", path.stem))
            raise NotTextError(f"{path} is {kind}. {cure.format(file=file, text=text, folder=folder)}", kind)


def _quoted(path: object) -> str:
    return f'"{path}"' if os.name == "nt" else shlex.quote(str(path))
