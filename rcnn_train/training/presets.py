"""The presets, and the settings of a run that are not part of the model."""

from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rcnn_runtime.models.config import ModelConfig, Positive, validate_fields
from rcnn_train.training.losses import SMOOTH_L1_BETA
from rcnn_train.training.matching import SamplingConfig

MOBILENET = "timm/mobilenetv3_large_100.ra_in1k"
DEFAULT_ROI_SAMPLING = SamplingConfig(positive_iou=0.5, negative_iou=0.5, samples=64, positive_share=0.4)
DEFAULT_ANCHOR_SAMPLING = SamplingConfig(
    positive_iou=0.6, negative_iou=0.3, keep_best=True, samples=256, positive_share=0.5
)

Count = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0)]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The training hyperparameters. The field names are the keys of the `recipe` section of a config."""

    batch: Count = 4
    """Images in one step of one process."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Positive = 2e-3
    trunk_rate: NonNegative = 0.5
    """The backbone's learning rate, as a fraction of `learning_rate`."""
    weight_decay: NonNegative = 0.05
    max_gradient_norm: Positive = 5.0
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """After each fully connected layer of the box head."""
    frozen_stride: Count = 4
    """The backbone's layers at this stride or finer are frozen."""
    frozen_norms: bool = False
    """Whether every batch norm of the backbone keeps its statistics."""
    flip: bool = True
    zoom: Annotated[float, Field(ge=1, le=4)] = 1.3
    """Images are scaled up or down by up to this factor."""
    anchors: SamplingConfig = DEFAULT_ANCHOR_SAMPLING
    border_anchors: bool = True
    """Whether anchors that cross the image's border are sampled."""
    rpn_lambda: NonNegative | None = None
    """The paper's λ, of an RPN box loss that is divided by the number of cells. None is torchvision's."""
    box_beta: NonNegative = SMOOTH_L1_BETA
    """The error at which the box losses turn from quadratic to linear."""
    rois: SamplingConfig = DEFAULT_ROI_SAMPLING
    candidates: Count = 300
    proposals: Annotated[int, Field(ge=1, le=20000)] = 150
    jittered: Annotated[int, Field(ge=0, le=64)] = 2
    """Extra RoIs made from each labelled box."""
    svm_c: Positive = 1e-3
    ridge_lambda: Positive = 1000.0

    def with_changes(self, changes: Any) -> "Recipe":
        """Return a validated copy with `changes`, the `recipe` section of a user's config."""
        fields = {"recipe": _merge_dicts(asdict(self), changes)}
        return validate_fields(_RecipeSection, fields, "config").recipe


class _RecipeSection(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    recipe: Recipe


def _merge_dicts(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _merge_dicts(old.get(name), value) for name, value in new.items()}
    return new


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A model size for `--arch`, and its recipe."""

    model: dict[str, Any]
    """Fields of the model's config. `derive_config` may select a subset of the strides."""
    short_sides: tuple[int, int]
    """The minimum and maximum of an image's shorter side after resizing."""
    small_object_size: int = 24
    """The side in pixels that the data's small objects should have after resizing."""
    proposal_count: int
    recipe: Recipe


def _make_fields(backbone: str, strides: tuple[int, ...], channels: int, **fields: Any) -> dict[str, Any]:
    defaults = {"pyramid_norm": True, "pooled_level": False, "roi_aligned": True, "roi_sampling_ratio": 1}
    return defaults | {"trunk": backbone, "trunk_strides": strides, "pyramid_channels": channels} | fields


def make_roi_sampling(samples: int, **fields: Any) -> SamplingConfig:
    """Return Fast R-CNN's sampling of `samples` RoIs in an image, with any further `fields`."""
    return SamplingConfig(positive_iou=0.5, negative_iou=0.5, samples=samples, positive_share=0.25, **fields)


PRESETS = {
    "tiny": Preset(
        model=_make_fields(MOBILENET, (8, 16), 48, head_fcs=(256,), roi_size=5),
        short_sides=(224, 416),
        proposal_count=50,
        recipe=Recipe(),
    ),
    "small": Preset(
        model=_make_fields(MOBILENET, (8, 16, 32), 64, head_fcs=(256, 256)),
        short_sides=(256, 512),
        proposal_count=100,
        recipe=Recipe(),
    ),
    "medium": Preset(
        model=_make_fields(
            "timm/resnet18.a1_in1k", (8, 16, 32), 128, head_fcs=(512, 512), roi_sampling_ratio=2
        ),
        short_sides=(384, 640),
        small_object_size=32,
        proposal_count=300,
        recipe=Recipe(
            batch=8,
            learning_rate=1e-3,
            trunk_rate=0.3,
            rois=make_roi_sampling(256),
            candidates=1000,
            proposals=500,
        ),
    ),
    "large": Preset(
        model=_make_fields(
            "timm/resnet50.a1_in1k",
            (4, 8, 16, 32),
            256,
            head_fcs=(1024, 1024),
            roi_sampling_ratio=2,
            pooled_level=True,
        ),
        short_sides=(512, 800),
        small_object_size=32,
        proposal_count=1000,
        recipe=Recipe(
            learning_rate=4e-4, trunk_rate=0.3, rois=make_roi_sampling(512), candidates=2000, proposals=1000
        ),
    ),
}


def get_fine_tuning_recipe(config: ModelConfig, *, on_gpu: bool) -> Recipe:
    """Return a recipe with a lower learning rate than a new model's, and frozen backbone norms."""
    is_wide = config.pyramid_channels > 128
    recipe = PRESETS["large" if is_wide and on_gpu else "medium" if on_gpu else "small"].recipe
    return replace(recipe, learning_rate=2e-4 if is_wide else 5e-4, trunk_rate=0.3, frozen_norms=True)


def select_default_preset(gpu_bytes: int) -> str:
    """Return the name of the preset for a GPU with `gpu_bytes` of memory. 0 means no GPU."""
    return "small" if not gpu_bytes else "medium" if gpu_bytes < 11 << 30 else "large"


def compute_default_epochs(image_count: int) -> int:
    """Return the default number of epochs. A small data set needs more for the same number of steps."""
    return min(max(round(8000 / image_count), 12), 100)
