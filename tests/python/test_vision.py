"""`raddle.vision` and `raddle detect` against libreyolo, with seeded weights."""

import json
import os
import subprocess
import sys

import numpy
import pytest
import safetensors.torch
import torch
from conftest import needs_gpu
from PIL import Image
from seeded_gtr import libreyolo, reference, seeded_model

from raddle.vision import Detector

SIDE = 160


@pytest.fixture(scope="module")
def tiny():
    return seeded_model("tiny", SIDE)


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    return saved({"model": tiny.state_dict()}, tmp_path_factory.mktemp("gtr"))


@pytest.fixture(scope="module")
def detector(checkpoint):
    return Detector(checkpoint, "cpu", size=SIDE)


def saved(contents, folder):
    torch.save(contents, folder / "gtr.pth")
    return folder / "gtr.pth"


def pixels(width=213, height=120):
    return numpy.array(
        Image.fromarray(numpy.random.randint(0, 256, (9, 16, 3), "uint8")).resize((width, height))
    )


def error(got, exact):
    return float((got - exact).abs().max() / exact.abs().max())


def matched(boxes, exact):
    """How far our nearest query is from each of the reference's, and which. Near ties may swap two."""
    return torch.cdist(exact[0], boxes[0], p=float("inf")).min(dim=1)


@pytest.mark.parametrize(
    ("size", "side"),
    [("tiny", SIDE), ("s", 224), *(pytest.param(size, 640, marks=pytest.mark.full) for size in "smlx")],
)
def test_the_cpu_gives_libreyolos_features_and_boxes(size, side, tmp_path):
    model, batch = seeded_model(size, side), torch.randn(1, 3, side, side)
    detector = Detector(saved(model.state_dict(), tmp_path), "cpu", size=side)
    maps, exact_logits, exact_boxes = reference(model, batch)
    assert max(error(got, exact) for got, exact in zip(detector.features(batch), maps, strict=True)) < 1e-3
    logits, boxes = detector(batch)
    distances, order = matched(boxes, exact_boxes)
    assert distances.max() < 1e-3
    assert (logits[:, order] - exact_logits).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("device", "size", "side"),
    [
        ("sim", "tiny", SIDE),
        *(pytest.param("sim", size, SIDE, marks=pytest.mark.full) for size in "sl"),
        *(pytest.param("cuda", size, 640, marks=needs_gpu) for size in "smlx"),
    ],
)
def test_the_kernels_give_them_in_f16(device, size, side, tmp_path):
    model, batch = seeded_model(size, side), torch.randn(1, 3, side, side)
    detector = Detector(saved(model.state_dict(), tmp_path), device, size=side)
    *features, logits, boxes = detector._run(batch, 0, 5)
    if device == "cuda":
        assert torch.equal(detector(batch.cuda())[1], boxes.cuda())
    maps, exact_logits, exact_boxes = reference(model, batch)
    assert max(error(got, exact.flatten(2).mT) for got, exact in zip(features, maps, strict=True)) < 1e-2
    # Rounding changes which queries just make the cut.
    distances, order = matched(boxes, exact_boxes)
    assert distances.quantile(0.9) < 1e-2
    assert (logits[:, order] - exact_logits).abs().amax(dim=2).quantile(0.9) < 5e-2


@pytest.mark.parametrize("sides", [(213, 120), (50, 700), (SIDE, SIDE), (1, 1)])
def test_pictures_are_prepared_as_libreyolo_does(detector, sides):
    picture = pixels(*sides)
    # From version 13 on, Pillow would take the height of a tall picture first.
    across = Image.fromarray(picture).resize((SIDE, sides[1]), Image.Resampling.BILINEAR)
    given = numpy.array(across) if sides[1] > sides[0] else picture
    exact, _ = libreyolo("preprocess.ec").preprocess_numpy(given, SIDE)
    numpy.testing.assert_allclose(detector.normalize(picture), exact, atol=1e-6, rtol=0)


