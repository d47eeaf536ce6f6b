"""Read the text."""

from collections.abc import Sequence

from pydantic import Field

from mmrl import Context, Group, Message, Sample, Score, Task
from mmrl_rewards.text import UnicodeForm, Whitespace, edit_distance, edit_similarity, normalise
from mmrl_tasks._labels import label_as_written, part_means, wrong_label


class Ocr(Task):
    class Options(Task.Options):
        unicode: UnicodeForm = "NFC"
        case_sensitive: bool = True
        whitespace: Whitespace = "collapse"
        correct_at: float = Field(default=0.9, gt=0, le=1)

    def check(self, sample: Sample, context: Context) -> None:
        if type(label_as_written(sample)) not in (str, int):
            raise wrong_label('text in quotes, such as "9.00"', sample.answer)

    def prompt(self, sample: Sample, context: Context) -> str | list[Message]:
        return super().prompt(sample, context) or "Read the text in the image."

    def instruction(self, sample: Sample, context: Context) -> str:
        return "Answer with only the text, exactly as written."

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        read, true = _comparable(answer, sample, context)
        return Score(edit_similarity(read, true), {"exact": read == true})

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        """Error rates are over the whole source: all edits, divided by the length of all labels."""
        pairs = [_comparable(each.answer or "", g.sample, g.context) for g in groups for each in g.completions]
        by_word = [(read.split(), true.split()) for read, true in pairs]
        return part_means(groups, "exact") | {"cer": _error_rate(pairs), "wer": _error_rate(by_word)}

    def draw(self, sample: Sample, answer: str, context: Context) -> tuple[str, str] | None:
        return _comparable(answer, sample, context) if sample.labelled else None


def _comparable(answer: str, sample: Sample, context: Context) -> tuple[str, str]:
    rules = context.options.unicode, context.options.case_sensitive, context.options.whitespace
    return normalise(answer, *rules), normalise(str(sample.answer), *rules)


def _error_rate(pairs: Sequence[tuple[Sequence[str], Sequence[str]]]) -> float:
    return sum(edit_distance(*pair) for pair in pairs) / max(1, sum(len(true) for _, true in pairs))
