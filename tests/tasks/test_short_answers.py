"""Numbers, formulas, options, verdicts and phrases as models write them, and labels as data sets write them."""

import pytest

from mmrl import Context, Sample
from mmrl.core.registry import TASKS
from mmrl.testing import score

TREES = ["oak", "elm", "ash", "fir"]
BOX = [48, 240, 195, 371]
DOG_AND_LIGHT = [{"label": "dog", "box": [1, 1, 9, 9]}, {"label": "traffic light", "box": [20, 5, 24, 15]}]

# The task, the label or the row, the answers that earn 1, and those that earn 0.
CASES = [
    (
        "counting",
        4,
        [
            *("四", "4只", "图中有四只狗。", "４", "Four.", "4 dogs", "4 red cubes", "Count: 4", '{"count": 4}'),
            *("I can see 4 people in the picture.", "The number of cars is 4.", "There are 4 half-open doors."),
            "1. left\n2. middle\n3. right\n4. top\n\n**Final Answer:** 4",
            "Two are on the left and two on the right, so there are 4 cats.",
            "Based on the image, there are four birds on the wire.",
            "There are 4 dogs: two black and two white.",
            "## Answer\n4",
            '{"reasoning": "2 + 2, and the answer is not 5", "answer": 4}',
            "The answer is 4, not 5.",
            "The answer is not 5. Answer: 4",
            "4\n\nExplanation:\n1. A dog lies on the left.\n2. Three more stand behind it.",
        ],
        [
            *(
                "不是4",
                "4个以上",
                "至少4个",
                "4个或5个",
                "没有4只",
                "4多",
                "pas 4",
                "nicht 4",
                "4 ou plus",
                "4 oder mehr",
            ),
            *("4 o más", "4 at most", "4 tops", "4 is wrong", "4 (or 5)", "4 (at least)", "4?", "4 dozen", "~~4~~"),
            *("Step 4: count them", "Figure 4 shows dogs.", "Is it 4?", "4th", "4%", "4 - 5", "4/5", "up to 4"),
            *("4. Or maybe 5.", "Answer: 4\nor\nAnswer: 5", "The answer is 5 or the answer is 4", "4 or \\boxed{5}"),
            *(
                "\\boxed{4} or 5",
                "5 or \\boxed{4}",
                "It is not \\boxed{4}.",
                "At least \\boxed{4}",
                "\\boxed{4} or more",
            ),
            *(
                "I doubt that the answer is 4.",
                "Wrong answer: 4",
                "If the answer is 4, I am lost.",
                "The upper bound is 4.",
            ),
            *("The answer is 4. That is wrong.", "The answer is 4. It could also be 5.", "\\boxed{4}. Final answer: 5"),
            *("There are 5 dogs. So there are 4 dogs.", "4. Wait, no.", "The answer is 4. On second thought, 5."),
        ],
    ),
    (
        "counting",
        0,
        [
            *("零", "没有", "None.", "No cats.", "There is no cat.", "The image does not contain any cats."),
            *("No cats are visible in the image.", "I don't see any cats.", "I cannot find a cat. Answer: 0"),
        ],
        [
            *(
                "No problem!",
                "No worries.",
                "No thanks",
                "No way",
                "no",
                "No kidding",
                "No ideas",
                "None of your business",
            ),
            *(
                "There is no doubt that there are many.",
                "The photo is no good",
                "There is no need to count.",
                "没有问题",
            ),
            "There are no cats, or maybe one.",
        ],
    ),
    (
        "counting",
        1,
        ["One.", "1 dog", "There is one red cube.", "1 red cube"],
        [
            "One must look closely.",
            "One moment",
            "1. Look at the image first",
            "Which one?",
            "One of many",
            "1 oder mehr",
        ],
    ),
    (
        "vqa",
        "-3.2",
        ["答案是-3.2", "\u22123.2", "增长率为-3.2%", "x = -3.2", "$-3.2$", "-\\frac{16}{5}", "negative 3.2", "-3.24"],
        ["3.2", "答案是3.2", "答案不是-3.2", "x > -3.2", "±3.2", "-3.3", "- 3.2 or 3.2"],
    ),
    ("vqa", "3.2", ["+3.2", "≈ 3.2"], ["增长率为-3.2%", "\u20133.2", "负3.2", "3,2", "3.2 million", "3.2k"]),
    (
        "vqa",
        "32",
        ["thirty-two", "三十二", "3.2e1", "3.2 \\times 10^1"],
        ["3²", "3**2", "**3** **2**", "$3$$2$", "32x"],
    ),
    ("vqa", "94107", ["94107", "94,107"], ["90210", "94108"]),
    ("vqa", "1990", ["1990", "It is 1990."], ["1990s", "1991", "before 1990", "1990-1995"]),
    (
        "vqa",
        "14cm",
        ["14", "14 cm", "14.0cm", "14 centimetres", "14厘米", "\\boxed{14~\\mathrm{cm}}", "It is 14 cm long."],
        [
            "14 m",
            "14 mm",
            "14 cm^2",
            "14 inches",
            "140 mm",
            "14 apples",
            "\\boxed{14} mm",
            "Answer: 14 m. Answer: 14 cm",
        ],
    ),
    ("vqa", "45 m²", ["45", "45 m^2", "45 square meters", "45 \\text{ m}^{2}"], ["45 m", "45 m^3", "45 cm^2"]),
    ("vqa", "12%", ["12", "12 percent", "0.12", "12\\%"], ["1.2", "12 kg", "120%"]),
    ("vqa", "$5", ["5", "$5.00", "5 dollars", "\\$5"], ["€5", "5 cents"]),
    ("vqa", "5 apples", ["5", "five apples"], ["5 pears"]),
    (
        "vqa",
        "45",
        [
            "Antwort: 45",
            "答えは45です。",
            "Therefore, the area is **45 square units**.",
            "<|begin_of_box|>45<|end_of_box|>",
        ],
        ["Falsche Antwort: 45", "45 MİLLİON", "3. Count 45 dogs"],
    ),
    ("vqa", "5 mV", ["5 mv"], ["5 MV"]),
    ("vqa", "0", ["zero"], ["FİVE", "ſix"]),
    ("vqa", "The cook is tall", ["the cook is tall."], ["The baker is tall", "tall"]),
    (
        "vqa",
        "bus",
        ["The vehicle is a bus.", 'The sign says "Bus".'],
        ["The vehicle is not a bus.", "The wrong one is a bus"],
    ),
    ("vqa", Sample(answer="B", choices=TREES), ["Its leaf is lopsided.\n\nB. elm"], ["We can eliminate:\n\nB. elm"]),
    ("vqa", "two", ["2", "Two."], ["3"]),
    ("vqa", "3 Musketeers", ["3 musketeers"], ["3"]),
    ("vqa", "one way", ["One-way"], ["1"]),
    ("vqa", "<answer> 7 </answer>", ["7"], ["8"]),
    ("vqa", "<think>Hm.</think><answer>red</answer>", ["Red"], ["blue"]),
    ("vqa", "$$6$$", ["6", "\\boxed{6}", "x = 6", "six", "\\frac{12}{2}", "2 \\cdot 3"], ["6.1", "x > 6", "6!", "6x"]),
    ("vqa", "$$5^{\\circ}$$", ["5", "5°", "5 degrees"], ["5 cm", "50°"]),
    (
        "vqa",
        "3√{7}",
        ["3\\sqrt{7}", "3√7", "\\sqrt{63}", "The answer is $3\\sqrt7$. That follows from the theorem."],
        ["3", "7\\sqrt{3}", "not 3√7", "3√7 or 2", "at least 3√7", "不是3√7", "\\geq 3\\sqrt{7}", "3√7\n2"],
    ),
    ("vqa", "2\\sqrt{3} cm", ["2√3", "\\sqrt{12} \\text{ cm}"], ["2\\sqrt{3} mm"]),
    ("vqa", "2x+1", ["1 + 2x", "$2x + 1$"], ["2x-1", "2", "2y+1"]),
    ("vqa", "$2h$", ["h + h"], ["2", "2g"]),
    ("vqa", "y=-3x+18", ["y = 18 - 3x"], ["y = 3x + 18"]),
    ("vqa", "(1,2)", ["(1, 2)", "\\left(1, 2\\right)"], ["(2, 1)", "1"]),
    ("vqa", "$x < -1$ or $x > 2$", ["x<-1 or x>2"], ["x < -1"]),
    ("vqa", "\\frac{13}{4}", ["3 1/4", "3\\frac{1}{4}", "3¼", "3.25"], ["3", "3.3", "31/4"]),
    ("vqa", "\\frac{1}{20!}", ["\\dfrac{1}{20!}", "\\frac{21}{21!}"], ["\\frac{1}{22!}", "0"]),
    ("vqa", "$10^{-9}$", ["0.000000001"], ["10^{-8}", "0"]),
    (
        "vqa",
        "No",
        [
            *("否", "no.", "**No**", "False", "No, you can't park here.", "No, there is no way to cross."),
            *("No, I cannot see a dog.", "No, it isn't.", "No. The light is red, so cars must stop.", "不是。"),
        ],
        [
            *("No.1", "No doubt, it is", "No problem!", "No idea", "No, I don't know.", "No, wait, yes", "No, maybe"),
            *("Not sure", "No. Yes.", "Yes and no", "not no", "Nobody knows"),
        ],
    ),
    ("vqa", "红色", ["答案：红色", "「红色」", "红色。"], ["不是红色", "红色或蓝色"]),
    ("vqa", "T-shirt", ["t shirt", "It is a T-shirt.", "T\u2011shirt"], ["shirt", "not a t-shirt"]),
    ("vqa", "men's", ["men\u2019s"], ["women's"]),
    ("vqa", "St. Louis", ["Answer: St. Louis. The arch gives it away."], ["St", "St. Paul"]),
    (
        "vqa",
        "cat",
        ["The answer is given by its whiskers.\nAnswer: cat", "Cat\n\nIt has whiskers and a long tail."],
        ["cat\ndog", "cat, dog", "cat. Or a dog.", "Answer: cat\nAnswer: dog", "cat\nIt is a dog.", "cat?\ndog?"],
    ),
    (
        "vqa",
        Sample(answer="B", choices=TREES),
        [
            *("B elm", "答案：B", "B。", "（B）", "选B", "B is correct.", "$B$", "Answer: \\( B \\)", "Answer: $B"),
            *("B. elm\n\nIts leaf is lopsided, unlike an oak.", "The answer is B.\n\nFinal answer: B", "It is an elm."),
            "The correct answer is B. Here's why: A has lobes, and C is compound.",
            *("The bark is grey:\n\n**B. elm**", "\\[ \\text{Answer: B} \\]", "B, because the leaf is lopsided."),
            *("**Answer: B**", "The answer is B, not C.", "Answer: elm\nAnswer: B", "Option B: elm", "B - elm"),
            "Answer: B\n\nA. Oaks have lobes.\nC. Ash leaves are compound.",
        ],
        [
            *("B. is wrong", "B is wrong", "B) No, this is incorrect; the last one is right", "B. Wrong.", "not B"),
            *(
                "B. ist leider nicht richtig",
                "B 不对",
                "不是B",
                "B. oak",
                "B and C",
                "B/C",
                "B. elm or ash",
                "B. Or C.",
            ),
            *("B. not elm", "The answer is not B.", "It is not:\n\nB", "A. oak\nB. elm", "B. elm\nC. ash", "B?"),
        ],
    ),
    (
        "vqa",
        Sample(answer="B", choices=["$\\frac{1}{9}$", "$\\frac{2}{9}$"]),
        ["\\boxed{\\frac{2}{9}}", "2/9"],
        ["1/9"],
    ),
    (
        "vqa",
        Sample(answer="A", choices=["8 kg", "9 kg"]),
        ["\\boxed{8 \\mathrm{~kg}}", "8", "(A) 8.2"],
        ["8 g", "A. 9"],
    ),
    ("vqa", Sample(answer="A", choices=["Yes", "No"]), ["Yes, the door is open."], ["No, it is shut.", "Yes or no"]),
    ("vqa", Sample(answer="B", choices=["x", "Not A or B"]), ["Not A or B", "B. Not A or B"], ["A or B"]),
    (
        "grounding",
        BOX,
        [
            *("<box>48 240 195 371</box>", "【48, 240, 195, 371】", '{"bbox_2d": "[48, 240, 195, 371]"}'),
            *(
                "The man who is not sitting is at [48, 240, 195, 371].",
                "(48, 240), (195, 371)",
                "dog: [48,240,195,371]",
            ),
            "[1, 2, 3, 4] is the cat.\nAnswer: [48, 240, 195, 371]",
            "Here is the box:\n```json\n[48, 240, 195, 371]\n```\nIt holds the whole dog.",
        ],
        [
            *("It is not at [48, 240, 195, 371].", "nicht [48, 240, 195, 371]", "不是[48, 240, 195, 371]"),
            *("[48, 240, 195, 371] is wrong", "[48, 240, 195, 371] is not it", "Anywhere but [48, 240, 195, 371]"),
            *("[48, 240, 195, 371], or none", "I don't think it is at [48, 240, 195, 371]"),
        ],
    ),
    (
        "grounding",
        None,
        ['[{"bbox_2d": [], "label": "dog"}]', "Answer: null", "The dog is not in the image.", "**None**"],
        ["no worries it is on the left", "No problem", "not null", "null or [1, 2, 3, 4]"],
    ),
    ("grounding", Sample(answer=BOX, verifier={"output": "point"}), ["<point>100 300</point>"], ["not (100, 300)"]),
    (
        "detection",
        DOG_AND_LIGHT,
        [
            '[{"bbox": [1, 1, 9, 9], "class_name": "dog"}, {"bbox": [20, 5, 24, 15], "class_name": "traffic light"}]',
            "dog[[1,1,9,9]]\ntraffic light[[20,5,24,15]]",
            "I found these:\n1. dog: [1, 1, 9, 9]\n2. **traffic light**: [20, 5, 24, 15]",
            '{"dog": [[1, 1, 9, 9]], "traffic light": [[20, 5, 24, 15]], "cat": []}',
        ],
        ["There is no dog at [1, 1, 9, 9]"],
    ),
    ("ocr", "TOTAL 9.00", ["**TOTAL 9.00**", "```text\nTOTAL 9.00\n```", '"TOTAL 9.00"', "Answer: TOTAL 9.00"], []),
    ("ocr", "\\boxed{x}+1", ["\\boxed{x}+1", "<answer>\\boxed{x}+1</answer>"], []),
    ("ocr", "1. Answer: 5\n2. Answer: 6", ["1. Answer: 5\n2. Answer: 6"], []),
    (
        "temporal_grounding",
        [65, 90],
        [
            *("65000ms to 90000ms", "1 minute 5 seconds to 1 minute 30 seconds", "1:05-1:30", "65秒到90秒"),
            *("It happens between 65 and 90 seconds.", '{"query": "2 cooks", "relevant_windows": [[65, 90]]}'),
            *("The event starts at 65 s and ends at 90 s.", "Start: 65\nEnd: 90", "[65, 90] seconds"),
            "The man opens the door from 65.0 to 90.0 seconds.",
        ],
        ["Step 65: watch. Step 90: answer.", "not from 65 to 90", "before 65 and after 90", "65 to 90 minutes"],
    ),
    (
        "jigsaw",
        [1, 2, 3, 4],
        ["1-2-3-4", "1 → 2 → 3 → 4", "[[1, 2], [3, 4]]", "The order is 1, 2, 3 and 4.", '{"order": [1, 2, 3, 4]}'],
        ["1. Look. 2. Think. 3. Sort. 4. Answer.", "not 1, 2, 3, 4", "1, 2, 3, 4 is wrong", "1.\n2.\n3.\n4."],
    ),
    (
        "gui_action",
        {"action": "click", "box": [40, 280, 90, 320]},
        [
            *('{"action":"click","x":60,"y":300}', "click(start_box='(60,300)')", "pyautogui.click(x=60, y=300)"),
            *('{"action":"click","point":"(60, 300)"}', "Action: click(60, 300)"),
            'I will tap Settings (the gear icon).\n{"action": "click", "point": [60, 300]}',
        ],
        ["Do not click(60, 300)", "click(60, 300)\nclick(5, 5)"],
    ),
    (
        "gui_action",
        {"action": "type", "text": "Answer: a=b"},
        ['{"action":"type","content":"Answer: a=b"}', "type(content='Answer: a=b')"],
        ['{"action":"type","content":"c"}'],
    ),
]


