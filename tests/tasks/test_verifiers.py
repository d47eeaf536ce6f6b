"""What each task pays for. Most of the cases that score 0 are paid for by some published verifier."""

import json

import pytest

from helpers import noise
from mmrl import Context, Frame, Sample, UserError
from mmrl.core.registry import TASKS
from mmrl.testing import score

BOX = [100, 100, 200, 200]
DOGS = [{"label": "dog", "box": BOX}, {"label": "dog", "box": [300, 100, 400, 200]}]
CLICK, TYPE = {"action": "click", "box": BOX}, {"action": "type", "text": "cheap red shoes"}


def boxes(*items):
    return json.dumps([{"bbox_2d": box, "label": label} for label, box in items])


def accuracy(task, label, completion, progress=0.0, choices=(), **options):
    scored = score(task, completion, Sample(answer=label, choices=choices), progress, **options)
    assert scored.error is None
    return scored.accuracy


@pytest.mark.parametrize(
    ("task", "label", "completion", "options", "expected"),
    [
        ("grounding", BOX, '{"bbox_2d": [100, 100, 200, 200]}', {}, 1),
        ("grounding", BOX, "[100, 100, 200, 150]", {}, 0.5),
        ("grounding", BOX, "[200, 200, 100, 100]", {}, 0),
        ("grounding", BOX, "[100, 100, 200, 200] [0, 0, 9, 9]", {}, 0),
        ("grounding", BOX, "null", {}, 0),
        ("grounding", [10.4, 10.4, 10.45, 30.6], "[10, 10, 11, 31]", {"iou_threshold": 0.99}, 1),
        ("grounding", None, "null", {}, 1),
        ("grounding", None, "[1, 2, 3, 4]", {}, 0),
        ("grounding", None, "banana", {}, 0),
        ("grounding", None, "", {}, 0),
        ("grounding", {"image": 1, "box": BOX}, '{"image": 1, "box": [100, 100, 200, 200]}', {}, 1),
        ("grounding", {"image": 1, "box": BOX}, '{"image": 0, "box": [100, 100, 200, 200]}', {}, 0),
        ("grounding", {"image": 1, "box": BOX}, "[100, 100, 200, 200]", {}, 0),
        ("grounding", {"image": 0, "box": BOX}, '{"image": 1, "box": [100, 100, 200, 200]}', {}, 0),
        ("grounding", BOX, '{"point_2d": [150, 199]}', {"output": "point"}, 1),
        ("grounding", BOX, "(150, 201)", {"output": "point"}, 0),
        ("grounding", BOX, "[[150, 150], [0, 0]]", {"output": "point"}, 0),
        ("detection", DOGS[:1], boxes(("dog", [100, 100, 200, 150])), {}, 0.5),
        ("detection", DOGS[:1], boxes(("cat", BOX)), {}, 0),
        ("detection", DOGS[:1], "[[100, 100, 200, 200]]", {}, 0),
        ("detection", DOGS, boxes(("dog", BOX)), {"reward": "miss", "miss_penalty": 0.2}, 0.4),
        ("detection", DOGS, "[]", {}, 0),
        ("detection", [], "[]", {}, 1),
        ("detection", [], "None", {"reward": "map"}, 1),
        ("detection", [], "what?", {"reward": "map"}, 0),
        ("detection", [], boxes(("dog", BOX)), {}, 0),
        ("counting", {"count": 3}, "There are three.", {}, 1),
        ("counting", 3, "3 or 4", {}, 0),
        ("counting", 4, "3", {}, 0),
        ("counting", 4, "3", {"reward": "distance"}, 0.75),
        ("counting", 0, "1", {"reward": "distance"}, 0),
        ("counting", {"count": 1, "points": [[50, 50]]}, "[[50, 75]], so 1", {"reward": "points"}, 0.75),
        (
            "counting",
            {"count": 1, "points": [[50, 50]]},
            "[[50, 75]], so 1",
            {"reward": "points", "point_radius": 0.01},
            0.5,
        ),
        (
            "counting",
            {"count": 2, "points": [[50, 50], [51, 50]]},
            "[[50, 50], [50, 50]] 2",
            {"reward": "points"},
            0.75,
        ),
        ("ocr", "TOTAL 9.00", "TOTAL  9.00", {}, 1),
        ("ocr", "TOTAL 9.00", "TOTAL  9.00", {"whitespace": "keep"}, 10 / 11),
        ("ocr", "TOTAL 9.00", "TOTAL9.00", {"whitespace": "remove"}, 1),
        ("ocr", "TOTAL 9.00", "total 9.00", {}, 0.5),
        ("ocr", "TOTAL 9.00", "total 9.00", {"case_sensitive": False}, 1),
        ("ocr", "TOTAL 9.00", "TOTAL 9.00" * 2, {}, 0.5),
        ("ocr", "caf\u00e9", "cafe\u0301", {}, 1),
        ("ocr", "caf\u00e9", "cafe\u0301", {"unicode": "none"}, 0.6),
        ("ocr", "\u017fo", "so", {}, 0.5),
        ("ocr", "\u017fo", "so", {"unicode": "NFKC"}, 1),
        ("ocr", "", "", {}, 1),
        ("ocr", "", "x", {}, 0),
        *(("vqa", "cat", text, {}, 0) for text in ["", "c", "cat or dog", "cats", "<think>cat</think>dog"]),
        ("vqa", "cat", "<answer>cat</answer><answer>dog</answer>", {}, 0),
        ("vqa", "cat", "<answer>dog</answer><answer>cat</answer>", {}, 0),
        ("vqa", "cat", "The answer is a Cat.", {}, 1),
        ("vqa", ["sofa", "couch"], "couch", {}, 1),
        ("vqa", "007", "7", {}, 0),
        ("vqa", "no", "I do not know", {}, 0),
        ("vqa", True, "Yes, it is.", {}, 1),
        ("vqa", 100, "105", {}, 0),
        ("vqa", 100, "105", {"tolerance": 0.05}, 1),
        ("vqa", "100", "105.1", {"tolerance": 0.05}, 0),
        ("vqa", "2019", "2018", {"tolerance": 0.05}, 0),
        ("vqa", "3.14", "3.1416", {}, 1),
        ("vqa", "3.14", "3.1", {}, 0),
        ("vqa", "3.14", "3.1416", {"tolerance": 0}, 0),
        ("vqa", "71", "70.8", {}, 1),
        ("vqa", "3", "3.4", {}, 0),
        ("vqa", "2.718", "2.72", {"decimals": 2}, 1),
        ("vqa", "2.718", "2.71", {"decimals": 2}, 0),
        ("vqa", 100, "101", {"tolerance": 0}, 0),
        ("vqa", "1,000", "1000.0", {}, 1),
        ("vqa", 0, "0.01", {}, 0),
        ("vqa", "2019", "2018", {}, 0),
        ("vqa", "100", "101", {"kind": "text"}, 0),
        ("vqa", "B", "(B) anything", {"kind": "choice"}, 1),
        ("vqa", "golden_retriever", "Golden retriever", {"kind": "class"}, 1),
        ("vqa", "golden_retriever", "retriever", {"kind": "class"}, 0),
        ("video_qa", 10, "8", {"kind": "regression"}, 0.8),
        ("video_qa", 10, "nan", {"kind": "regression"}, 0),
        ("video_qa", 0, "0", {"kind": "regression"}, 1),
        ("video_qa", 3, "3.00", {}, 1),
        ("video_qa", "Dogs running", "dog runs", {"kind": "free_form"}, 1),
        ("video_qa", "a b c d", "a b d", {"kind": "free_form"}, (6 / 7 + 2 / 5 + 6 / 7) / 3),
        ("video_qa", "\u732b\u5728\u8dd1", "\u732b\u5728\u8dd1", {"kind": "free_form"}, 1),
        ("temporal_grounding", [2.5, 7], "[2.5, 7.0]", {}, 1),
        ("temporal_grounding", [2, 7], "[0, 50]", {}, 0.1),
        ("temporal_grounding", [2, 7], "[7, 2]", {}, 0),
        ("temporal_grounding", [[2, 7], [10, 20]], "[10, 15]", {}, 0.5),
        ("temporal_grounding", [[2, 7], [10, 20]], "[[2, 7], [10, 20]]", {}, 0),
        ("jigsaw", [2, 3, 1, 4], "2, 3, 1, 4", {}, 1),
        ("jigsaw", [2, 3, 1, 4], "3, 1, 2, 4", {}, 0.25),
        ("jigsaw", [2, 3, 1, 4], "3, 1, 2, 4", {"kind": "pieces"}, 0.05),
        *(("jigsaw", [2, 3, 1, 4], text, {}, 0) for text in ["2, 2, 2, 2", "2, 3, 1", "2, 3, 1, 9", "2, 3, 1, 4, 5"]),
        ("gui_action", CLICK, '{"action": "click", "point": [150, 150]}', {}, 1),
        ("gui_action", CLICK, '{"action": "click", "point": [50, 150]}', {}, 0),
        ("gui_action", CLICK, '{"action": "click", "point": [50, 150]}', {"action_credit": 0.5}, 0.5),
        ("gui_action", CLICK, '{"action": "type", "point": [150, 150]}', {"action_credit": 0.5}, 0),
        ("gui_action", CLICK, '{"action": "click"}', {}, 0),
        ("gui_action", TYPE, '{"action": "type", "text": "Red shoes"}', {}, 0.8),
        ("gui_action", TYPE, '{"action": "type", "text": "red hat"}', {}, 0),
        ("gui_action", {"action": "scroll", "text": "up"}, '{"action": "scroll", "text": "u"}', {}, 0),
        ("gui_action", {"action": "scroll", "text": "up"}, '{"action": "scroll", "text": "up down"}', {}, 0),
    ],
)
def test_accuracy(task, label, completion, options, expected):
    assert accuracy(task, label, completion, **options) == pytest.approx(expected)


