"""Open the training and validation data of a run. This module does not import torch."""

import hashlib
from itertools import compress

import numpy as np

from rcnn_runtime.log import log
from rcnn_runtime.models.class_names import match_class_names
from rcnn_runtime.system.formatting import format_count, format_list
from rcnn_train.data import (
    DataError,
    Dataset,
    DatasetSplits,
    align_classes,
    merge,
    open_data,
    split_train_val,
    with_classes,
)
from rcnn_train.data.combining import TrainingData, split_sources
from rcnn_train.data.image_record import create_image_record, find_recorded_images
from rcnn_train.data.problems import Problems
from rcnn_train.data.split_checks import (
    find_trainable_classes,
    has_objects_to_score,
    report_duplicates,
    report_untrainable_classes,
)
from rcnn_train.training.options import TrainOptions


def open_datasets(options: TrainOptions) -> TrainingData:
    """Return the data of a new run. `train` has only the classes that it has examples of."""
    sources = [open_data(path, options.images) for path in options.data]
    data, problems = _select_images(sources, options), Problems()
    labelled = merge([data.train, data.val, *(source.all for source in sources)])
    if options.only:
        labelled = with_classes(labelled, data.train.class_names)
    report_untrainable_classes(data.train, labelled, problems)
    if options.val or any(source.has_val_split for source in sources):
        report_duplicates({"train": data.train, "val": data.val}, problems)
    if empty_names := list(compress(labelled.class_names, labelled.class_counts == 0)):
        count = format_count(len(empty_names), "class")
        log.info("The model leaves out %s with no boxes: %s", count, format_list(empty_names))
    for line in problems.format_lines():
        log.warning("%s", line)
    return _drop_untrainable_classes(data)


def reopen_datasets(options: TrainOptions, roles: str | None) -> TrainingData:
    """Return the data of a resumed run that saved `roles`, which are None if the first release began it."""
    sources = [open_data(path, options.images) for path in options.data]
    if roles is not None:
        return _drop_untrainable_classes(_select_images(sources, options, roles))
    if options.val:
        return _select_images(sources, options)
    pairs = [
        source.train_val() if source.has_val_split else split_train_val(source.training(), by_content=False)
        for source in sources
    ]
    train, val = map(merge, zip(*pairs, strict=True))
    return _select_classes(TrainingData(train, val), options)


def record_training_images(data: TrainingData, source_record: str | None) -> str:
    """Return the new model's record, which includes `source_record`, that of the model to fine-tune."""
    if trained_image_count := find_recorded_images(data.val.paths, source_record).sum():
        message = (
            "The source model was trained on %d of the %d validation images, so the AP will be too high."
        )
        log.warning(message, trained_image_count, len(data.val))
    paths = [dataset.paths for dataset in (data.train, data.unused) if dataset is not None]
    return create_image_record(np.concatenate(paths), source_record)


def _select_images(
    sources: list[DatasetSplits], options: TrainOptions, roles: str | None = None
) -> TrainingData:
    if not options.val:
        return _select_classes(split_sources(sources, roles), options)
    val_splits = open_data(options.val, options.images)
    split = val_splits.default_split
    log.info("Validating on %s of %s.", "all" if split == "all" else f"the {split} split", options.val)
    train = merge([source.training() for source in sources])
    return _select_classes(TrainingData(train, val_splits.split()), options)


def _drop_untrainable_classes(data: TrainingData) -> TrainingData:
    """Remove them from `train`, and so from the model. `val` keeps them, so that the report lists them."""
    if not has_objects_to_score(data.val, data.train):
        raise DataError("the validation images have no object of a class that has training boxes")
    names = list(compress(data.train.class_names, find_trainable_classes(data.train)))
    return data._replace(train=with_classes(data.train, names))


def _select_classes(data: TrainingData, options: TrainOptions) -> TrainingData:
    """Apply `options.only`, give both data sets the same classes, and check that they can be used."""
    train, val = data.train, data.val
    if options.only:
        indices = match_class_names(options.only, train.class_names)
        if (indices < 0).any():
            unknown_names = format_list(np.array(options.only)[indices < 0])
            raise DataError(f"the data has no class {unknown_names}; it has {format_list(train.class_names)}")
        names = [train.class_names[index] for index in np.unique(indices)]
        train, val = with_classes(train, names), with_classes(val, names)
    val = align_classes(val, train)
    if train.crowd.all():
        raise DataError("the training images have no labelled objects to learn from")
    if (val.crowd | val.difficult).all():
        raise DataError("the validation images have no labelled objects: give some that do with --val")
    if overlap_count := np.isin(val.paths, train.paths).sum():
        message = "%d of the %d validation images are also trained on, so the AP will be too high."
        log.warning(message, overlap_count, len(val))
    return data._replace(train=train, val=val)


def compute_fingerprint(*datasets: Dataset) -> str:
    """Return a hash of the classes, image sizes and labels of `datasets`. It does not depend on paths."""
    digest = hashlib.sha256()
    for dataset in datasets:
        digest.update(repr((dataset.class_names, dataset.class_ids)).encode())
        for column in (dataset.sizes, dataset.box_offsets, dataset.boxes, dataset.labels, dataset.crowd):
            digest.update(column.tobytes())
    return digest.hexdigest()