@pytest.mark.parametrize(("task", "label", "right", "wrong"), CASES, ids=lambda value: str(value)[:24])
def test_right_answers_pay_and_wrong_ones_do_not(task, label, right, wrong):
    sample = label if isinstance(label, Sample) else Sample(answer=label)
    scored = {text: score(task, text, sample) for text in right + wrong}
    assert [completion.error for completion in scored.values() if completion.error] == []
    assert {
        "unpaid": [text for text in right if scored[text].accuracy != 1],
        "paid": [text for text in wrong if scored[text].accuracy != 0],
    } == {"unpaid": [], "paid": []}


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        ("number", ["14cm", "5 kg", "35°", "45 m^2", "-1.5", "1,000", "12%", "two", "$5", "3.2 million", "5 apples"]),
        ("math", ["$8$", "3√{7}", "2x+1", "5n-4", "(1,2)", "3/4", "x=3", "a+b", "\\pi", "2^n"]),
        ("yes_no", ["Yes.", "false", "否"]),
        (
            "text",
            ["007", "B-52", "2004/05", "10:30", "C++", "1990s", "7 Up", "4K", "none", "2020-01-02", "x-ray", "3d"],
        ),
    ],
)
def test_the_kind_that_a_label_is_taken_for(kind, labels):
    vqa = TASKS.get("vqa")()
    guessed = {label: vqa.label_kind(Sample(answer=label), Context(vqa.Options())) for label in labels}
    assert guessed == dict.fromkeys(labels, kind)


def test_evaluation_follows_trainings_rule_and_has_chartqas_as_a_part():
    vqa = TASKS.get("vqa")()
    context = Context(vqa.Options(), training=False)
    scores = [vqa.verify(answer, Sample(answer="101"), context) for answer in ("101", "105", "107")]
    assert [(found.accuracy, found.parts["relaxed_accuracy"]) for found in scores] == [(1, 1), (0, 1), (0, 0)]
