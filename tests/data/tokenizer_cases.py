"""Small tokenizers with the pipelines of well-known models, written as their folders."""

import json

from kvlab.data.tokenizer_files import load_tokenizer

UNK, BOS, EOS = range(3)
_SPECIAL = ["<unk>", "<s>", "</s>"]
_MERGES = [["o", "k"], ["a", "a"], ["aa", "aa"], ["t", "h"], ["th", "e"], ["0", "0"]]
_LLAMA_2_DECODER = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        *({"type": "ByteFallback"}, {"type": "Fuse"}),
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ],
}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
KINDS = ["llama2", "metaspace", "gpt2", "llama3"]


def _bpe(alphabet, space, **options):
    merges = [*_MERGES, [space, "ok"], [space, "the"], [space, space]]
    words = [*_SPECIAL, *alphabet, *map("".join, merges)]
    vocab = {word: index for index, word in enumerate(words)}
    return {"type": "BPE", "vocab": vocab, "merges": merges, **options}


def _pipeline(kind):
    if kind in ("gpt2", "llama3"):
        shown = [*range(33, 127), *range(161, 173), *range(174, 324)]  # GPT-2's 256 characters
        splitter = _BYTE_LEVEL | {"use_regex": kind == "gpt2"}
        if kind == "llama3":
            pattern = {"Regex": r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"}
            split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
            splitter = {"type": "Sequence", "pretokenizers": [split, splitter]}
        model = _bpe(map(chr, shown), "Ġ")
        return {"pre_tokenizer": splitter, "model": model, "decoder": _BYTE_LEVEL}
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    model = _bpe(alphabet, "▁", byte_fallback=True, unk_token="<unk>")
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normalizers = [{"type": "Prepend", "prepend": "▁"}, spaces]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    start = {
        "llama2": {"normalizer": {"type": "Sequence", "normalizers": normalizers}},
        "metaspace": {"pre_tokenizer": metaspace},
    }
    return start[kind] | {"model": model, "decoder": _LLAMA_2_DECODER}


def write_tokenizer(folder, kind="llama2", adds="<s> $", **settings):
    """`adds` is the post-processor's template, in which $ is the text."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": n, "content": x, "special": True, **flags} for n, x in enumerate(_SPECIAL)]
    template = [
        {"Sequence": {"id": "A", "type_id": 0}}
        if x == "$"
        else {"SpecialToken": {"id": x, "type_id": 0}}
        for x in adds.split()
    ]
    processor = {
        "type": "TemplateProcessing",
        "single": template,
        "pair": [*template, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {x: {"id": x, "ids": [n], "tokens": [x]} for n, x in enumerate(_SPECIAL)},
    }
    definition = {"version": "1.0", "added_tokens": added, **_pipeline(kind)}
    definition["post_processor"] = None if adds == "$" else processor
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return load_tokenizer(folder)
