"""Recognises label formats that have no reader, so that a refusal can name them."""

import re
from pathlib import Path

from rcnn_train.data.parsing import read_head

_NUMBER = r"-?\d[\d.e+-]*"
# Each entry has the format's name, its file suffix, and patterns that all occur near the start of a file.
_SIGNATURES = (
    ("Create ML JSON", ".json", (r"\A\s*\[", r'"coordinates"\s*:\s*\{', r'"label"')),
    ("VGG Image Annotator (VIA) JSON", ".json", (r'"shape_attributes"|"_via_',)),
    ("Supervisely JSON", ".json", (r'"classTitle"',)),
    ("Datumaro JSON", ".json", (r'"items"\s*:\s*\[', r'"categories"\s*:\s*\{')),
    ("VoTT JSON", ".json", (r'"asset"\s*:', r'"regions"')),
    ("BDD100K (Scalabel) JSON", ".json", (r'"box2d"',)),
    ("V7 Darwin JSON", ".json", (r'"bounding_box"\s*:', r'darwin|"slot_names"')),
    ("Cityscapes JSON", ".json", (r'"imgHeight"', r'"objects"')),
    ("COCO results, which are predictions", ".json", (r"\A\s*\[", r'"image_id"', r'"score"', r'"bbox"')),
    ("Labelbox JSON", ".json .ndjson", (r'"data_row"\s*:|"Labeled Data"',)),
    ("SageMaker Ground Truth manifest", ".manifest .jsonl .json", (r'"source-ref"',)),
    ("Vertex AI JSON Lines", ".jsonl", (r'"boundingBoxAnnotations"',)),
    ("Hugging Face image metadata", ".jsonl", (r'"file_name"', r'"objects"')),
    ("CrowdHuman ODGT", ".odgt", ()),
    ("TFRecord", ".tfrecord .tfrecords .record", ()),
    ("Parquet", ".parquet", ()),
    ("Excel workbook", ".xlsx .xls", ()),
    ("dlib imglab XML", ".xml", (r"<dataset[\s>]", r"<image\s+file=")),
    ("roLabelImg XML", ".xml", (r"<robndbox>",)),
    ("UA-DETRAC XML", ".xml", (r"<sequence\s", r"<target_list>")),
    ("VGG Image Annotator (VIA) CSV", ".csv", (r"region_shape_attributes",)),
    ("Label Studio CSV", ".csv .tsv", (r"annotation_id", r"original_width")),
    ("AutoML Vision CSV", ".csv", (r"(?m)^(TRAIN\w*|VALIDAT\w+|TEST|UNASSIGNED),gs://",)),
    ("Keras RetinaNet CSV, which has no header", ".csv", (rf"\A[^,\n]+\.\w+(,{_NUMBER}){{4}},[^,\n]+\n",)),
    ("DOTA", ".txt", (rf"(?m)^({_NUMBER} +){{8}}[A-Za-z][\w-]*( +\d)? *$",)),
    ("KITTI tracking", ".txt", (rf"(?m)^\d+ -?\d+ [A-Za-z_]+( {_NUMBER}){{14,15}} *$",)),
    ("VisDrone", ".txt", (r"\A(\d+,){4}[01],\d+,[012],[012],?\s",)),
    ("WIDER FACE", ".txt", (r"\A\S+\.jpg\s+\d+\s+(\d+ ){9}\d",)),
    ("Keras YOLO text", ".txt", (r"(?m)^\S+\.(jpe?g|png)( (\d+,){4}\d+)+ *$",)),
)
SUFFIXES = tuple(dict.fromkeys(suffix for _, suffixes, _ in _SIGNATURES for suffix in suffixes.split()))


def identify_unsupported_format(path: Path) -> str | None:
    """Return the name of the format of the file `path`, if it is a known one that has no reader."""
    candidates = [entry for entry in _SIGNATURES if path.suffix.lower() in entry[1].split()]
    head = read_head(path) if candidates and path.is_file() else ""
    matches = (name for name, _, patterns in candidates if all(re.search(each, head) for each in patterns))
    return next(matches, None)