SOUNDS_RIGHT = [
    (
        "vqa",
        3,
        ["\\boxed{\\sqrt{3}}", "\\frac{\\pi}{3}", "3 million", "three and a half", "3^3", "negative 3", "\u20133"],
    ),
    ("vqa", 2019.0, ["1950"]),
    ("vqa", "no", ["No clue", "No one can tell.", "No, yes", "No or maybe"]),
    ("vqa", "yes", ["Yes. No.", "yes no", "Yes or no", "Yes, or not"]),
    ("vqa", "\\frac{1}{2}", ["\\frac{1}{2} \\text{ or 3}", "It is not $\\frac12$", "1 = 2 = 1/2"]),
    ("counting", 1, ["I cannot tell which one you mean."]),
    ("counting", 0, ["There is no image provided.", "No answer"]),
    ("counting", 3, ["3, maybe more", "over three", "3 dogs or so"]),
    ("grounding", None, ["no way to tell", "no the dog is on the left"]),
    ("detection", [], ["no comment"]),
    ("gui_action", {"action": "type", "text": "100"}, ['{"action": "type", "text": "-100"}']),
]
IS_RIGHT = [
    ("vqa", 0.5, ["\\boxed{\\frac{1}{2}}", "$1/2$"]),
    ("vqa", "1,000", ["\\boxed{1{,}000}", "1000 \\text{ people}"]),
    ("vqa", "\\boxed{5}", ["5", "\\boxed{5^\\circ}", "5\\%"]),
    ("vqa", "cat", ["\\boxed{\\text{cat}}", "It has whiskers, so the answer is: cat."]),
    ("vqa", "no", ["No, there is no cat or dog in the image.", "No, that is not true."]),
    ("vqa", "yes", ["Yes, the man is holding a cup or mug.", "Yes, there is no doubt."]),
    ("vqa", "2\\sqrt{3}", ["2\u221a3"]),
    (
        "counting",
        2,
        ["There are two dogs in the image. One is black and the other one is white.", "2 red or blue cubes"],
    ),
    ("counting", 0, ["There is no one in the image."]),
    ("grounding", None, ['{"bbox_2d": null}', '{"bbox_2d": []}', "There is no t-shirt in the image."]),
    ("detection", [], ['{"objects": []}']),
    ("gui_action", CLICK, ['<tool_call>{"name": "use", "arguments": {"action": "click", "coordinate": [150, 150]}}']),
]


