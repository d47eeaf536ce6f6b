"""Compares texts: by edits, by words, or as short answers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from rapidfuzz.distance import LCSseq, Levenshtein

UnicodeForm = Literal["NFC", "NFKC", "none"]
Whitespace = Literal["collapse", "keep", "remove"]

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


def normalise(
    text: str, unicode: UnicodeForm = "NFC", case_sensitive: bool = True, whitespace: Whitespace = "collapse"
) -> str:
    if unicode != "none" and not text.isascii():
        text = "".join(unicodedata.normalize(unicode, piece) for piece in _pieces(text))
    text = text if case_sensitive else text.casefold()
    return text.strip() if whitespace == "keep" else (" " if whitespace == "collapse" else "").join(text.split())


def _pieces(text: str) -> Iterable[str]:
    """Cuts between characters, because normalising is quadratic in the length of a run of accents."""
    start = 0
    while start < len(text):
        ends = range(start + 256, min(len(text), start + 288))
        end = next((end for end in ends if not unicodedata.combining(text[end])), start + 288)
        yield text[start:end]
        start = end


def edit_distance(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    return Levenshtein.distance(first, second)


def edit_similarity(answer: str, label: str) -> float:
    """1 - edits / the longer length, so that padding or repeating the text costs."""
    return 1 - edit_distance(answer, label) / max(len(answer), len(label), 1)


def anls(answer: str, label: str) -> float:
    """DocVQA's measure: the edit similarity without case, or 0 where that is no more than a half."""
    similarity = edit_similarity(*(normalise(text, case_sensitive=False) for text in (answer, label)))
    return similarity if similarity > 0.5 else 0.0


def without_lead_in(answer: str) -> str:
    """What follows "the answer is" or its like, where that comes once."""
    pieces = _LEAD_IN.split(answer, maxsplit=2)
    return (pieces[1] if len(pieces) == 2 else answer).strip(" \t\r\n*")


def without_latex_text(answer: str) -> str:
    return _LATEX_TEXT.sub(r"\1", answer)


def is_refusal(answer: str) -> bool:
    """To say "no idea" is not a no, a zero or an empty image."""
    return bool(_REFUSAL.search(answer))


def short_text(text: str) -> str:
    """Without case, a lead-in, a leading article, or the punctuation around it."""
    whole = normalise(without_latex_text(text), "NFKC", case_sensitive=False)
    return re.sub(r"^(?:a|an|the) ", "", without_lead_in(whole).strip(_WRAPPING)) or whole


@lru_cache(maxsize=256)
def class_name(text: str) -> str:
    return " ".join(normalise(text, "NFKC", case_sensitive=False).replace("_", " ").replace("-", " ").split()) or text


def words(text: str) -> list[str]:
    text = normalise(text, "NFKC", case_sensitive=False)
    return _WORD.findall(text) or text.split()


def word_f1(answer: str, label: str) -> float:
    return _overlap_f1(words(answer), words(label))


def rouge(answer: str, label: str) -> float:
    """The mean F-measure of ROUGE-1, ROUGE-2 and ROUGE-L on stemmed words. A one-word label has no ROUGE-2."""
    import snowballstemmer  # slow to import

    stem = snowballstemmer.stemmer("porter").stemWord
    first, second = (
        [
            stem(word) if 3 < len(word) < 40 and number < _MOST_WORDS_STEMMED else word
            for number, word in enumerate(each)
        ]
        for each in (words(answer), words(label))
    )
    scores = [_overlap_f1(first, second), _f1(LCSseq.similarity(first, second), len(first), len(second))]
    if len(second) > 1:
        scores.append(_overlap_f1(list(pairwise(first)), list(pairwise(second))))
    return sum(scores) / len(scores)


def _overlap_f1(first: Sequence[Hashable], second: Sequence[Hashable]) -> float:
    return _f1((Counter(first) & Counter(second)).total(), len(first), len(second))


def _f1(common: int, first: int, second: int) -> float:
    return 2 * common / (first + second) if first + second else 1.0