def test_detections_are_libreyolos(tiny, detector):
    picture = pixels()
    _, logits, boxes = reference(tiny, torch.from_numpy(detector.normalize(picture))[None])
    threshold = float(logits.flatten().topk(21).values[-2:].mean().sigmoid())
    exact = libreyolo("postprocess.dfine").postprocess(
        {"pred_logits": logits, "pred_boxes": boxes}, threshold, original_size=(213, 120)
    )
    found = detector.detect(picture, threshold)
    assert [each.class_id for each in found] == exact["classes"].tolist()
    numpy.testing.assert_allclose([each.score for each in found], exact["scores"], atol=1e-5)
    numpy.testing.assert_allclose([each.box for each in found], exact["boxes"], atol=1e-2)
    assert detector.labels == list(libreyolo("utils.general").COCO_CLASSES)
    assert len(found) == 20 and found[0].label == detector.labels[found[0].class_id]
    assert len(detector.detect(picture, 0)) == 300


def test_a_batch_is_each_picture_alone(detector):
    batch = torch.randn(2, 3, SIDE, SIDE)
    assert torch.equal(detector(batch)[0][1], detector(batch[1])[0][0])
    with pytest.raises(ValueError, match=r"\(3, 160, 160\)"):
        detector(batch[..., :100])