@pytest.mark.parametrize(("cases", "expected"), [(SOUNDS_RIGHT, 0), (IS_RIGHT, 1)], ids=["wrong", "right"])
def test_answers_as_models_write_them(cases, expected):
    assert [text for task, label, texts in cases for text in texts if accuracy(task, label, text) != expected] == []


@pytest.mark.parametrize(
    ("task", "label", "completion", "options"),
    [
        ("grounding", BOX, "[7, 7, 7, 7]", {}),
        ("jigsaw", BOX, "[9, 9, 7, 7]", {"kind": "box"}),
        ("detection", DOGS, boxes(("dog", [7, 7, 7, 7])), {}),
        ("temporal_grounding", [1, 2], "[7, 7]", {}),
    ],
)
def test_an_empty_box_or_span_earns_no_format_reward(task, label, completion, options):
    assert score(task, completion, Sample(answer=label), **options).reward == 0


def test_qwens_points_and_a_second_count_beside_points():
    assert accuracy("grounding", BOX, '<points x1="150" y1="150" alt="dog">dog</points>', output="point") == 1
    assert accuracy("counting", {"count": 1, "points": [[9, 9]]}, "[[9, 9]] 1 (3)", reward="points") == 0


def test_a_number_among_numbered_choices_is_ambiguous():
    with pytest.raises(ValueError, match="could be its place"):
        accuracy("vqa", 1, "A", choices=["1", "2"])
    assert accuracy("vqa", 20, "B", choices=["10", "20"]) == 1


