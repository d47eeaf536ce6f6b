"""Compares texts: by edits, by words, or as short answers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from rapidfuzz.distance import LCSseq, Levenshtein

_LEAD_IN = re.compile(r"\b(?:answer|(?:correct|best) (?:option|choice))\**(?: is\b:?|:)", re.IGNORECASE)
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*+)\}")
_REFUSAL = re.compile(
    r"\b(?:can ?not|can't|can tell|unable|unsure|not sure|(?:not|n't) know"
    r"|no (?:idea|clue|way|answer|comment|image))\b",
    re.IGNORECASE,
)
_WRAPPING = " \t\r\n.,;:!?*_`\"'()[]\u2018\u2019\u201c\u201d\u3002"
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")  # Chinese has no spaces
_MOST_WORDS_STEMMED = 2000
_SHORTEST_PIECE = 256
_LONGEST_PIECE = 288


def normalise_text(
    text: str,
    *,
    unicode: Literal["NFC", "NFKC", "none"] = "NFC",
    case_sensitive: bool = True,
    whitespace: Literal["collapse", "keep", "remove"] = "collapse",
) -> str:
    """Returns the text in a form for comparing. White space at its two ends is always removed."""
    if unicode != "none" and not text.isascii():
        text = "".join(unicodedata.normalize(unicode, piece) for piece in _pieces(text))
    if not case_sensitive:
        text = text.casefold()
    if whitespace == "keep":
        return text.strip()
    separator = " " if whitespace == "collapse" else ""
    return separator.join(text.split())


def _pieces(text: str) -> Iterator[str]:
    """Cuts the text between characters, because normalising is quadratic in the length of a run of accents."""
    start = 0
    while start < len(text):
        end = start + _SHORTEST_PIECE
        while end < min(len(text), start + _LONGEST_PIECE) and unicodedata.combining(text[end]):
            end += 1
        yield text[start:end]
        start = end


@lru_cache(maxsize=256)
def normalise_name(name: str) -> str:
    """Returns the name of a class or an action in a form for comparing: "Tabby_Cat" becomes "tabby cat"."""
    spaced = _folded(name).replace("_", " ").replace("-", " ")
    return " ".join(spaced.split()) or name


def _folded(text: str) -> str:
    return normalise_text(text, unicode="NFKC", case_sensitive=False)


def edit_similarity(answer: str, label: str) -> float:
    """Returns 1 - edits / the longer length, so that padding or repeating the text costs."""
    return 1 - Levenshtein.distance(answer, label) / max(len(answer), len(label), 1)


def text_equal(answer: str, label: str, *, as_names: bool = False) -> bool:
    """Tells whether a word or a short phrase says the same as the label.

    Case, a lead-in such as "The answer is", a leading article and the punctuation around it are ignored. With
    `as_names`, "_" and "-" also count as spaces.
    """
    if as_names:
        return normalise_name(short_text(answer)) == normalise_name(short_text(label))
    return short_text(answer) == short_text(label)


def without_lead_in(answer: str) -> str:
    """Returns what follows "the answer is" or its like, where that comes once."""
    pieces = _LEAD_IN.split(answer, maxsplit=2)
    return (pieces[1] if len(pieces) == 2 else answer).strip(" \t\r\n*")


def without_latex_text(answer: str) -> str:
    return _LATEX_TEXT.sub(r"\1", answer)


def is_refusal(answer: str) -> bool:
    """Tells whether the answer is "no idea" or its like, which must not be read as a no, a zero or an empty image."""
    return bool(_REFUSAL.search(answer))


def short_text(text: str) -> str:
    """Returns the text without case, a lead-in, a leading article, or the punctuation around it."""
    whole = _folded(without_latex_text(text))
    return re.sub(r"^(?:a|an|the) ", "", without_lead_in(whole).strip(_WRAPPING)) or whole


def words(text: str) -> list[str]:
    """Returns the words in lower case. Each Chinese or Japanese character counts as one."""
    text = _folded(text)
    return _WORD.findall(text) or text.split()


def word_f1(answer: str, label: str) -> float:
    """Returns the F1 of the two texts' words, whatever their order and case."""
    return _overlap_f1(words(answer), words(label))


def rouge(answer: str, label: str) -> float:
    """Returns the mean F-measure of ROUGE-1, ROUGE-2 and ROUGE-L on stemmed words. A one-word label has no ROUGE-2."""
    answer_words = _stemmed_words(answer)
    label_words = _stemmed_words(label)
    common_subsequence = LCSseq.similarity(answer_words, label_words)
    scores = [_overlap_f1(answer_words, label_words), _f1(common_subsequence, len(answer_words), len(label_words))]
    if len(label_words) > 1:
        scores.append(_overlap_f1(list(pairwise(answer_words)), list(pairwise(label_words))))
    return sum(scores) / len(scores)


def _stemmed_words(text: str) -> list[str]:
    import snowballstemmer  # slow to import

    stem = snowballstemmer.stemmer("porter").stemWord
    stems = []
    for position, word in enumerate(words(text)):
        is_stemmed = 3 < len(word) < 40 and position < _MOST_WORDS_STEMMED
        stems.append(stem(word) if is_stemmed else word)
    return stems


def _overlap_f1(first: Sequence[Hashable], second: Sequence[Hashable]) -> float:
    return _f1((Counter(first) & Counter(second)).total(), len(first), len(second))


def _f1(common: int, first: int, second: int) -> float:
    return 2 * common / (first + second) if first + second else 1.0
