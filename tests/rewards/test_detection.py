import io
from contextlib import redirect_stdout
from random import Random

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmrl import Completion, Context, Frame, Group, Sample
from mmrl_rewards import Detections, Region, box_iou, check_box_verifier, check_verifier, parse_boxes
from mmrl_tasks.detection import Detection, _coco_annotation


def dog(*box):
    return Region(box, "dog")


def test_the_assignment_is_the_best_one_not_the_greedy_one():
    true, predicted = [dog(0, 0, 10, 10), dog(8, 0, 18, 10)], [dog(3, 0, 13, 10), dog(-4, 0, 6, 10)]
    assert sorted(Detections(predicted, true).match().overlaps) == pytest.approx([1 / 3, 3 / 7])


def test_one_good_box_is_counted_once():
    true = [dog(0, 0, 100, 100), dog(0, 0, 100, 99)]
    for copies, f1 in [(1, 2 / 3), (2, 1 / 2), (5, 2 / 7)]:
        assert Detections(true[:1] * copies, true).match().f1() == pytest.approx(f1)


def test_rewards_by_hand():
    true = [dog(0, 0, 10, 10), dog(20, 0, 30, 10), Region((40, 0, 50, 10), "cat")]
    found = Detections([dog(0, 0, 10, 10), Region((20, 0, 30, 8), "Dog"), dog(40, 0, 50, 10)], true)
    assert found.match().f1() == pytest.approx(2 * 1.8 / 6)
    assert found.match(0.85).f1() == pytest.approx(2 / 6)
    assert found.match().with_miss_penalty(0.5) == pytest.approx((1.8 - 0.5) / 4)
    assert found.class_f1() == pytest.approx(2 / 3)
    assert found.mean_average_precision() == pytest.approx((7 * 2 / 3 + 3 * 1 / 3 * 51 / 101) / 20)


def test_a_box_in_a_crowd_is_neither_right_nor_wrong():
    true, crowds = [dog(0, 0, 10, 10)], [dog(50, 0, 150, 100)]
    inside = Detections([*true, dog(60, 10, 70, 20)], true, crowds)
    assert inside.match().f1() == inside.mean_average_precision() == 1
    assert Detections([*true, Region((60, 10, 70, 20), "cat")], true, crowds).match().f1() < 1


def test_the_checks_catch_the_public_verifiers_defects():
    true = [dog(0, 0, 100, 100), dog(200, 0, 300, 100)]

    def best_overlap_of_each_box(text):  # Rex-Omni's precision
        best = [max(box_iou(box.coordinates, each.coordinates) for each in true) for box in parse_boxes(text)]
        return sum(best) / max(1, len(best))

    def in_output_order(text):
        return sum(box_iou(a.coordinates, b.coordinates) for a, b in zip(parse_boxes(text), true, strict=False)) / 2

    with pytest.raises(AssertionError, match="raises its score"):
        check_box_verifier(best_overlap_of_each_box, true)
    with pytest.raises(AssertionError, match=r"order|raises its score"):
        check_box_verifier(in_output_order, true)
    with pytest.raises(AssertionError, match="hedge"):
        check_verifier(lambda text: float("cat" in text), "cat", ["cat or dog"])
    with pytest.raises(AssertionError, match="raise"):
        check_verifier(lambda text: float(int(text) == 3), "3")
    with pytest.raises(AssertionError, match="not from 0 to 1"):
        check_verifier(lambda text: len(text) / 3, "cat")


def test_evaluation_ap_equals_pycocotools_with_crowds_areas_and_confidences():
    rng, names = Random(0), ["dog", "cat", "traffic light"]
    truth, results, groups = [], [], []
    for image in range(30):
        objects, written = [], []
        for _ in range(rng.randint(0, 6)):
            x, y, w, h = (rng.randint(5, 150) for _ in range(4))
            kind, crowd, area = rng.randrange(3), rng.random() < 0.2, w * h * rng.uniform(0.3, 1)
            objects.append({"label": names[kind], "box": [x, y, x + w, y + h], "crowd": crowd, "area": area})
            shared = {"image_id": image, "category_id": kind}
            truth.append(shared | {"id": len(truth) + 1, "bbox": [x, y, w, h], "iscrowd": crowd, "area": area})
            for _ in range(rng.randint(0, 2)):
                left, width, confidence = x + rng.uniform(-9, 9), w * rng.uniform(0.7, 1.2), rng.choice([0.3, 0.6, 0.9])
                results.append(shared | {"bbox": [left, y, width, h], "score": confidence})
                box = [2 * left, 4 * y, 2 * (left + width), 4 * (y + h)]
                written.append({"bbox_2d": box, "label": names[kind], "score": confidence})
        context = Context(Detection.Options(), training=False, frames=[Frame.of((500, 250), None)])
        groups.append(Group(Sample(id=str(image), answer=objects), context, [Completion("", answer=str(written))]))
    data = COCO()
    data.dataset = {
        "images": [{"id": n} for n in range(30)],
        "categories": [{"id": n} for n in range(3)],
        "annotations": truth,
    }
    with redirect_stdout(io.StringIO()):
        data.createIndex()
        run = COCOeval(data, data.loadRes(results), "bbox")
        run.evaluate(), run.accumulate(), run.summarize()
    assert list(Detection().metrics(groups[::-1]).values()) == pytest.approx([*run.stats[:6], run.stats[8]], abs=1e-12)
    assert 0.05 < run.stats[0] < 0.95


def test_an_iou_exactly_on_a_threshold_is_judged_as_from_the_coco_file():
    rng = Random(0)
    for _ in range(50):
        left, width = round(rng.uniform(0, 500), 2), round(rng.uniform(1, 100), 2)
        assert _coco_annotation(0, 0, (left, 0, left + width, 1))["bbox"][2] == width