@pytest.mark.parametrize("label", ["B", "a bicycle"])
def test_a_choice_is_labelled_by_letter_or_by_text(label):
    for choices in ["a car", "a bicycle"], ["A. a car", "B. a bicycle"]:
        found = [accuracy("vqa", label, text, choices=choices) for text in ["B", "B. a bicycle", "A", "A B"]]
        assert found == [1, 1, 0, 0]


@pytest.mark.parametrize("reward", ["f1", "miss", "map"])
@pytest.mark.parametrize("objects", [2, 4])
@pytest.mark.parametrize("extra", [("dog", BOX), ("dog", [900, 900, 990, 990]), ("zebra", BOX)], ids=str)
def test_duplicates_extra_boxes_and_absent_classes_all_cost(reward, objects, extra):
    label = (DOGS + [{"label": "dog", "box": [0, 0, 9, side]} for side in (9, 90)])[:objects]
    right = [(each["label"], each["box"]) for each in DOGS]
    assert accuracy("detection", label, boxes(*right, extra), reward=reward) < accuracy(
        "detection", label, boxes(*right), reward=reward
    )


NINETY_PER_CENT = [
    ("grounding", BOX, "[100, 100, 200, 190]", {}),
    ("detection", DOGS[:1], boxes(("dog", [100, 100, 200, 190])), {}),
    ("temporal_grounding", [10, 20], "[10, 19]", {}),
    ("jigsaw", BOX, "[100, 100, 200, 190]", {"kind": "box"}),
]


