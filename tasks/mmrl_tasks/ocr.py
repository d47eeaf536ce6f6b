"""Read the text."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field
from rapidfuzz.distance import Levenshtein

from mmrl import Context, Group, Message, Sample, Score, Task
from mmrl_rewards import edit_similarity, normalise_text
from mmrl_tasks.common import label_error, mean_parts


class Ocr(Task):
    """Asks for the text in an image, and rewards its edit similarity to the label."""

    class Options(Task.Options):
        unicode: Literal["NFC", "NFKC", "none"] = "NFC"
        case_sensitive: bool = True
        whitespace: Literal["collapse", "keep", "remove"] = "collapse"
        correct_at: float = Field(default=0.9, gt=0, le=1)

    def check(self, sample: Sample, context: Context) -> None:
        if not sample.labelled:
            raise ValueError("`answer` is missing")
        if type(sample.answer) not in (str, int):  # as a float, 9.00 has already lost its zeros
            raise label_error('text in quotes, such as "9.00"', sample.answer)

    def prompt(self, sample: Sample, context: Context) -> str | list[Message]:
        return super().prompt(sample, context) or "Read the text in the image."

    def instruction(self, sample: Sample, context: Context) -> str:
        return "Answer with only the text, exactly as written."

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        text = _normalised(answer, context)
        true_text = _normalised(str(sample.answer), context)
        return Score(edit_similarity(text, true_text), {"exact": float(text == true_text)})

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        """Returns the share of exact answers, and the character and word error rates of the whole source."""
        character_pairs = []
        word_pairs = []
        for group in groups:
            true_text = _normalised(str(group.sample.answer), group.context)
            for completion in group.completions:
                text = _normalised(completion.answer or "", group.context)
                character_pairs.append((text, true_text))
                word_pairs.append((text.split(), true_text.split()))
        return mean_parts(groups, "exact") | {"cer": _error_rate(character_pairs), "wer": _error_rate(word_pairs)}

    def draw(self, sample: Sample, answer: str, context: Context) -> tuple[str, str] | None:
        if not sample.labelled:
            return None
        return _normalised(answer, context), _normalised(str(sample.answer), context)


def _normalised(text: str, context: Context) -> str:
    options = context.options
    return normalise_text(
        text, unicode=options.unicode, case_sensitive=options.case_sensitive, whitespace=options.whitespace
    )


def _error_rate(pairs: Sequence[tuple[Sequence[str], Sequence[str]]]) -> float:
    """Returns all edits between the (answer, label) pairs, divided by the length of all labels."""
    edits = sum(Levenshtein.distance(answer, label) for answer, label in pairs)
    length = sum(len(label) for _, label in pairs)
    return edits / max(1, length)
