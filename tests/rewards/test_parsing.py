import sys

import pytest

import mmrl_rewards as rewards
from mmrl_rewards import Region

BOX = (48.0, 240.0, 195.0, 371.0)


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        (" 3 ", "3"),
        ("<think>4</think>3", "3"),
        ("4</think>\n<answer>\n3\n</answer>", "3"),
        ("<think><answer>4</answer></think><answer>3</answer>", "3"),
        ("So <answer>it is \\boxed{\\frac{1}{2}}</answer> \\boxed{4}", "\\frac{1}{2}"),
        ("\\boxed{\\{1\\}}", "\\{1\\}"),
        ("<think>3</think>", ""),
        ("<think>3", None),
        ("<answer>3</answer><think>", None),
        ("<answer>3</answer><answer>4</answer>", None),
        ("<answer>3</answer><answer>4", None),
        ("</answer>3<answer>", None),
        ("\\boxed{3} \\boxed{4}", None),
        ("\\boxed{3", None),
        ("\\boxed{3}, so \\boxed{3}", "3"),
        ("<answer>3</answer><answer> 3 </answer>", "3"),
        ("<thinking>4</thinking>3", "3"),
        ("<think>4</thinking>3", None),
        ("Four, or is it? Answer: 3", "Four, or is it? Answer: 3"),  # a plugin may have its own way to read that
    ],
)
def test_the_answer(completion, answer):
    assert rewards.extract_answer(completion) == answer


@pytest.mark.parametrize("opened", [True, False, None])
@pytest.mark.parametrize(
    "thought",
    [
        "The final answer goes inside <answer> </answer>.\n",
        "I must use <think> </think> and then answer.\n",
        "Reason inside <think> </think>, then <answer>2</answer>. Again: <think> </think>. It is 1.",
        "It ends with </think>, so <answer>",
        "Perhaps <answer>3</answer>. Use <think> </think>. So 1.",
    ],
)
def test_tags_that_the_reasoning_quotes_cost_nothing(thought, opened):
    completion = ("<think>" if opened is False else "") + f"{thought}</think>\n\n<answer>1</answer>"
    assert rewards.extract_answer(completion, opened) == "1" and rewards.has_thinking_format(completion, opened)
    assert not rewards.has_thinking_format(f"{completion}<answer>1</answer>", opened)
    assert rewards.extract_answer(f"{completion}<answer>2</answer>", opened) is None


def test_a_quoted_opening_tag_after_a_quoted_pair_starts_no_second_block():
    reply = "Use <think> </think>, then <answer> </answer>. I write in <think> now.</think><answer>1</answer>"
    for completion, opened in (reply, True), (f"<think>{reply}", False), (f"<think>{reply}", None):
        assert rewards.extract_answer(completion, opened) == "1" and rewards.has_thinking_format(completion, opened)


def test_reasoning_that_the_template_opened():
    assert rewards.extract_answer("3", think_opened=True) is None
    assert rewards.has_thinking_format("hm</think><answer>3</answer>", think_opened=True)
    assert not rewards.has_thinking_format("hm</think><answer>3</answer>", think_opened=False)


@pytest.mark.parametrize(
    ("completion", "passes"),
    [
        ("<think>a</think><answer>3</answer>", True),
        ("\n<think>\na\nb\n</think>\n\n<answer>\n3\n</answer>\n", True),
        ("<answer>3</answer>", False),
        ("<think>a</think> so <answer>3</answer>", False),
        ("<think>a</think><answer>3</answer> or 4", False),
        ("<think>a<answer>3</think></answer>", False),
        ("<think>a</think><think>b</think><answer>3</answer>", False),
        ("<anything", False),
    ],
)
def test_the_thinking_format(completion, passes):
    assert rewards.has_thinking_format(completion) == passes


@pytest.mark.parametrize(
    "answer",
    [
        "[48, 240, 195, 371]",
        "48, 240, 195, 371",
        "The dog's box (the left one) is [48.0, 240, 1.95e2, 371].",
        '```json\n[\n\t{"bbox_2d": [48, 240, 195, 371], "label": "a [1, 2] dog"}\n]\n```',
        "{'bbox_2d': [48, 240, 195, 371,], 'label': 'dog',}",
        '{bbox: ["48", "240", "195", "371"]}',
        '{"objects": [{"x1": 48, "y1": 240, "x2": 195, "y2": 371}]}',
        "<|object_ref_start|>dog<|object_ref_end|><|box_start|>(48,240),(195,371)<|box_end|>",
        "<ref>dog</ref><box>[[48,240,195,371]]</box>",
    ],
)
def test_a_box_in_any_syntax(answer):
    assert [region.coordinates for region in rewards.parse_boxes(answer)] == [BOX]


def test_native_syntax_keeps_each_boxs_label():
    text = "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(1,2),(3,4)<|box_end|>"
    text += "<|box_start|>(5,6),(7,8)<|box_end|>"
    found = rewards.parse_boxes(text + "<ref>dog</ref><box>[[48,240,195,371]]</box>")
    assert found == [Region((1, 2, 3, 4), "cat"), Region((5, 6, 7, 8), "cat"), Region(BOX, "dog")]


@pytest.mark.parametrize("answer", ["[]", "null", "None", "```json\n[]\n```", "No such object.", "There are none."])
def test_saying_that_there_is_nothing(answer):
    assert rewards.parse_boxes(answer) == []


