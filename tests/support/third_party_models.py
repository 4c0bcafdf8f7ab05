"""Small ONNX graphs with the signature, metadata and output encoding of other projects' exporters.

Each locates the red patch in its input, and scores it by red minus blue as a fraction of white. A
box is therefore correct only if the channel order, the padding and the decoding are, and a score
only if the scaling is.
"""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

INPUT_SHAPE = (64, 96)
STRIDES = (8, 16, 32)
ANCHOR_COUNT = 8 * 12 + 4 * 6 + 2 * 3
CAR_INDEX = 2
NAMES = {0: "person", 1: "driver's cab", 2: "car"}
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])

# Every output is an affine function of these features, each of which is a row of the identity.
X0, Y0, X1, Y1, SCORE, LOG_WIDTH, LOG_HEIGHT, ONE = np.eye(8)
CORNERS = np.array([X0, Y0, X1, Y1])
CENTER_BOX = np.array([(X0 + X1) / 2, (Y0 + Y1) / 2, X1 - X0, Y1 - Y0])
NORMALIZED_BOX = CENTER_BOX / np.array(INPUT_SHAPE[::-1] * 2)[:, None]

_FEATURE_NODES = """
    float_image = Cast <to = 1> ({input_name})
    planes = Transpose <perm = {permutation}> (float_image)
    scaled = Mul (planes, std)
    pixels = Add (scaled, mean)
    first_image = Gather (pixels, zero)
    red = Gather (first_image, red_index)
    blue = Gather (first_image, blue_index)
    redness = Sub (red, blue)
    score = ReduceMax (redness)
    threshold = Mul (score, half)
    is_red = Greater (redness, threshold)
    mask = Cast <to = 1> (is_red)
    columns = ReduceMax <axes = [0]> (mask)
    rows = ReduceMax <axes = [1]> (mask)
    x0 = ArgMax <axis = 1> (columns)
    y0 = ArgMax <axis = 0> (rows)
    x1 = ArgMax <axis = 1, select_last_index = 1> (columns)
    y1 = ArgMax <axis = 0, select_last_index = 1> (rows)
    first_indices = Concat <axis = 1> (x0, y0)
    last_indices = Concat <axis = 1> (x1, y1)
    start = Cast <to = 1> (first_indices)
    last = Cast <to = 1> (last_indices)
    end = Add (last, one)
    size = Sub (end, start)
    log_size = Log (size)
    features = Concat <axis = 1> (start, end, score, log_size, one)
"""


def build_model(
    outputs,
    properties=None,
    input_name="images",
    input_shape=(1, 3, *INPUT_SHAPE),
    dtype=np.float32,
    mean=0.0,
    std=1.0,
    is_bgr=False,
):
    """Build a graph whose `outputs` are arrays of feature coefficients, without the batch axis.

    `input * std + mean` must be 1 for white.
    """
    permutation = [0, 3, 1, 2] if input_shape[3] == 3 else [0, 1, 2, 3]
    text = _FEATURE_NODES.format(input_name=input_name, permutation=permutation)
    nodes = [onnx.parser.parse_node(line) for line in text.strip().splitlines()]
    constants = {
        "mean": np.float32(mean).reshape(-1, 1, 1),
        "std": np.float32(std).reshape(-1, 1, 1),
        "zero": np.array(0),
        "red_index": np.array(2 if is_bgr else 0),
        "blue_index": np.array(0 if is_bgr else 2),
        "half": np.float32(0.5),
        "one": np.ones((1, 1), np.float32),
    }
    output_infos = []
    for name, coefficients in outputs.items():
        constants[f"{name}_weights"] = np.float32(coefficients)[None]
        constants["feature_shape"] = np.array([-1])
        nodes += [
            helper.make_node("Reshape", ["features", "feature_shape"], [f"{name}_features"]),
            helper.make_node("MatMul", [f"{name}_weights", f"{name}_features"], [name]),
        ]
        shape = (1, *coefficients.shape[:-1])
        output_infos.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info(input_name, element_type, input_shape)],
        output_infos,
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8)
    helper.set_model_props(model, properties or {})
    return model


