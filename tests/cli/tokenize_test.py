"""dlm tokenize beside the `tokenizers` package."""

import gzip
import hashlib
import http.server
import itertools
import json
import os
import random
import re
import tarfile
import threading
import unicodedata
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from bench.tokenizer import MODELS
from tests.jobs import objects_in

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
ALPHABET = [chr(code) for code in [*VISIBLE, *range(0x100, 0x200 - len(VISIBLE))]]
# dlm follows Unicode 15, and the package knows later characters in these ranges.
NEWER = re.compile(
    "[\u0897\u1acf-\u1aeb\u1b4e\u1b4f\u1b7f\u1c89\u1c8a\ua7cb-\ua7e2\uab6c\uab6d\U000105c0-\U000105ff"
    "\U00010d40-\U00010d8f\U00010ec2-\U00010efc\U00011380-\U000113ff\U000116d0-\U000116ff"
    "\U00011bc0-\U00011bff\U00011de0-\U00011de9\U00011f5a\U0001246f-\U00012686\U00013460-\U000143ff"
    "\U00016100-\U0001613f\U00016d40-\U00016d7f\U00016ea0-\U00016edf\U00016ff4-\U00016ff6\U00018cff"
    "\U0001ccf0-\U0001ccf9\U0001df40-\U0001df7f\U0001e5d0-\U0001e5ff\U0001e6e3-\U0001e6f5"
    "\U0002ebf0-\U0002ee5d]"
)
CODES = itertools.chain(range(0xD800), range(0xF800, 0x20100), range(0x20100, 0x110000, 97))
CHARACTERS = [character for character in map(chr, CODES) if not NEWER.match(character)]
FRAGMENTS = [
    *" \t\n\r\v\x00\x1c\x7f\x85\xa0\u2028\u3000\u200b\ufeff\ufffd'.,!-#",
    *["  ", "\r\n", "\n\n", " the", "The", "ab", "7", "2024", "²", "٣", "é", "İ", "ΟΔΟΣ", "中文", "😀"],
    *["'s", "'S", "'\u017f", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'lL", "'d", "'l", "##"],
    *["<|endoftext|>", "<|end|>", "[SEP]", "[UNK]", "<s>", "<mask>", "<think>", "<think>>", "ÉCOLE", "école"],
    *"\u0301\u0307\u0323\u0344\u0f73\u1100\u1161\u11a7\u11a8\uac00\u0b47\u0b3e\U0001d165\U0001d16d\u212b",
    "\U0001e4ee",
]


def random_texts(count):
    generator = random.Random(1)
    marks = [character for character in CHARACTERS if unicodedata.combining(character)]
    decomposed = [text for c in CHARACTERS[:0x3100] if (text := unicodedata.normalize("NFD", c)) != c]
    pools = [FRAGMENTS] * 6 + [CHARACTERS, CHARACTERS[:0x3100], marks, decomposed]
    texts = [
        "".join(generator.choice(generator.choice(pools)) for _ in range(generator.randrange(30)))
        for _ in range(count)
    ]
    plain = [text for text in FRAGMENTS if text.isascii() and len(text) < 5] + [" ", "\n"] * 4
    texts += ["".join(generator.choices(plain, k=generator.randrange(120))) for _ in range(count // 4)]
    texts += [unit * 700 for unit in ("\u1100\u1161\u11a8", "\u03b1\u0301\u0323")] + [
        "a" + "\u0301\u0323" * 250
    ]
    return texts + [
        unit * size for unit in ("a", "ab", "é", " ", "1") for size in (15, 16, 48, 49, 100, 101, 3000)
    ]


RANDOM_TEXTS = random_texts(2000)


def byte_level(**options):
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
        **options,
    }


def sequence(*stages):
    return {"type": "Sequence", "pretokenizers": list(stages)}


def split(pattern, **options):
    return {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
        **options,
    }


def bert_normalizer(**options):
    steps = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    return {"type": "BertNormalizer", **steps, **options}


def added(content, id, **options):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": id, "content": content, **flags, **options}


def bpe(pairs=(), model=None, **parts):
    vocabulary = {token: id for id, token in enumerate([*ALPHABET, *(a + b for a, b in pairs)])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": list(pairs), **(model or {})}
    stages = {"added_tokens": [], "pre_tokenizer": byte_level(), "decoder": byte_level()}
    return {"version": "1.0", **stages, "model": model, **parts}


def telltale_pairs():
    """Merges that join any byte to a few common ones, and so show where words end."""
    probes = "Ġa1!'sĊ"
    pairs = [[a, b] for a in ALPHABET for b in ALPHABET if a in probes or b in probes]
    random.Random(2).shuffle(pairs)
    return pairs


PAIRS = telltale_pairs()
FREE = len(ALPHABET) + len(PAIRS)
NO_REGEX = byte_level(use_regex=False)
TOUR_NORMALIZER = {
    "type": "Sequence",
    "normalizers": [{"type": name} for name in ["NFD", "Lowercase", "StripAccents"]],
}
PIPELINES = {
    "gpt2": {},
    "smollm": {"pre_tokenizer": sequence({"type": "Digits", "individual_digits": True}, byte_level())},
    "qwen": {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": sequence(split(QWEN_PATTERN), NO_REGEX),
        "added_tokens": [
            added("<|endoftext|>", FREE, special=True),
            added("<think>", FREE + 1),
            added("<think>>", FREE + 2),
        ],
    },
    "bert": {
        "normalizer": bert_normalizer(),
        "pre_tokenizer": sequence({"type": "BertPreTokenizer"}, NO_REGEX),
    },
    "quick tour": {
        "normalizer": TOUR_NORMALIZER,
        "pre_tokenizer": sequence({"type": "Whitespace"}, NO_REGEX),
    },
}
VARIANTS = {
    "prefix space": {
        "pre_tokenizer": byte_level(add_prefix_space=True),
        "added_tokens": [added("<think>", FREE)],
    },
    "llama 3": {
        "pre_tokenizer": sequence(split(QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), NO_REGEX),
        "model": {
            "ignore_merges": True,
            "vocab": bpe(PAIRS)["model"]["vocab"] | {"Ġthe": FREE, "202": FREE + 1},
        },
    },
    "digit runs": {"pre_tokenizer": sequence({"type": "Digits", "individual_digits": False}, byte_level())},
    "decomposed": {"normalizer": {"type": "NFD"}},
    "split at spaces": {"pre_tokenizer": sequence({"type": "WhitespaceSplit"}, NO_REGEX)},
    "digits last": {
        "pre_tokenizer": sequence(
            {"type": "Whitespace"}, {"type": "Digits", "individual_digits": False}, NO_REGEX
        )
    },
    "no pattern": {"pre_tokenizer": NO_REGEX},
    "accents kept": {"normalizer": bert_normalizer(strip_accents=False, clean_text=False)},
    "cased": {"normalizer": bert_normalizer(lowercase=False, strip_accents=True, handle_chinese_chars=False)},
    "normalized token": {
        "normalizer": bert_normalizer(),
        "added_tokens": [added("ÉCOLE", FREE, normalized=True)],
    },
}


def save(folder, description):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(description))
    return path


def encode(dlm, tokenizer, texts):
    lines = "".join(json.dumps(text) + "\n" for text in texts)
    return dlm("tokenize", "--tokenizer", tokenizer, "--quoted", input=lines).stdout.splitlines()


def decode(dlm, tokenizer, rows):
    lines = "".join(" ".join(map(str, ids)) + "\n" for ids in rows)
    output = dlm("tokenize", "--tokenizer", tokenizer, "--quoted", "--decode", input=lines).stdout
    return objects_in(output)


def peer_of(path):
    return tokenizers.Tokenizer.from_file(str(path)).compile()


def assert_same_ids(dlm, path, texts):
    expected = peer_of(path).encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
    for text, ours, theirs in zip(texts, encode(dlm, path, texts), expected, strict=True):
        if ours != str(theirs.ids)[1:-1].replace(",", ""):
            pytest.fail(f"{text[:200]!a} gives {ours[:400]}, not {theirs.ids[:100]}")
    return expected


def download(model, file):
    for local in (True, False):
        try:
            return hf_hub_download(model, file, local_files_only=local)
        except OSError as error:
            reason = type(error).__name__
    pytest.skip(f"cannot download {model}: {reason}")


@pytest.fixture(scope="module", params=MODELS)
def published(request):
    return download(request.param, "tokenizer.json")


@pytest.fixture(scope="module")
def real_texts(real_data):
    """Pieces of 20,000 characters: a sample of each file, or with DLM_FULL set, all of it."""
    texts = []
    for path in sorted(path for path in real_data.rglob("*") if path.is_file()):
        if path.suffix == ".tar":
            with tarfile.open(path) as archive:
                data = b"".join(archive.extractfile(member).read() for member in archive if member.isfile())
        else:
            data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        text = data.decode()
        step = 20_000 if os.environ.get("DLM_FULL") else 1_000_000
        texts += [text[i : i + 20_000] for i in range(0, len(text), step)]
    return texts


@pytest.mark.parametrize("name", [*PIPELINES, *VARIANTS])
def test_each_stage_matches_on_random_unicode(dlm, tmp_path, name):
    assert_same_ids(dlm, save(tmp_path, bpe(PAIRS, **{**PIPELINES, **VARIANTS}[name])), RANDOM_TEXTS)


@pytest.mark.parametrize("name", PIPELINES)
def test_characters_have_the_peers_properties(dlm, tmp_path, name):
    characters = CHARACTERS if os.environ.get("DLM_FULL") else CHARACTERS[::7]
    probes = [f"a{c}a1{c}1!{c}! {c}\n" for c in characters]
    texts = ["".join(probes[i : i + 8]) for i in range(0, len(probes), 8)]
    assert_same_ids(dlm, save(tmp_path, bpe(PAIRS, **PIPELINES[name])), texts)


@pytest.mark.parametrize("name", ["qwen", "llama 3", "smollm", "prefix space"])
def test_reads_the_format_that_the_peer_saves(dlm, tmp_path, name):
    path = save(tmp_path, bpe(PAIRS, **{**PIPELINES, **VARIANTS}[name]))
    tokenizers.Tokenizer.from_file(str(path)).save(str(path))
    assert json.loads(path.read_text())["version"] == "2.0"
    assert_same_ids(dlm, path, RANDOM_TEXTS[:300])


def quick_tour(specials=("[UNK]", "[SEP]"), unknown="[UNK]"):
    """A BPE over characters, as the package's quick tour trains it."""
    pairs = [["t", "h"], ["th", "e"], ["中", "文"], ["a", "b"], ["ab", "ab"], ["2", "0"]]
    tokens = [*specials, *"thesab0247.'中文😀", *(a + b for a, b in pairs)]
    model = {
        "type": "BPE",
        "unk_token": unknown,
        "vocab": {t: i for i, t in enumerate(tokens)},
        "merges": pairs,
    }
    return {
        "version": "1.0",
        "added_tokens": [added(token, id, special=True) for id, token in enumerate(specials)],
        "normalizer": TOUR_NORMALIZER,
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model,
    }


@pytest.mark.parametrize("unknown", ["[UNK]", None])
def test_a_bpe_over_characters_matches(dlm, tmp_path, unknown):
    path = save(tmp_path, quick_tour(unknown=unknown))
    rows = [encoding.ids for encoding in assert_same_ids(dlm, path, RANDOM_TEXTS)]
    assert decode(dlm, path, rows) == list(map(peer_of(path).decode, rows))


@pytest.mark.parametrize(
    ("model", "files"),
    [
        ("google-bert/bert-base-uncased", ["vocab.txt"]),
        ("google-bert/bert-base-cased", ["vocab.txt"]),
        ("google-bert/bert-base-cased", ["vocab.txt", "tokenizer_config.json"]),
        ("FacebookAI/roberta-base", ["vocab.json", "merges.txt"]),
    ],
)
def test_a_folder_with_only_a_vocabulary_gives_the_published_ids(dlm, tmp_path, model, files):
    for file in files:
        (tmp_path / file).symlink_to(download(model, file))
    expected = encode(dlm, download(model, "tokenizer.json"), RANDOM_TEXTS)
    assert encode(dlm, tmp_path, RANDOM_TEXTS) == expected


@pytest.mark.parametrize(
    ("file", "end"), [("tokenizer_config.json", "<stop>"), ("special_tokens_map.json", {"content": "<stop>"})]
)
def test_an_end_token_that_the_settings_name_is_stored_with_the_tokenizer(dlm, tmp_path, file, end):
    path, text = save(tmp_path, quick_tour(["[UNK]", "<go>", "<stop>"])), tmp_path / "text.txt"
    text.write_text("the\n")
    flags = ["--tokenizer", path, "--valid-share", 0, "--out", tmp_path / "shards"]
    assert "tokenizer_config.json" in dlm("data", text, *flags, status=2).stderr
    (tmp_path / file).write_text(json.dumps({"bos_token": "<go>", "eos_token": end}))
    dlm("data", text, *flags)
    framed = peer_of(tmp_path / "shards/tokenizer.json").encode("the").ids
    assert framed == [1, quick_tour(["[UNK]", "<go>", "<stop>"])["model"]["vocab"]["the"], 2]
    assert list((tmp_path / "shards/train-00000.shard").read_bytes()[24:30:2]) == framed


def test_published_tokenizers_match_on_random_unicode(dlm, published):
    assert_same_ids(dlm, published, RANDOM_TEXTS)


def test_published_tokenizers_match_on_real_text(dlm, published, real_texts):
    assert_same_ids(dlm, published, real_texts)


def test_published_tokenizers_decode_any_ids_alike(dlm, published):
    peer, generator = peer_of(published), random.Random(3)
    limits = [300, 3000, peer.get_vocab_size()]
    rows = [[generator.randrange(generator.choice(limits)) for _ in range(i % 20)] for i in range(1000)]
    theirs = [peer.decode(ids) for ids in rows]
    if "WordPiece" in Path(published).read_text():  # transformers then joins apostrophes too
        theirs = [re.sub(r" (n't|'m|'s|'ve|'re)", r"\1", text.replace(" ' ", "'")) for text in theirs]
    assert decode(dlm, published, rows) == theirs


def test_a_trained_tokenizer_loads_in_the_peer_and_loses_nothing(dlm, tmp_path):
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": f"x{text}x"}) + "\n" for text in RANDOM_TEXTS[:500]))
    dlm("data", corpus, "--out", tmp_path / "shards", "--vocabulary", 600)
    path = tmp_path / "shards" / "tokenizer.json"
    assert peer_of(path).get_vocab_size() == 600
    rows = [encoding.ids for encoding in assert_same_ids(dlm, path, RANDOM_TEXTS)]
    assert decode(dlm, path.parent, rows) == RANDOM_TEXTS


def test_each_line_gives_a_line(dlm, tmp_path):
    path, text = save(tmp_path, bpe([["a", "b"]])), tmp_path / "text.txt"
    text.write_bytes(b"\xef\xbb\xbfab!\r\n\r\n\r\nb")
    assert dlm("tokenize", "--tokenizer", path, text).stdout == "256 0\n\n\n65\n"
    assert dlm("tokenize", "--tokenizer", path, input="").stdout == ""
    line_feed = ALPHABET.index("Ċ")
    assert dlm("tokenize", "--tokenizer", path, "--decode", input=f"256 {line_feed} 0\n").stdout == "ab\\n!\n"


@pytest.mark.parametrize(
    "flag, lines, message",
    [
        ("--quoted", '"a"\nb\n', "standard input:2: not a JSON string"),
        ("--decode", "1\n2 256\n", "standard input:2: word 2 is not an id from 0 to 255"),
        ("--decode", "99999999999\n", "standard input:1: word 1 is not an id"),
    ],
)
def test_a_bad_line_is_named(dlm, tmp_path, flag, lines, message):
    assert (
        message in dlm("tokenize", "--tokenizer", save(tmp_path, bpe()), flag, input=lines, status=2).stderr
    )


@pytest.mark.parametrize(
    "parts, message",
    [
        ({"model": {"type": "Unigram"}}, "model: Unigram is not supported"),
        ({"model": {"byte_fallback": True}}, "model: byte_fallback is not supported"),
        ({"model": {"dropout": 0.1}}, "model: dropout is not supported"),
        ({"model": {"end_of_word_suffix": "</w>"}}, "model: BPE with end_of_word_suffix is not supported"),
        ({"model": {"merges": ["a b"]}}, "model.merges[0]: ab is not in the vocabulary"),
        (
            {"model": {"vocab": {"a": 1 << 20}}},
            "model.vocab: the id of a must be a whole number below 1048576",
        ),
        ({"normalizer": {"type": "NFKC"}}, "normalizer: NFKC is not supported"),
        ({"pre_tokenizer": None}, "decoder: ByteLevel with a BPE model is not supported"),
        (
            {"pre_tokenizer": sequence({"type": "Metaspace"})},
            "pre_tokenizer.pretokenizers[0]: Metaspace is not",
        ),
        ({"pre_tokenizer": split(r"\w+")}, r"pre_tokenizer: Split with the pattern \w+ is not supported"),
        ({"pre_tokenizer": split(QWEN_PATTERN, invert=True)}, "pre_tokenizer: Split with invert is not"),
        ({"decoder": {"type": "CTC"}}, "decoder: CTC with a BPE model is not supported"),
        ({"added_tokens": [added("xy", 256, lstrip=True)]}, "added_tokens[0]: lstrip on a token that is not"),
        ({"version": "3.0"}, "version: 3.0 is not supported"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(dlm, tmp_path, parts, message):
    path = save(tmp_path, bpe(**parts))
    error = dlm("tokenize", "--tokenizer", path, input="", status=2).stderr
    assert error.startswith(f"dlm: {path}: {message}") and error.count("\n") == 1


class Hub(http.server.BaseHTTPRequestHandler):
    """Knows one file, of the model owner/model."""

    FILE = json.dumps(bpe(added_tokens=[added("<|endoftext|>", 256, special=True)])).encode()

    def do_HEAD(self):
        self.server.requests.append(self.path)
        found = self.path == "/owner/model/resolve/main/tokenizer.json"
        self.send_response(200 if found else 404)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(self.FILE).hexdigest()}
        for name, value in (headers if found else {"X-Error-Code": "RepoNotFound"}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(self.FILE) * found))
        self.end_headers()
        return found

    def do_GET(self):
        self.wfile.write(self.FILE * self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def by_name(dlm, tmp_path, hub):
    """Tokenises "!" with an empty cache, the real client and the hub above."""

    def run(name, status=0, **variables):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "W": str(tmp_path),
            "HF_HOME": "$W/hf",
            **variables,
        }
        return dlm("tokenize", f"--tokenizer={name}", input="!\n", env=env, cwd=tmp_path, status=status)

    return run


def test_a_model_is_fetched_once_and_then_needs_no_network(by_name, hub, tmp_path):
    assert "HF_HUB_OFFLINE" in by_name("owner/model", status=2, HF_HUB_OFFLINE="1").stderr
    assert not hub.requests
    assert by_name("owner/model").stdout == "0\n"
    assert (tmp_path / "hf/hub/models--owner--model").is_dir()
    hub.requests.clear()
    assert by_name("owner/model").stdout == "0\n"
    assert not hub.requests


def test_a_failed_fetch_says_why(by_name):
    error = by_name("owner/other", status=2).stderr
    assert (
        "fetching its tokenizer.json failed" in error
        and "not found" in error.lower()
        and error.count("\n") == 1
    )
    assert "pip install huggingface_hub" in by_name("owner/model", status=2, PATH="nowhere").stderr


@pytest.mark.parametrize("name", ["--help", "a b", "a;b", "../a", "a/b/c", "missing.json", "runs/typo"])
def test_what_is_no_model_name_is_never_fetched(by_name, hub, tmp_path, name):
    (tmp_path / "runs").mkdir()
    assert f"{name}: cannot read" in by_name(name, status=2).stderr
    assert not hub.requests