class Command:
    """Unpickling it would make a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_each_kind_of_checkpoint_gives_the_same(tiny, detector, tmp_path):
    weights, batch = tiny.state_dict(), torch.randn(3, SIDE, SIDE)
    others, exact = {name: tensor * 0 for name, tensor in weights.items()}, detector(batch)[0]
    strided = {name: each.mT.contiguous().mT if each.ndim > 1 else each for name, each in weights.items()}
    for contents in (
        weights,
        strided,
        {
            "model": others,
            "ema": {"module": weights, "updates": 7},
            "optimizer": {"state": {0: {"step": 1.0}}},
        },
        {"model": others, "ema": weights, "score": numpy.float64(0.5), "hook": Command(tmp_path / "made")},
        {"model": {f"module.{name}": tensor for name, tensor in weights.items()}},
    ):
        assert torch.equal(Detector(saved(contents, tmp_path), "cpu", size=SIDE)(batch)[0], exact)
    assert not (tmp_path / "made").exists()
    (tmp_path / "gtr.pth").unlink()
    safetensors.torch.save_file(
        {name: each.clone() for name, each in weights.items()}, tmp_path / "model.safetensors"
    )
    assert torch.equal(Detector(tmp_path, "cpu", size=SIDE)(batch)[0], exact)


def test_libreyolos_names_label_the_classes(tmp_path):
    contents = {
        "model": seeded_model("tiny", SIDE, 3).half().state_dict(),
        "names": {0: "köln", 1: "b", 2: "c"},
    }
    assert Detector(saved(contents, tmp_path), "cpu", size=SIDE).labels == ["köln", "b", "c"]


def test_other_checkpoints_are_refused_by_name(tiny, checkpoint, tmp_path):
    weights = tiny.state_dict()
    for contents, words in [
        (seeded_model("tiny", SIDE, mask_downsample_ratio=4).state_dict(), "instance segmentation"),
        ({name: each for name, each in weights.items() if name.startswith("backbone")}, "backbone alone"),
        ({"model": {"stem.weight": torch.ones(1)}, "model_family": "yolo9"}, "yolo9"),
        (torch.nn.Linear(2, 2).state_dict(), "another model"),
        (weights | {"encoder.stages.1.1.bias": torch.ones(3)}, "encoder.stages.1.1.bias"),
    ]:
        with pytest.raises(ValueError, match=words):
            Detector(saved(contents, tmp_path), "cpu", size=SIDE)
    (tmp_path / "cut.pth").write_bytes(checkpoint.read_bytes()[:-2000])
    for name in ("cut.pth", "absent.pth"):
        with pytest.raises(ValueError, match=name):
            Detector(tmp_path / name, "cpu")


def test_grey_alpha_deep_and_turned_pictures(detector, tmp_path):
    colour = Image.fromarray(pixels())
    grey, clear, turned = colour.convert("L"), colour.copy(), Image.Exif()
    clear.putalpha(100)
    turned[0x0112] = 6
    sideways, paletted = colour.transpose(Image.Transpose.ROTATE_90), colour.quantize()
    for name, stored, options, shown, levels in [
        ("grey.png", grey, {}, grey, 0),
        ("alpha.png", clear, {}, colour, 0),
        ("palette.png", paletted, {}, paletted, 0),
        ("deep.png", Image.fromarray(numpy.array(grey).astype("uint16") * 257), {}, grey, 0),
        ("turned.png", sideways, {"exif": turned}, colour, 0),
        ("turned.webp", sideways, {"exif": turned, "lossless": True}, colour, 0),
        ("turned.jpg", sideways, {"exif": turned, "quality": 100, "subsampling": 0}, colour, 5),
        ("grey.jpg", grey, {"quality": 100, "progressive": True}, grey, 3),
        ("cmyk.jpg", colour.convert("CMYK"), {"quality": 100, "subsampling": 0}, colour, 5),
    ]:
        stored.save(tmp_path / name, **options)
        for given in (tmp_path / name, Image.open(tmp_path / name)):
            difference = numpy.abs(detector.normalize(given) - detector.normalize(shown))
            assert difference.max() <= levels / 255 / 0.224, given


def detect(*arguments, stdout=subprocess.PIPE):
    command = [
        sys.executable,
        "-m",
        "raddle",
        "detect",
        "--device=cpu",
        f"--size={SIDE}",
        *map(str, arguments),
    ]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=600)


def test_the_command_reports_bad_pictures_and_goes_on(checkpoint, detector, tmp_path):
    folder, picture = tmp_path / "in", Image.fromarray(pixels())
    folder.mkdir()
    for name in ("a.PNG", "cut.jpg", "z.webp"):
        picture.save(folder / name)
    (folder / "cut.jpg").write_bytes((folder / "cut.jpg").read_bytes()[:-500])
    (folder / "empty.png").touch()
    (folder / "notes.txt").write_text("no picture")
    Image.new("1", (1 << 14, (1 << 14) + 1)).save(folder / "huge.png")

    done = detect(
        checkpoint, folder, tmp_path / "absent.jpg", "--json", "--threshold=0", "--draw", tmp_path / "out"
    )
    assert done.returncode == 1 and "notes.txt" not in done.stderr
    for words in ("cut.jpg", "empty.png", "absent.jpg", "huge.png", "268435456"):
        assert words in done.stderr
    first, second = map(json.loads, done.stdout.splitlines())
    assert (first["image"], second["image"]) == (str(folder / "a.PNG"), str(folder / "z.webp"))
    best = detector.detect(picture, 0)[0]
    assert first["detections"][0] == {
        "class_id": best.class_id,
        "label": best.label,
        "score": pytest.approx(best.score),
        "box": pytest.approx(best.box),
    }
    drawn = Image.open(tmp_path / "out" / "a.PNG")
    assert drawn.size == picture.size and drawn.tobytes() != picture.tobytes()


def test_the_command_never_draws_over_its_input(checkpoint, tmp_path):
    Image.fromarray(pixels()).save(tmp_path / "a.png")
    assert "would overwrite" in detect(checkpoint, tmp_path, "--draw", tmp_path).stderr
    done = detect(checkpoint, tmp_path, "--threshold=1")
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'a.png'}: 0 found\n")


def test_pictures_are_drawn_though_no_one_reads_the_results(checkpoint, tmp_path):
    for name in ("a.png", "b.png"):
        Image.fromarray(pixels()).save(tmp_path / name)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        assert detect(checkpoint, tmp_path, "--draw", tmp_path / "out", stdout=closed).returncode == 0
    assert sorted(os.listdir(tmp_path / "out")) == ["a.png", "b.png"]
