"""Shows that `dlm data` takes linear time and flat memory, on documents repeated to each size in each format.

python bench/data_scaling.py FILE [--megabytes 100 1000] [--formats txt parquet ...] [flags for dlm data]
"""

import argparse
import csv
import gzip
import io
import json
import lzma
import multiprocessing
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

FORMATS = "txt csv jsonl array.json columns.json jsonl.gz jsonl.zst tar.xz zip parquet arrow".split()


def json_lines(texts: list[str]) -> bytes:
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def pieces(form: str, texts: list[str]) -> tuple[bytes, bytes, bytes, bytes]:
    """A file's start, the part that is repeated, what lies between two of those, and its end."""
    import pyarrow

    if form == "txt":
        return b"", "".join(text + "\n<|endoftext|>\n" for text in texts).encode(), b"", b""
    if form == "csv":
        csv.writer(table := io.StringIO()).writerows([text] for text in texts)
        return b"text\n", table.getvalue().encode(), b"", b""
    if form == "array.json":
        return b"[", json_lines(texts).rstrip().replace(b"\n", b","), b",", b"]"
    if form == "columns.json":
        return b'{"text": [', json.dumps(texts)[1:-1].encode(), b",", b"]}"
    if form == "tar.xz":
        members = bytearray()
        for number, text in enumerate(map(str.encode, texts)):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(text)
            members += member.tobuf() + text + bytes(-len(text) % tarfile.BLOCKSIZE)
        return b"", lzma.compress(members), b"", lzma.compress(bytes(2 * tarfile.BLOCKSIZE))
    lines = json_lines(texts)
    packed = {"jsonl.gz": gzip.compress(lines), "jsonl.zst": pyarrow.compress(lines, "zstd", asbytes=True)}
    return b"", packed.get(form, lines), b"", b""


def write(path: Path, form: str, texts: list[str], repeats: int) -> None:
    import pyarrow.parquet

    rows = pyarrow.concat_tables([pyarrow.table({"text": texts})] * repeats)
    if form == "parquet":  # in one row group, which is the hardest to stream
        pyarrow.parquet.write_table(rows, path, row_group_size=len(rows), use_dictionary=False)
    elif form == "arrow":
        with pyarrow.ipc.new_stream(path, rows.schema) as stream:
            stream.write_table(rows)
    else:
        start, part, between, end = pieces(form, texts)
        with (
            zipfile.ZipFile(path, "w") if form == "zip" else path.open("wb") as outer,
            outer.open("t.jsonl", "w", force_zip64=True)
            if isinstance(outer, zipfile.ZipFile)
            else outer as file,
        ):
            for piece in [start, part, *[between, part] * (repeats - 1), end]:
                file.write(piece)


def measure(dlm: Path, form: str, texts: list[str], megabytes: int, flags: list[str]) -> str:
    repeats = -(-megabytes * 10**6 // sum(len(text.encode()) for text in texts))
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, f"corpus.{form}")
        # In a process of its own, because a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write, args=(corpus, form, texts, repeats))
        writer.start()
        writer.join()
        command = [str(dlm), "data", str(corpus), "--out", f"{folder}/shards", "--json", *flags]
        with Path(folder, "summary.json").open("w+") as output:
            child = subprocess.Popen(command, stdout=output)
            _, status, usage = os.wait4(child.pid, 0)
            if status != 0 or writer.exitcode != 0:
                sys.exit(f"{form} failed")
            output.seek(0)
            summary = json.load(output)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    tokens = summary["train_tokens"] + summary["valid_tokens"]
    return f"| {form} | {megabytes:,} | {tokens:,} | {usage.ru_utime + usage.ru_stime:.1f} | {peak:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="documents, in any form that dlm reads")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--dlm", type=Path, default=Path("build/dlm"))
    arguments, flags = parser.parse_known_args()
    records = subprocess.check_output([arguments.dlm, "data", arguments.file, "--print"])
    texts = [json.loads(line)["text"] for line in records.splitlines()]
    print("| format | text, MB | tokens | CPU seconds | peak memory, MB |\n|---|--:|--:|--:|--:|")
    for form in arguments.formats:
        for megabytes in arguments.megabytes:
            print(measure(arguments.dlm, form, texts, megabytes, flags), flush=True)


if __name__ == "__main__":
    main()
