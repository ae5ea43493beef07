"""A large Hugging Face detector that labels frames."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rcnn_runtime.detections import Detections
from rcnn_runtime.errors import ModelError, get_first_line
from rcnn_runtime.models.class_names import match_class_names
from rcnn_runtime.system.formatting import format_list
from rcnn_runtime.system.installation import require_extra


class Teacher:
    """A Hugging Face object detector. No pickle and no remote code is loaded.

    Args:
        name: A repo or directory with safetensors weights.
        score: The minimum score of a detection.
        only: The classes to detect. By default all.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """

    def __init__(self, name: str, *, score: float, only: Sequence[str] = (), device: str = "auto") -> None:
        if Path(name).is_file():
            raise ModelError(f"teacher must be a Hugging Face repo or directory, but {name} is a file")
        # Otherwise a repo without safetensors makes transformers ask a service to convert it, in public.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        with require_extra("train", "rcnn label"):
            import transformers

            from rcnn_train.device import select_device

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name, self.score = name, score
        self.device = select_device(device)
        try:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.classes = _select_classes(config.id2label, only)
            self._processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            model, load_info = transformers.AutoModelForObjectDetection.from_pretrained(
                name, config=config, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load the teacher {name}: {get_first_line(error)}") from error
        # transformers initializes missing weights randomly, which would give random labels.
        if missing := sorted(load_info["missing_keys"]):
            raise ModelError(f"the teacher {name} has no weights for {format_list(missing, 2)}")
        self._model = model.to(self.device).eval()

    def __call__(self, frame: np.ndarray) -> Detections:
        """Return the detections of the selected classes in an (H, W, 3) BGR `frame`, clipped to it."""
        import torch

        height, width = frame.shape[:2]
        rgb = np.ascontiguousarray(frame[..., ::-1])
        inputs = self._processor(images=rgb, input_data_format="channels_last", return_tensors="pt")
        with torch.inference_mode():
            outputs = self._model(**inputs.to(self.device))
        (result,) = self._processor.post_process_object_detection(
            outputs, threshold=self.score, target_sizes=[(height, width)]
        )
        boxes, scores, labels = (result[key].float().cpu().numpy() for key in ("boxes", "scores", "labels"))
        boxes = boxes.clip(0, np.array([width, height] * 2, np.float32))
        class_ids = labels.astype(np.int64)
        class_names = np.array([self.classes.get(class_id, "") for class_id in class_ids.tolist()], str)
        keep_mask = (class_names != "") & (boxes[:, 2:] - boxes[:, :2] >= 1).all(axis=1)
        detections = Detections(boxes, scores, class_ids, class_names)[keep_mask]
        return detections[np.argsort(-detections.confidence, kind="stable")]


def _select_classes(id2label: dict[int, str], only: Sequence[str]) -> dict[int, str]:
    """Return the names by id, in id order, of the classes in `only` or, if that is empty, of all."""
    classes = sorted((int(class_id), name) for class_id, name in id2label.items() if name != "N/A")
    names = [name for _, name in classes]
    indices = match_class_names(only, names)
    if unknown := [name for name, index in zip(only, indices, strict=True) if index < 0]:
        raise ModelError(f"the teacher has no class {format_list(unknown)}; it has {format_list(names, 100)}")
    return dict(entry for index, entry in enumerate(classes) if not only or index in indices)
