"""Two public Pascal VOC data sets, cloned from GitHub and split into `train`, `val` and `test`."""

import shutil
import subprocess

REPOSITORIES = {
    "raccoons": "datitran/raccoon_dataset",
    "cards": "EdjeElectronics/TensorFlow-Object-Detection-API-Tutorial-Train-Multiple-Objects-Windows-10",
}


def iterate_raccoons(clone):
    """Yield (split, image, label file). The number in a file's name selects its split."""
    for image in (clone / "images").glob("raccoon-*.jpg"):
        split = ("test", "val", "train", "train")[int(image.stem.removeprefix("raccoon-")) % 4]
        yield split, image, clone / "annotations" / f"{image.stem}.xml"


def iterate_cards(clone):
    """Yield (split, image, label file). The published training split is divided, and its test split kept."""
    for published in ("train", "test"):
        images = sorted((clone / "images" / published).glob("*.[jJ][pP][gG]"))
        for index, image in enumerate(images):
            yield (
                "val" if published == "train" and index % 4 == 1 else published,
                image,
                image.with_suffix(".xml"),
            )


def get_dataset(directory, name):
    """Return the path of the data set `name` in `directory`, which is created on first use."""
    path, clone = directory / f"{name}.data", directory / f"{name}.clone"
    if not clone.exists():
        url = f"https://github.com/{REPOSITORIES[name]}"
        subprocess.run(["git", "clone", "--quiet", "--depth", "1", url, clone], check=True)
    if not path.exists():
        partial = path.with_suffix(".partial")
        for split, *files in {"raccoons": iterate_raccoons, "cards": iterate_cards}[name](clone):
            (partial / split).mkdir(parents=True, exist_ok=True)
            for file in files:
                shutil.copy(file, partial / split)
        partial.rename(path)
    return path
