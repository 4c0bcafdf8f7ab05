import json
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from rawdet import read_raw
from rawdet.raw.frame import map_box
from rawdet.report.detections.xmp import (
    StoredImageGeometry,
    format_sidecar,
    read_stored_image_geometry,
)
from tests.support.helpers import find_red_patch_box, make_mosaic, make_red_patch_image, write_dng

AREA_NAMESPACE = "{http://ns.adobe.com/xmp/sType/Area#}"
DETECTIONS = [
    {"class": "bird", "score": 0.91, "box": [10, 20, 50, 30]},
    {"class": 'Möwe <&"|\x01>', "score": 0.6, "box": [0, 0, 100, 200]},
    {"class": "bird", "score": 0.5, "box": [100, 0, 110, 10]},  # outside the default crop
]


@pytest.fixture
def sidecar_path(tmp_path):
    text = format_sidecar(DETECTIONS, StoredImageGeometry((0, 0, 100, 200), 0))
    (tmp_path / "a.xmp").write_text(text, encoding="utf-8")
    return tmp_path / "a.xmp"


def run_tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    result = subprocess.run([name, *arguments], capture_output=True, encoding="utf-8", check=True)
    assert not result.stderr
    return result.stdout


@pytest.mark.parametrize("orientation", range(1, 9))
def test_region_refers_to_default_crop_of_stored_image(tmp_path, orientation):
    crop_tags = [
        (50719, "I", 2, (8, 4)),  # DefaultCropOrigin
        (50720, "I", 2, (80, 50)),  # DefaultCropSize
        (51125, "2I", 4, (1, 10, 1, 10, 9, 10, 9, 10)),  # DefaultUserCrop
    ]
    mosaic = make_mosaic(make_red_patch_image(64, 96, (16, 10, 40, 24)))
    path = write_dng(tmp_path / "a.dng", mosaic, orientation=orientation, tags=crop_tags)
    frame = read_raw(path)
    box = map_box(find_red_patch_box(frame.mosaic), frame.mosaic_box, frame.window)
    geometry = read_stored_image_geometry(path, frame)
    text = format_sidecar([{"class": "a", "score": 1, "box": box}], geometry)
    area = ElementTree.fromstring(text).find(".//{*}Area")
    actual = [float(area.get(AREA_NAMESPACE + name)) for name in "xywh"]
    assert geometry.size == (80, 50)
    np.testing.assert_allclose(np.multiply(actual, (80, 50) * 2), [20, 13, 24, 14], atol=0.51)


def test_exiftool_reads_keywords_and_regions(sidecar_path):
    output = run_tool("exiftool", "-json", "-struct", "-validate", "-all", sidecar_path)
    (tags,) = json.loads(output)
    assert tags["Validate"] == "OK"
    assert tags["Subject"] == ["animal", "bird", 'Möwe <&" >']
    assert tags["HierarchicalSubject"] == ["rawdet|animal|bird", 'rawdet|Möwe <&" >']
    assert tags["RegionInfo"]["AppliedToDimensions"] == {"W": 100, "H": 200, "Unit": "pixel"}
    bird, _ = tags["RegionInfo"]["RegionList"]
    assert bird["Name"] == "bird"
    assert bird["Area"] == {"X": 0.3, "Y": 0.125, "W": 0.4, "H": 0.05, "Unit": "normalized"}


def test_exiv2_reads_keys_that_digikam_queries(sidecar_path):
    lines = run_tool("exiv2", "-PXkv", sidecar_path).splitlines()
    values = {key: value.strip() for key, _, value in (line.partition(" ") for line in lines)}
    assert values["Xmp.lr.hierarchicalSubject"].startswith("rawdet|animal|bird, ")
    region_key = "Xmp.mwg-rs.Regions/mwg-rs:RegionList[1]"
    assert values[f"{region_key}/mwg-rs:Name"] == "bird"
    assert float(values[f"{region_key}/mwg-rs:Area/stArea:x"]) == 0.3
