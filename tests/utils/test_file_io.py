import pytest

from rawdet.labels.settings import read_label_settings
from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_json, read_yaml
from rawdet.utils.validation import normalize_keys


def load_yaml(directory, text, **options):
    path = directory / "settings.yaml"
    path.write_text(text, encoding="utf-8")
    return read_yaml(path, **options)


@pytest.mark.parametrize(
    ("scalar", "expected"),
    [
        ("0256", 256),
        ("0089", 89),
        ("-010", -10),
        ("0xFFF", 4095),
        ("0b11", 3),
        ("65_535", 65535),
        ("1e-5", 1e-5),
        ("2.5E3", 2500.0),
        ("-.5", -0.5),
        ("1:30", "1:30"),
        ("1:30.5", "1:30.5"),
        ("2024-01-02", "2024-01-02"),
        ("no", "no"),
        ("10p", "10p"),
        ("'12'", "12"),
        ("true", True),
        ("", None),
    ],
)
def test_read_yaml_scalar_types(tmp_path, scalar, expected):
    value = load_yaml(tmp_path, f"key: {scalar}\n")["key"]
    assert (value, type(value)) == (expected, type(expected))


def test_read_yaml_as_strings_preserves_scalars(tmp_path):
    text = "names: !!python/tuple [no, 010, null, 1.50, a\u00a0b]\nnc:\n0: true\n"
    expected = {"names": ["no", "010", "null", "1.50", "a\u00a0b"], "nc": "", "0": "true"}
    assert load_yaml(tmp_path, text, as_strings=True) == expected


@pytest.mark.parametrize("as_strings", [False, True])
def test_read_yaml_allows_aliases_and_overriding_merged_keys(tmp_path, as_strings):
    text = "base: &base {a: x, b: y}\nchild:\n  <<: *base\n  b: z\n"
    assert load_yaml(tmp_path, text, as_strings=as_strings)["child"] == {"a": "x", "b": "z"}


@pytest.mark.parametrize("space", ["\t", "\u00a0", "\u202f", "\u3000"])
def test_read_yaml_accepts_other_spaces_as_separators(tmp_path, space):
    text = "a: 1 # note\nb: [1, 2]\nc:\n  - 3\n  - 4\n".replace(" ", space)
    assert load_yaml(tmp_path, text) == {"a": 1, "b": [1, 2], "c": [3, 4]}


def make_nested_aliases(template):
    levels = [
        f"k{level}: &k{level} " + template.format(", ".join([f"*k{level - 1}"] * 10))
        for level in range(1, 7)
    ]
    return "\n".join(["k0: &k0 {a: 1}", *levels])


@pytest.mark.parametrize("as_strings", [False, True])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\n'a': 3\n", "line 3: duplicate key 'a', first given at line 1"),
        ("names:\n  0: car\n  0: bus\n", "line 3: duplicate key '0', first given at line 2"),
        (make_nested_aliases("[{}]"), "line 5: aliases expand"),
        (make_nested_aliases("{{<<: [{}]}}"), "line 5: aliases expand"),
        ("a: 1\nb: &b [*b]\n", "line 2: aliases expand"),
        ("a: 1\nb: [1, 2\nc: 3\n", "flow sequence at line 2"),
        ("a: 1\nb: \x01\n", r"U\+0001 at line 2"),
    ],
    ids=["duplicate", "nested_duplicate", "aliases", "merges", "cycle", "syntax", "control"],
)
def test_read_yaml_error_names_file_and_line(tmp_path, text, message, as_strings):
    with pytest.raises(RawError, match=f"settings.yaml: .*{message}"):
        load_yaml(tmp_path, text, as_strings=as_strings)


@pytest.mark.parametrize("value", ["!!bool maybe", "!!timestamp x", "!!python/name:os.getcwd"])
def test_read_yaml_rejects_invalid_tags(tmp_path, value):
    with pytest.raises(RawError, match="malformed YAML"):
        load_yaml(tmp_path, f"a: {value}\n")


def test_read_json_unique_keys_rejects_duplicate(tmp_path):
    path = tmp_path / "sensor.json"
    path.write_text('{"black": 256, "black": 0}')
    with pytest.raises(RawError, match="duplicate key 'black'"):
        read_json(path, unique_keys=True)


def test_normalize_keys_rejects_keys_that_differ_in_case():
    with pytest.raises(RawError, match="duplicate sensor key 'black'"):
        normalize_keys({"black": 256, "Black": 0}, ["black"], "sensor")


def test_label_settings_accept_boolean_words_and_zero_padding(tmp_path):
    text = "stretched: On\nmatch_folders: off\nlens_corrected: no\nlabel_frame: [010, 0, 0640, 480]"
    (tmp_path / "label_settings.yaml").write_text(text)
    settings = read_label_settings(tmp_path)
    assert (settings.stretched, settings.match_folders) == (True, False)
    assert (settings.lens_corrected, settings.label_frame) == (False, (10, 0, 640, 480))