@pytest.mark.parametrize(("task", "label", "completion", "options"), NINETY_PER_CENT)
@pytest.mark.parametrize(
    ("threshold", "paid_until"),
    [("dynamic", 0.1), ({0: 0.5, 0.5: 0.95}, 0.4), ({"0.25": 0.9, "1": 0.95}, 0.25), (0.9, 1), (0.91, -1)],
)
def test_dynamic_iou(task, label, completion, options, threshold, paid_until):
    for progress in 0, 0.1, 0.11, 0.25, 0.4, 0.5, 1:
        found = accuracy(task, label, completion, progress, iou_threshold=threshold, **options)
        assert found == pytest.approx(0.9 if progress <= paid_until else 0)
    plugin = TASKS.get(task)()
    evaluating = Context(plugin.Options(iou_threshold=threshold, **options), progress=1, training=False)
    assert plugin.verify(completion, Sample(answer=label), evaluating).accuracy == pytest.approx(0.9)


def test_the_dynamic_schedule_is_v_triunes():
    for height, paid_until in [(84, -1), (85, 0.1), (95, 0.25), (98, 0.25), (99, 1)]:
        for progress in 0, 0.1, 0.25, 0.26, 1:
            found = accuracy("grounding", [0, 0, 100, 100], f"[0, 0, 100, {height}]", progress, iou_threshold="dynamic")
            assert (found > 0) == (progress <= paid_until)


@pytest.mark.parametrize("threshold", ["dinamic", 1.5, {0.3: 0.5}, {}, True])
def test_a_bad_threshold_is_refused(threshold):
    with pytest.raises(UserError, match="iou_threshold"):
        accuracy("grounding", BOX, "", iou_threshold=threshold)


def test_evaluation_uses_the_original_label_and_the_standard_match():
    grounding, frames = TASKS.get("grounding")(), [Frame.of((4000, 4000), None)]
    found = [
        grounding.verify(
            "[0, 0, 3, 3]", Sample(answer=[0, 0, 11, 11]), Context(grounding.Options(), 0, training, frames)
        ).accuracy
        for training in (True, False)
    ]
    assert found == pytest.approx([1, 121 / 144])
    vqa = TASKS.get("vqa")()
    score = vqa.verify("2018", Sample(answer="2019"), Context(vqa.Options(tolerance=0.05), training=False))
    assert (score.accuracy, score.parts["relaxed_accuracy"]) == (0, 1)


def test_each_image_has_its_own_frame():
    task, frames = TASKS.get("grounding")(), [Frame.of((100, 100), None), Frame.of((400, 200), None)]
    sample = Sample(answer={"image": 1, "box": BOX}, images=[noise(100, 100), noise(400, 200)])
    assert (
        task.target(sample, Context(task.Options(), frames=frames)) == '{"image": 1, "bbox_2d": [250, 500, 500, 1000]}'
    )


@pytest.mark.parametrize(
    ("task", "label"),
    [
        *(("grounding", label) for label in ["left", [1, 2, 3], {"image": -1, "box": BOX}, [float("nan"), 0, 1, 1]]),
        *(("detection", label) for label in [BOX, [{"box": BOX}], [{"label": "dog"}]]),
        *(("counting", label) for label in [-1, 2.5, True, None]),
        *(("vqa", label) for label in [None, [], "", {"a": 1}]),
        *(("temporal_grounding", label) for label in [[], [7, 2], [1, 2, 3]]),
        ("ocr", 9.5),
        ("jigsaw", [1, 1, 2]),
        ("gui_action", {"box": BOX}),
        ("gui_action", {"action": "click"}),
        ("gui_action", {"action": "scroll", "direction": "down"}),
    ],
)
def test_a_label_that_cannot_be_used_is_refused_not_scored_0(task, label):
    with pytest.raises(ValueError, match=r"answer|box"):
        score(task, "1", Sample(answer=label))
