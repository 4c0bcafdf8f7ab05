"""Parser for the crop that Lightroom or Camera Raw stores in a file's XMP metadata."""

from __future__ import annotations

from xml.etree import ElementTree

_RDF_NAMESPACE = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_CAMERA_RAW_NAMESPACE = "{http://ns.adobe.com/camera-raw-settings/1.0/}"
_DEFAULT_CROP_EDGES = {"CropLeft": 0, "CropTop": 0, "CropRight": 1, "CropBottom": 1}


def parse_xmp_crop(xmp: bytes) -> tuple[float, ...] | None:
    """Parse the crop in an XMP packet.

    Returns:
        (x0, y0, x1, y1) as fractions of the default crop, in the stored orientation. None if there
        is no crop, and an empty tuple if the crop is rotated or cannot be parsed.
    """
    if b"HasCrop" not in xmp:
        return None
    try:
        settings = _parse_settings(xmp)
        if settings.get("HasCrop") != "true" or settings.get("AlreadyApplied") == "true":
            return None
        x0, y0, x1, y1 = (
            float(settings.get(name, default)) for name, default in _DEFAULT_CROP_EDGES.items()
        )
        is_axis_aligned = not float(settings.get("CropAngle", 0))
    except (ElementTree.ParseError, ValueError, LookupError):
        return ()
    return (x0, y0, x1, y1) if is_axis_aligned and 0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1 else ()


def _parse_settings(xmp: bytes) -> dict[str, str]:
    """Return the top-level Camera Raw settings, in lowercase. Nested snapshots are ignored."""
    root = ElementTree.fromstring(xmp.strip(b"\0 \t\r\n"))
    properties: dict[str, str] = {}
    for rdf_element in root.iter(f"{_RDF_NAMESPACE}RDF"):
        for description in rdf_element:
            # A property may be an attribute or a child element.
            properties |= description.attrib
            properties |= {child.tag: child.text or "" for child in description}
    return {
        name.removeprefix(_CAMERA_RAW_NAMESPACE): value.strip().lower()
        for name, value in properties.items()
        if _CAMERA_RAW_NAMESPACE in name
    }