def make_ultralytics_properties(**properties):
    defaults = {"author": "Ultralytics", "stride": 32, "task": "detect", "imgsz": [*INPUT_SHAPE]}
    return {key: str(value) for key, value in (defaults | {"names": NAMES} | properties).items()}


def build_yolov8(properties=None, class_count=3, extra_count=0, **options):
    """The patch, a weaker duplicate for NMS to remove, and extra values that exceed any score."""
    rows = np.zeros((ANCHOR_COUNT, 4 + class_count + extra_count, 8))
    rows[[5, 6], :4] = CENTER_BOX
    rows[[5, 6], 4 + CAR_INDEX] = [SCORE / 2, SCORE]
    rows[:, 4 + class_count :] = 9 * ONE
    properties = make_ultralytics_properties() if properties is None else properties
    return build_model({"output0": rows.transpose(1, 0, 2)}, properties, **options)


def build_yolov10(box=CORNERS, **properties):
    rows = np.zeros((300, 6, 8))
    rows[0] = [*box, SCORE, CAR_INDEX * ONE]
    return build_model({"output0": rows}, make_ultralytics_properties(**properties))


def build_ultralytics_rt_detr_scores():
    rows = np.zeros((300, 4 + len(NAMES), 8))
    rows[3, :4] = NORMALIZED_BOX
    rows[3, 4 + CAR_INDEX] = SCORE
    return build_model({"output0": rows}, make_ultralytics_properties(head="RTDETRDecoder"))


def _make_objectness_rows(row_count, class_count, row_index, box):
    rows = np.zeros((row_count, 5 + class_count, 8))
    rows[row_index, :5] = [*box, 0.8 * ONE]
    rows[row_index, 5 + CAR_INDEX] = SCORE / 0.8
    return rows


def build_yolov5(**options):
    rows = _make_objectness_rows(3 * ANCHOR_COUNT, 3, [7, 8], CENTER_BOX)
    return build_model({"output0": rows}, {"stride": "32", "names": str(NAMES)}, **options)


def build_yolox(is_decoded=False, class_count=80):
    """The patch is predicted at row 1, column 2 of the level with a stride of 16."""
    offsets = CENTER_BOX[:2] / 16 - [2 * ONE, ONE]
    log_sizes = np.array([LOG_WIDTH, LOG_HEIGHT]) - np.log(16) * ONE
    box = CENTER_BOX if is_decoded else [*offsets, *log_sizes]
    rows = _make_objectness_rows(ANCHOR_COUNT, class_count, 8 * 12 + 6 + 2, box)
    model = build_model({"output": rows}, std=1 / 255, is_bgr=True)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.array([value]), f"slice_{value}") for value in (0, 1)
    )
    model.graph.node[0].input[0] = "focus"
    model.graph.node.insert(
        0, helper.make_node("Slice", ["images", "slice_0", "slice_1"], ["focus"])
    )
    if is_decoded:
        model.graph.node.append(helper.make_node("Exp", ["log_size"], ["decoded_size"]))
    return model


def build_rt_detr(backbone_weight_name="model.backbone.res_layers.0.weight", class_count=80):
    boxes = np.zeros((300, 4, 8))
    boxes[0] = CORNERS / np.array(INPUT_SHAPE[::-1] * 2)[:, None]
    scores = np.zeros((300, 8))
    scores[0] = SCORE
    outputs = {"labels": np.tile(CAR_INDEX * ONE, (300, 1)), "boxes": boxes, "scores": scores}
    model = build_model(outputs, input_shape=("N", 3, *INPUT_SHAPE))
    graph = model.graph
    for node in graph.node:
        if node.output[0] in ("labels", "boxes"):
            node.output[0] = f"raw_{node.output[0]}"
    lines = [
        "labels = Cast <to = 7> (raw_labels)",
        "sizes = Concat <axis = 1> (orig_target_sizes, orig_target_sizes)",
        "float_sizes = Cast <to = 1> (sizes)",
        "boxes = Mul (raw_boxes, float_sizes)",
    ]
    graph.node.extend(map(onnx.parser.parse_node, lines))
    graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    graph.input.append(
        helper.make_tensor_value_info("orig_target_sizes", onnx.TensorProto.INT64, ("N", 2))
    )
    for name in (backbone_weight_name, "model.decoder.dec_score_head.2.bias"):
        graph.initializer.append(numpy_helper.from_array(np.zeros(class_count, np.float32), name))
    return model


