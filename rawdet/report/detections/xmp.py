"""XMP sidecars with keywords, and with regions in the Metadata Working Group's (MWG) schema."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
import rawpy

from rawdet.labels.class_groups import find_class_group
from rawdet.raw.frame import Box, RawFrame, map_points
from rawdet.raw.io.camera.libraw import open_libraw_file
from rawdet.raw.io.decoder_isolation import filter_decoder_stderr

ROOT_KEYWORD = "rawdet"

_NAMESPACES = {
    "xmlns:dc": "http://purl.org/dc/elements/1.1/",
    "xmlns:lr": "http://ns.adobe.com/lightroom/1.0/",
    "xmlns:mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "xmlns:stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "xmlns:stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
}
_RDF_NAMESPACE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_STRUCTURE = {"rdf:parseType": "Resource"}
# The characters that XML forbids, and the separator of hierarchical keywords.
_RESERVED_CHARACTER_PATTERN = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff|]")


class StoredImageGeometry(NamedTuple):
    """The image to which MWG regions refer: the default crop, before the EXIF orientation.

    Attributes:
        window: the default crop, in sensor coordinates.
        flip: LibRaw's flip bits, which turn the stored image upright.
    """

    window: Box
    flip: int

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of the stored image, in pixels."""
        x0, y0, x1, y1 = self.window
        width = round(x1 - x0)
        height = round(y1 - y0)
        return (height, width) if self.flip & 4 else (width, height)

    def normalize_box(self, box: Box) -> np.ndarray:
        """Map a box in sensor coordinates to (2, 2) corners from 0 to 1 in the stored image."""
        corners = map_points(box, self.window, (0, 0, 1, 1)).reshape(2, 2).clip(0, 1)
        if self.flip & 4:
            corners = corners[:, ::-1]
        is_mirrored = [bool(self.flip & 1), bool(self.flip & 2)]
        return np.sort(np.where(is_mirrored, 1 - corners, corners), axis=0)


def read_stored_image_geometry(path: Path, frame: RawFrame) -> StoredImageGeometry:
    """Return the geometry of the camera file `path`, which was decoded as `frame`."""
    with rawpy.RawPy() as raw, filter_decoder_stderr():
        open_libraw_file(raw, path)
        flip = raw.sizes.flip
    # The earlier crops are a user's, which a photo manager applies to the regions itself.
    window = frame.camera_crops[-1] if frame.camera_crops else frame.sensor_box
    return StoredImageGeometry(window, flip)


def format_sidecar(
    detections: Sequence[Mapping[str, Any]], geometry: StoredImageGeometry | None
) -> str:
    """Return the text of an XMP sidecar.

    Args:
        detections: the `detections` of an entry of detections.json.
        geometry: the photo's geometry, or None to write only keywords.
    """
    root = Element("x:xmpmeta", {"xmlns:x": "adobe:ns:meta/"})
    rdf = SubElement(root, "rdf:RDF", {"xmlns:rdf": _RDF_NAMESPACE})
    description = SubElement(rdf, "rdf:Description", {"rdf:about": "", **_NAMESPACES})
    hierarchies = [_build_hierarchy(detection["class"]) for detection in detections]
    _add_bag(description, "dc:subject", (name for names in hierarchies for name in names))
    keyword_paths = ("|".join([ROOT_KEYWORD, *names]) for names in hierarchies)
    _add_bag(description, "lr:hierarchicalSubject", keyword_paths)
    if geometry:
        _add_regions(description, detections, geometry)
    indent(root, " ")
    return tostring(root, encoding="unicode") + "\n"


def _format_keyword(class_name: str) -> str:
    return " ".join(_RESERVED_CHARACTER_PATTERN.sub(" ", class_name).split()) or "unnamed"


def _build_hierarchy(class_name: str) -> list[str]:
    return list(filter(None, [find_class_group(class_name), _format_keyword(class_name)]))


def _add_bag(parent: Element, tag: str, values: Iterable[str]) -> None:
    bag = SubElement(SubElement(parent, tag), "rdf:Bag")
    for value in dict.fromkeys(values):
        SubElement(bag, "rdf:li").text = value


def _add_regions(
    parent: Element, detections: Sequence[Mapping[str, Any]], geometry: StoredImageGeometry
) -> None:
    regions = SubElement(parent, "mwg-rs:Regions", _STRUCTURE)
    width, height = geometry.size
    dimensions = {"stDim:w": str(width), "stDim:h": str(height), "stDim:unit": "pixel"}
    SubElement(regions, "mwg-rs:AppliedToDimensions", dimensions)
    bag = SubElement(SubElement(regions, "mwg-rs:RegionList"), "rdf:Bag")
    for detection in detections:
        corners = geometry.normalize_box(detection["box"])
        center_and_size = [*corners.mean(0), *(corners[1] - corners[0])]
        if min(center_and_size) <= 0:  # the box is outside the default crop
            continue
        region = SubElement(bag, "rdf:li", _STRUCTURE)
        SubElement(region, "mwg-rs:Name").text = _format_keyword(detection["class"])
        SubElement(region, "mwg-rs:Description").text = f"rawdet score {detection['score']:.2f}"
        area = {
            f"stArea:{name}": f"{value:.6f}"
            for name, value in zip("xywh", center_and_size, strict=True)
        }
        SubElement(region, "mwg-rs:Area", area | {"stArea:unit": "normalized"})
