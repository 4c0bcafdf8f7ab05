"""Writes the fixtures that the `test_released*.py` modules open.

    python write.py VERSION

Run it with that release installed: it uses rawdet through the command line only. The fixtures go
to the directory VERSION beside this file, which must not exist. All RAW data is simulated.

Releases after 0.2.0 start from its fixture's weights and detect in its frames. Their JSON files:

    boxes.json: the detections, by model and frame.
    commands.json: the arguments that wrote each output, relative to the release's directory.
    fingerprint_inputs.json: the hashed text of each manifest tag that depends on an absolute path,
        with `<root>` for the parent of the release's directory.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import tifffile
import xxhash
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rawdet
from rawdet import cli

FIXTURE_ROOT = Path(__file__).resolve().parent
SMALL_RCNN_OVERRIDES = """
    MODEL.RESNETS.DEPTH 50 MODEL.RESNETS.STEM_OUT_CHANNELS 8 MODEL.RESNETS.WIDTH_PER_GROUP 8
    MODEL.RESNETS.RES2_OUT_CHANNELS 16 MODEL.RPN.CONV_DIMS [16] MODEL.ROI_BOX_HEAD.NUM_CONV 0
    MODEL.ROI_BOX_HEAD.FC_DIM 16 MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION 3 SOLVER.BASE_LR 0.005
    SOLVER.MAX_ITER 200 TEST.DETECTIONS_PER_IMAGE 10