def build_rf_detr(logit_count=91, class_index=3, has_metadata=False):
    """The patch's logit is 4 × its score − 2."""
    logits = np.tile(-9 * ONE, (20, logit_count, 1))
    logits[4, class_index] = 4 * SCORE - 2 * ONE
    outputs = {"dets": np.tile(NORMALIZED_BOX, (20, 1, 1)), "labels": logits}
    metadata = {
        "task": "detect",
        "means": IMAGENET_MEAN.tolist(),
        "stds": IMAGENET_STD.tolist(),
        "class_id_to_name": {"1": "person", str(class_index): "car"},
    }
    properties = {"rfdetr_inference": json.dumps(metadata)} if has_metadata else {}
    return build_model(outputs, properties, "input", mean=IMAGENET_MEAN, std=IMAGENET_STD)


def build_convolutional_yolo(shape):
    """A seeded network with SiLU, a flattened feature map and an anchor grid, traced at `shape`."""
    random = np.random.default_rng(0)
    nodes = []
    initializers = []

    def add_node(op_type, *inputs, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                initializers.append(numpy_helper.from_array(value, f"weight_{len(initializers)}"))
            names.append(value if isinstance(value, str) else initializers[-1].name)
        nodes.append(helper.make_node(op_type, names, [f"tensor_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def add_convolution(name, input_count, output_count, stride):
        weight = random.normal(0, (4.5 * input_count) ** -0.5, (output_count, input_count, 3, 3))
        bias = random.normal(0, 0.1, output_count)
        parameters = map(np.float32, (weight, bias))
        return add_node("Conv", name, *parameters, strides=[stride] * 2, pads=[1] * 4)

    name = "images"
    levels = []
    grid = []
    for stride in (2, 4, *STRIDES):
        name = add_convolution(name, 3 if stride == 2 else 16, 16, 2)
        name = add_node("Mul", name, add_node("Sigmoid", name))
        height = shape[0] // stride
        width = shape[1] // stride
        if stride == 32:
            name = add_node("Reshape", name, np.array([1, 2, 8, height * width]))
            name = add_node("Reshape", add_node("Tanh", name), np.array([1, 16, height, width]))
        if stride in STRIDES:
            levels.append(
                add_node("Reshape", add_convolution(name, 16, 5, 1), np.array([1, 5, -1]))
            )
            grid += [(x + 0.5, y + 0.5, stride) for y in range(height) for x in range(width)]
    grid = np.float32(grid).T
    values = add_node("Sigmoid", add_node("Concat", *levels, axis=2))
    centers = add_node("Add", add_node("Gather", values, np.array([0, 1]), axis=1), grid[None, :2])
    boxes = add_node("Mul", add_node("Concat", centers, centers, axis=1), grid[2:])
    add_node("Concat", boxes, add_node("Gather", values, np.array([2, 3, 4]), axis=1), axis=1)
    nodes[-1].output[0] = "output0"
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, (1, 3, *shape))],
        [helper.make_tensor_value_info("output0", onnx.TensorProto.FLOAT, (1, 7, grid.shape[1]))],
        initializers,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=7)
    helper.set_model_props(model, make_ultralytics_properties(imgsz=list(shape)))
    return model


def save_model(directory, model, description=None):
    """Write `model`, and its YAML `description` if there is one, and return the model's path."""
    path = directory / "network.onnx"
    onnx.save(model, path)
    if description is not None:
        (directory / "network.model.yaml").write_text(description, encoding="utf-8")
    return path
