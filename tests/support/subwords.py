"""Tiny tokenizers of the three usual kinds, which split most words into several tokens."""

KINDS = ("wordpiece", "byte_level", "sentencepiece")
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.,!?@#'-[]<>/é北京上海我住在"
_PIECES = ("in", "an", "er", "is", "on", "the", "met", "北京")


def tokenizer(kind):
    """It works as BERT's, RoBERTa's or XLM-R's does, and has their special tokens."""
    import tokenizers as library
    import transformers

    pieces, names = [*_LETTERS, *_PIECES], ("cls_token", "pad_token", "sep_token", "unk_token")
    special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"] if kind == "wordpiece" else ["<s>", "<pad>", "</s>", "<unk>"]
    if kind == "wordpiece":
        words = [*special, *pieces, *(f"##{piece}" for piece in pieces)]
        backend = library.Tokenizer(library.models.WordPiece(_numbered(words), unk_token="[UNK]"))
        backend.normalizer = library.normalizers.BertNormalizer(lowercase=False, strip_accents=True)
        backend.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
        backend.decoder = library.decoders.WordPiece()
    elif kind == "byte_level":
        merges = [*(("Ġ", letter) for letter in _LETTERS[:40]), ("i", "n"), ("a", "n"), ("e", "r"), ("i", "s")]
        words = [*special, *sorted(library.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        backend = library.Tokenizer(library.models.BPE(_numbered(words), merges))
        backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = library.decoders.ByteLevel()
    else:
        words = [*special, "▁", *pieces, *(f"▁{letter}" for letter in _LETTERS[:40])]
        backend = library.Tokenizer(library.models.Unigram([(word, -1.0) for word in words], 3))
        backend.normalizer = library.normalizers.NFKC()
        backend.pre_tokenizer = library.pre_tokenizers.Metaspace()
        backend.decoder = library.decoders.Metaspace()
    ends = ((special[2], 2), (special[0], 0))
    processing = library.processors.BertProcessing if kind == "wordpiece" else library.processors.RobertaProcessing
    backend.post_processor = processing(*ends, **({} if kind == "wordpiece" else {"add_prefix_space": False}))
    inputs = ["input_ids", *(["token_type_ids"] if kind == "wordpiece" else []), "attention_mask"]
    tokens = dict(zip(names, special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **tokens)


def _numbered(words):
    return {word: number for number, word in enumerate(words)}