@pytest.mark.parametrize(
    "answer",
    [
        *("", "I cannot tell", "no idea", "[1, 2, 3]", "[1, 2, 3, 4, 5]", "[1, 2, 3, 4", "[1, 2, 3, 4)", "{}"),
        *("[NaN, 2, 3, 4]", "[1, 2, 3, 1e999]", f"[1, 2, 3, {'9' * 5000}]", "[true, 2, 3, 4]", "[" * 100 + "]" * 100),
        '{"bbox_2d": [1, 2, 3, 4], "bbox_2d": [5, 6, 7, 8]}',
    ],
    ids=lambda text: text[:30],
)
def test_what_is_not_a_box(answer):
    assert rewards.parse_boxes(answer) is None


@pytest.mark.parametrize(
    ("answer", "count"),
    [
        *((text, 3) for text in ["3", "three", "There are 3 dogs.", "**3**", "3.0", "Three (3)", "count: 3."]),
        *((text, 0) for text in ["0", "none", "There are no dogs.", "No dogs."]),
        ("twenty-one", 21),
        ("one hundred and five", 105),
        ("1,200", 1200),
        *(
            (text, None)
            for text in ["3 or 4", "3-4", "3, 4", "3 or more", "at least 3", "not 3", "3+", ">3", "-3", "3.5"]
        ),
        *((text, None) for text in ["", "many", "no idea", "nan", "9" * 5000, "someone"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_counts(answer, count):
    assert rewards.parse_count(answer) == count


@pytest.mark.parametrize(
    ("answer", "number"), [("-2.5", -2.5), ("$1,234.50", 1234.5), ("12%", 12), (".5", 0.5), ("1/4", 0.25)]
)
def test_numbers(answer, number):
    assert rewards.parse_number(answer) == number


CHOICES = ["a car", "a bicycle", "a bus", "a red bicycle"]


@pytest.mark.parametrize(
    "answer",
    [
        "B",
        "b",
        "(B)",
        "B.",
        "**B**",
        "B. a bicycle",
        "(B) Bicycle.",
        "A bicycle",
        "The answer is B.",
        "Option B",
        "\\text{B}",
        "Therefore, the answer is B.",
        "It has pedals.\n\n**Answer**: B",
        "B (a bicycle)",
        "B. I can see pedals.",
    ],
)
def test_one_choice(answer):
    assert rewards.parse_choice(answer, CHOICES) == "B"


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "E",
        "B or C",
        "B, C",
        "ABCD",
        "B) c d a",
        "B. a, c, d",
        "B. A also",
        "Answer: A. Answer: B",
        "B. C. D.",
        "b) c)",
        "B\nC",
        "B. a car",
        "B. a bicycle C. a bus",
        "a bicycle or a bus",
        "A big lorry",
    ],
)
def test_what_is_not_one_choice(answer):
    assert rewards.parse_choice(answer, CHOICES) is None


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("Yes.", True),
        ("no, there is no dog", False),
        ("yes no", None),
        ("yes or", None),
        ("I know", None),
        ("eyes", None),
        ("", None),
    ],
)
def test_yes_and_no_are_words_not_substrings(answer, verdict):
    assert rewards.parse_yes_no(answer) is verdict


@pytest.mark.parametrize(
    "answer",
    [
        "[2.5, 67]",
        "2.5-67",
        "2.5s - 67s",
        "from 0:02.5 to 1:07",
        '{"start_time": "2.5", "end_time": "67.0"}',
        '{"end": 67, "start": 2.5}',
    ],
)
def test_spans(answer):
    assert rewards.parse_span(answer) == (2.5, 67)


def test_what_is_not_one_span_or_order():
    assert {
        rewards.parse_span(text) for text in ["3", "[1, 2] or [3, 4]", "1 or 2", "[nan, 2]", "[1, " + "9" * 400]
    } == {None}
    wrong = ["1, 1, 1", "1, 2", "1, 2, 3, 1", "0, 1, 2", "1, 2, 9", "1, 2, 3.5", "1, -2, 3"]
    assert {rewards.parse_permutation(text, 3) for text in wrong} == {None}
    assert rewards.parse_permutation("[2, 3,\n1].", 3) == [2, 3, 1]


def test_actions():
    assert rewards.parse_action("[{'action': 'Click', 'point': [1, 2], 'input_text': 'x'}]") == rewards.Action(
        "click", (1, 2), "x"
    )
    assert rewards.parse_action('[{"action": "click"}, {"action": "type"}]') is None
    assert rewards.parse_action('{"action": "click", "point": [[1, 2], [3, 4]]}') is None


def test_text_is_never_executed(tmp_path):
    call = f"__import__('os').mkdir('{tmp_path}/made')"
    compiled, watching = [], [True]
    sys.addaudithook(lambda event, args: watching and event == "compile" and compiled.append(str(args[0])))
    for text in (
        call,
        f"[{call}, 1, 2, 3]",
        f"{{'action': {call}}}",
        f"$\\text{{{call}}}$",
        f"1+{call}",
        f"\\operatorname{{{call}}}",
    ):
        assert not any([rewards.parse_boxes(text), rewards.parse_action(text), rewards.maths_equal(text, "123456")])
    watching.clear()
    assert not [source for source in compiled if "/made" in source]
    assert not (tmp_path / "made").exists()