""".split()
RUN_OVERRIDES = {
    "adaptive": ["MODEL.FRONTEND.NAME", "adaptive"],
    "denoise_luma": "MODEL.FRONTEND.NAME adaptive MODEL.FRONTEND.OPTIONS.denoise_luma True".split(),
    "yeo_johnson": ["INPUT.RAW.ENLARGE", "True", "INPUT.FORMAT", "BGR"],
    "rgb": ["MODEL.FRONTEND.NAME", ""],
}
RUN_FILE_NAMES = ("config.yaml", "last_checkpoint", "metrics.json", "model_final.pth")

FRAME_DIRECTORY = "../0.2.0/frames"
SCENE = f"{FRAME_DIRECTORY}/scene.dng"
BASE_RUN = "../0.2.0/adaptive"
ADAPT_COMMAND = "adapt datasets/bare/raw --sensor noise.yaml --ev -5 --steps 4 --size 96"
# These hold absolute paths or host names, or are empty.
EXCLUDED_FILES = ("log.txt", "events.out.*", ".rawdet-lock")


def run_subprocess(*arguments):
    subprocess.run([sys.executable, "-m", "rawdet", *map(str, arguments)], check=True)


def write_frames(scene, directory):
    """Write `scene` as a DNG, as a small dark mosaic file, and as one that needs downsampling."""
    directory.mkdir(parents=True)
    shutil.copy(scene, directory / "scene.dng")
    counts = tifffile.imread(scene)
    dark = np.random.default_rng(0).poisson((counts[40:160, 60:240].clip(128) - 128) / 64) + 128
    large = counts.reshape(96, 2, 144, 2).repeat(3, 0).repeat(3, 2).reshape(576, 864)[:540, :700]
    for name, pixels in (("dark", dark), ("large", large // 16 * 16)):
        tifffile.imwrite(directory / f"{name}.tif", pixels.astype("u2"), compression="zlib")
    sensor_config = "layout: RGGB\nblack: 128\nwhite: 4095\nwhite_balance: [2.1, 1, 1.7]\n"
    (directory / "sensor.yaml").write_text(sensor_config)


def write_0_2_0(output_directory):
    """Write checkpoint format 1, ONNX format 1, and the frames that all versions share."""
    os.environ.update(DETECTRON2_DATASETS="demo", RAWDET_CACHE="cache")
    run_subprocess("demo", "--steps", 1, "--output", "demo")
    scene = "demo/scenes/raw/val_000.dng"
    write_frames(scene, output_directory / "frames")
    boxes = {}
    for name, overrides in RUN_OVERRIDES.items():
        run_subprocess(
            "train", "--config-file", "demo", *SMALL_RCNN_OVERRIDES, *overrides, "OUTPUT_DIR", name
        )
        (output_directory / name).mkdir()
        for file_name in RUN_FILE_NAMES:
            shutil.copy(Path(name, file_name), output_directory / name)
        if name in ("adaptive", "rgb"):
            run_subprocess(
                "export", name, "--output", output_directory / f"{name}.onnx", "--frames", scene
            )
        run_subprocess(
            "detect", output_directory / "frames", "--model", name, "--output", "detections"
        )
        entries = json.loads(Path("detections/detections.json").read_text())
        boxes[name] = {Path(entry["file"]).name: entry["detections"] for entry in entries}
    (output_directory / "boxes.json").write_text(json.dumps(boxes) + "\n")


def run_command(command):
    """Run `command`, the space-separated arguments of `rawdet`, in this process."""
    print("rawdet", command, flush=True)
    cli.main(command.split())


def interrupt_command(command, step_count):
    """Run `command`, and interrupt it as Ctrl-C does after `step_count` optimizer steps."""
    step_indices = itertools.count()

    def raise_interrupt(*_):
        if next(step_indices) == step_count:
            raise KeyboardInterrupt

    with register_optimizer_step_pre_hook(raise_interrupt), pytest.raises(SystemExit, match="130"):
        run_command(command)


def write_json(path, content):
    Path(path).write_text(json.dumps(content) + "\n")


def write_inputs():
    """Write five labeled images, a sensor config with a noise model, and a tiny DETR."""
    # Not as `tests.support`: the repository root on the path could shadow the installed release.
    sys.path.append(str(FIXTURE_ROOT.parent / "support"))
    from tiny_models import save_tiny_model

    save_tiny_model(Path("transformers_model"))
    Path("noise.yaml").write_text(
        "layout: RGGB\nblack: 128\nwhite: 4095\nwhite_balance: [2.1, 1, 1.7]\n"
        "noise: [0.0001, 0.0000001]\n"
    )
    Path("images").mkdir()
    rng = np.random.default_rng(0)
    images = []
    annotations = []
    for index in range(5):
        x, y, width, height = rng.integers((2, 2, 30, 30), (44, 16, 50, 46)).tolist()
        image = np.full((64, 96, 3), rng.integers(40, 120, 3), np.uint8)
        image[y : y + height, x : x + width] = rng.integers(120, 250, 3)
        cv2.imwrite(f"images/{index}.png", image)
        images.append({"id": index, "file_name": f"{index}.png", "width": 96, "height": 64})
        annotation = {"id": index, "image_id": index, "category_id": index % 3 + 1}
        annotations.append(annotation | {"bbox": [x, y, width, height], "iscrowd": 0})
    names = ("person", "bicycle", "car")
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(names)]
    labels = {"images": images, "annotations": annotations, "categories": categories}
    write_json("images/train.json", labels)


def write_voc_and_yolo_datasets():
    """Write one frame in each format, since each parser builds its own dataset records."""
    texts = {
        "voc/annotations/0.xml": (
            "<annotation><size><width>96</width><height>64</height></size>"
            "<object><name>car</name><difficult>0</difficult><bndbox><xmin>11</xmin><ymin>9</ymin>"
            "<xmax>60</xmax><ymax>50</ymax></bndbox></object></annotation>\n"
        ),
        "yolo/labels/0.txt": "0 0.5 0.5 0.5 0.75\n",
        "yolo/classes.txt": "person\n",
    }
    for name, text in texts.items():
        Path("datasets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("datasets", name).write_text(text)
    for name in ("voc", "yolo"):
        Path("datasets", name, "raw").mkdir()
        shutil.copy("datasets/dng/raw/0.dng", Path("datasets", name, "raw"))


def write_boxes(models):
    boxes = {}
    for model in models:
        run_command(f"detect {FRAME_DIRECTORY} --model {model} --no-pictures --output ../{model}")
        entries = json.loads(Path("..", model, "detections.json").read_text())
        boxes[model] = {Path(entry["file"]).name: entry["detections"] for entry in entries}
    write_json("boxes.json", boxes)


def copy_fixtures(output_directory, *excluded_files):
    """Copy the working directory, after checking that no file holds a path of this machine."""
    ignore = shutil.ignore_patterns(*EXCLUDED_FILES, *excluded_files)
    staging_directory = shutil.copytree(".", Path("../staging"), ignore=ignore)
    machine_paths = (Path.cwd().parent, sys.prefix, Path(rawdet.__file__).parent, FIXTURE_ROOT)
    for path in staging_directory.rglob("*"):
        for machine_path in machine_paths:
            if path.is_file() and os.fsencode(machine_path) in path.read_bytes():
                raise ValueError(f"{path}: contains {machine_path}; expected relative paths only")
    shutil.copytree(staging_directory, output_directory)


def write_0_3_0(output_directory):
    """Write ONNX format 2 and `rawdet.json` format 1."""
    write_inputs()
    run_command("simulate images/train.json --images images --output datasets/dng")
    options = "--model transformers_model --steps 2 --size 128 --output adapted_hub"
    run_command(f"adapt datasets/dng/raw {options}")
    run_command(f"export {BASE_RUN} --frames {SCENE} --output rcnn.onnx")
    write_boxes(["adapted_hub", "rcnn.onnx"])
    copy_fixtures(output_directory, "datasets", "images", "noise.yaml", "transformers_model")


def build_0_4_0_commands():
    """Return each command by its output path, in dependency order."""
    simulate = "simulate images/train.json --images images"
    rcnn_settings = (
        f"{' '.join(SMALL_RCNN_OVERRIDES)} MODEL.WEIGHTS {BASE_RUN}/model_final.pth "
        "SOLVER.BASE_LR 0.0002 SOLVER.WARMUP_ITERS 0 SOLVER.MAX_ITER 6 SOLVER.IMS_PER_BATCH 2 "
        "DATASETS.TRAIN ('dng_train','bare_train','voc_all','yolo_all') "
        "DATASETS.TEST ('dng_train',)"
    )
    hub_settings = (
        "MODEL.WEIGHTS transformers_model INPUT.MIN_SIZE_TRAIN 96 INPUT.MIN_SIZE_TEST 96 SEED 1 "
        "SOLVER.AMP.ENABLED False SOLVER.MAX_ITER 2 SOLVER.WARMUP_ITERS 0 "
        "DATASETS.TRAIN ('dng_train',) DATASETS.TEST ()"
    )
    settings = {
        "rcnn": f"{rcnn_settings} MODEL.FRONTEND.NAME adaptive SOLVER.CHECKPOINT_PERIOD 4",
        "hub": hub_settings,
        "comparison": rcnn_settings,
    }
    commands = {
        "datasets/dng": f"{simulate} --camera phone --ev -1 --seed 3 --light shade",
        "datasets/bare": f"{simulate} --camera bare",
        "rcnn": "train --config-file demo",
        "hub": "train --config-file detr",
        "adapted_rcnn": f"{ADAPT_COMMAND} --model {BASE_RUN}",
        "adapted_hub": f"{ADAPT_COMMAND} --model transformers_model",
        "rcnn.onnx": f"export rcnn --frames {SCENE}",
        "hub.onnx": f"export hub --frames {SCENE}",
        "float16.onnx": f"export ../0.2.0/rgb --half --frames {SCENE}",
        "frontend.onnx": (
            f"export --frontend-only --frontend gamma --size 96 --shape 288x192 --frames {SCENE}"
        ),
        "curve.csv": "export ../0.2.0/yeo_johnson --bits 8",
        "detections": "detect datasets/dng/raw/0.dng --model adapted_hub",
        "prelabels": "detect datasets/dng/raw/0.dng --model adapted_hub --format coco",
        "rendered": "render datasets/dng/raw/0.dng",
        "evaluation": "eval dng_train --model adapted_hub",
        "comparison": "compare --configs demo --frontends yeo_johnson --seeds 0 --ev 0",
    }
    return {
        name: f"{command} --output {name} {settings.get(name, '')}".strip()
        for name, command in commands.items()
    }


def write_0_4_0(output_directory):
    """Write one output of each command, and interrupted runs of `train` and `adapt`."""
    write_inputs()
    commands = build_0_4_0_commands()
    hash_text = xxhash.xxh3_128_hexdigest
    with mock.patch("xxhash.xxh3_128_hexdigest", wraps=hash_text) as hash_spy:
        for name, command in commands.items():
            if name == "rcnn":
                write_voc_and_yolo_datasets()
                interrupt_command(command, 4)
                shutil.copytree(name, "unfinished_rcnn")
                command = command.replace("train", "train --resume", 1)
            elif name == "adapted_rcnn":
                # `adapt` saves its state at time intervals; this makes it save after each step.
                with mock.patch("time.monotonic", itertools.count(step=1000).__next__):
                    interrupt_command(command, 2)
                shutil.copytree(name, "unfinished_adapted_rcnn")
            run_command(command)
    manifests = "".join(path.read_text() for path in Path().rglob(".rawdet-written"))
    root = str(Path.cwd().parent)
    fingerprint_inputs = {}
    for call in hash_spy.call_args_list:
        text = bytes(call.args[0])
        if hash_text(text) in manifests and root.encode() in text:
            fingerprint_inputs[hash_text(text)] = text.decode().replace(root, "<root>")
    write_json("fingerprint_inputs.json", fingerprint_inputs)
    write_json("commands.json", commands)
    write_boxes(["rcnn", "hub", "adapted_rcnn", "adapted_hub", "rcnn.onnx", "hub.onnx"])
    # The unfinished run has the numbered checkpoint; the other copy would only add bytes.
    Path("rcnn/model_0000003.pth").unlink()
    copy_fixtures(output_directory)


def write_0_6_0(output_directory):
    """Write ONNX format 4, with a constructed network whose description is not the default."""
    sys.path.append(str(FIXTURE_ROOT.parent / "support"))
    from third_party_models import build_yolox, save_model

    description = "classes: {0: person, 2: car}\nmean: [0, 0, -4]\nstd: [1, 1, 0.25]\npadding: 0"
    save_model(Path(), build_yolox(class_count=3), description)
    # A joined file runs behind the installed front-end, and `gamma` is a fixed function.
    run_command(f"export network.onnx --frontend gamma --frames {SCENE} --output joined.onnx")
    write_boxes(["joined.onnx"])
    copy_fixtures(output_directory, "network.*", ".rawdet-*")


def write_0_7_0(output_directory):
    """Write format 3 of the checkpoint and `rawdet.json`, with a selection and its split."""
    write_inputs()
    labels_path = Path("images/train.json")  # a frozen detector needs classes that it has
    labels = json.loads(labels_path.read_text())
    labels["categories"] = labels["categories"][:1]
    labels["annotations"] = [entry | {"category_id": 1} for entry in labels["annotations"]]
    write_json(labels_path, labels)
    run_command("simulate images/train.json --images images --output datasets/dng")
    command = (
        "train --config-file detr --output frozen_hub MODEL.WEIGHTS transformers_model "
        "MODEL.FRONTEND.FREEZE_DETECTOR True INPUT.RAW.TILE_SIZE 1024 INPUT.MIN_SIZE_TRAIN 96 "
        "INPUT.MIN_SIZE_TEST 96 SEED 1 SOLVER.AMP.ENABLED False SOLVER.MAX_ITER 2 "
        "SOLVER.WARMUP_ITERS 0 DATASETS.TRAIN ('dng_train',) DATASETS.TEST ('dng_train',) "
        "TEST.SELECTION_DATASET dng_train MODEL.FRONTEND.LR_FACTOR 1.0"
    )
    # A checkpoint records the initial model's absolute path, which a fixture must not contain.
    abspath = os.path.abspath
    with mock.patch(
        "os.path.abspath", lambda path: path if path == "transformers_model" else abspath(path)
    ):
        run_command(command)
    write_boxes(["frozen_hub"])
    inputs = ("datasets", "images", "noise.yaml", "transformers_model")
    copy_fixtures(output_directory, *inputs, "inference")


def main(version):
    output_directory = FIXTURE_ROOT / version
    if rawdet.__version__ != version:
        sys.exit(f"rawdet {rawdet.__version__} is installed; expected {version}")
    if output_directory.exists():
        sys.exit(f"{output_directory}: exists; a release's fixtures are written once")
    writers = {
        "0.2.0": write_0_2_0,
        "0.3.0": write_0_3_0,
        "0.4.0": write_0_4_0,
        "0.6.0": write_0_6_0,
        "0.7.0": write_0_7_0,
    }
    with tempfile.TemporaryDirectory() as root:
        if version != "0.2.0":
            shutil.copytree(FIXTURE_ROOT / "0.2.0", Path(root, "0.2.0"))
        Path(root, version).mkdir()
        os.chdir(Path(root, version))
        os.environ.update(DETECTRON2_DATASETS="datasets", RAWDET_CACHE=f"{root}/cache")
        writers[version](output_directory)


if __name__ == "__main__":
    main(sys.argv[1])
