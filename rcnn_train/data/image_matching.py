"""Rejects the matches that would put the labels of a missing image on another file of the same name."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rcnn_train.data.file_index import FileIndex, has_image_suffix, make_path_key
from rcnn_train.data.paths import strip_upload_prefix
from rcnn_train.data.problems import Problem, Problems
from rcnn_train.data.split_names import NO_SPLIT, UNKNOWN_SPLIT


class ImageMatch(NamedTuple):
    """An image name in a label file, and the file that was found for it."""

    declared: Path
    label_file: Path
    split: str
    path: Path
    is_direct: bool
    """Whether the declared path exists as it is written. Otherwise `path` comes from a search."""


def validate_matches(matches: Sequence[ImageMatch], file_index: FileIndex, problems: Problems) -> list[bool]:
    """Return whether each match is accepted, and add the rejected and the inexact ones to `problems`."""
    if all(match.is_direct for match in matches):
        return [True] * len(matches)
    rejections = dict.fromkeys(_find_foreign_matches(matches, file_index), Problem.MISSING)
    indices_by_path = defaultdict(list)
    for index, match in enumerate(matches):
        if index not in rejections:
            indices_by_path[match.path].append(index)
    for indices in indices_by_path.values():
        if len(indices) > 1:
            rejections |= _resolve_conflict({index: matches[index] for index in indices})
    for index, match in enumerate(matches):
        if index in rejections:
            problems.add(rejections[index], f"{match.declared} (in {match.label_file.name})")
        elif not match.is_direct and _is_inexact(match, file_index):
            problems.add(Problem.INEXACT_MATCH, f"{match.path} for {match.declared}")
    return [index not in rejections for index in range(len(matches))]


def _find_foreign_matches(matches: Sequence[ImageMatch], file_index: FileIndex) -> list[int]:
    """Return the indices of the search results in a directory that holds other images than those declared."""
    named_directories = {match.path.parent for match in matches if _has_declared_directory(match)}
    scopes = [(match.label_file.parent, match.declared.parent, match.split) for match in matches]
    direct_counts = Counter(scope for scope, match in zip(scopes, matches, strict=True) if match.is_direct)
    directory_counts = Counter(zip(scopes, (match.path.parent for match in matches), strict=True))
    direct_directories = {match.path.parent for match in matches if match.is_direct}
    directories_by_scope: dict[tuple[Path, Path, str], dict[Path, int]] = defaultdict(dict)
    for (scope, directory), count in directory_counts.items():
        directories_by_scope[scope][directory] = count
    distant = {
        scope: _find_distant_directories(scope[0], counts) for scope, counts in directories_by_scope.items()
    }
    indices = []
    for index, (scope, match) in enumerate(zip(scopes, matches, strict=True)):
        if match.is_direct:
            continue
        directory = match.path.parent
        is_outlier = directory not in direct_directories and (
            direct_counts[scope] >= directory_counts[scope, directory]
        )
        # Images of one declared directory, such as an upload directory, may have been sorted into several.
        is_sorted = len(directories_by_scope[scope]) > 1
        if (
            is_outlier
            or directory in distant[scope]
            or (
                _is_in_other_directory(match, file_index)
                and (
                    directory in named_directories or (file_index.image_directory_count > 1 and not is_sorted)
                )
            )
        ):
            indices.append(index)
    return indices


def _find_distant_directories(label_directory: Path, match_counts: dict[Path, int]) -> set[Path]:
    """Return the keys of `match_counts` that are farther from the labels than their own images are."""
    ancestors = {label_directory, *label_directory.parents}
    depths = {each: len({each, *each.parents} & ancestors) for each in match_counts}
    nearest = max(match_counts, key=lambda directory: (depths[directory], match_counts[directory]))
    return {
        directory
        for directory, count in match_counts.items()
        if depths[directory] < depths[nearest]
        and (count <= match_counts[nearest] or directory.name == nearest.name)
    }


def _resolve_conflict(matches: dict[int, ImageMatch]) -> dict[int, Problem]:
    """Return the problem of each of the `matches` of one file that is rejected, by index."""
    ranks = {index: _compute_rank(match) for index, match in matches.items()}
    best_rank = max(ranks.values())
    best_matches = [matches[index] for index in matches if ranks[index] == best_rank]
    best_match = max(best_matches, key=lambda match: len(match.declared.parts))
    is_tie = not all(_are_compatible(best_match, match) for match in best_matches)
    return {
        index: Problem.AMBIGUOUS_IMAGE if is_tie else Problem.MISSING
        for index, match in matches.items()
        if not match.is_direct and (is_tie or not _are_compatible(best_match, match))
    }


def _compute_rank(match: ImageMatch) -> tuple[bool, ...]:
    declared, path = match.declared, match.path
    has_same_stem = path.stem in (declared.stem, declared.name)
    return match.is_direct, _has_declared_directory(match), has_same_stem, declared.name == path.name


def _are_compatible(first_match: ImageMatch, second_match: ImageMatch) -> bool:
    """Whether two matches may denote one image. Only different label files may abbreviate its path."""
    first, second = first_match.declared, second_match.declared
    if first_match.label_file == second_match.label_file:
        return first == second
    parent_pairs = zip(reversed(first.parts[:-1]), reversed(second.parts[:-1]), strict=False)
    has_same_name = first.name in (second.name, second.stem) or first.stem == second.name
    return has_same_name and all(left == right for left, right in parent_pairs)


def _has_declared_directory(match: ImageMatch) -> bool:
    return make_path_key(match.declared.parent.name) == make_path_key(match.path.parent.name)


def _is_in_other_directory(match: ImageMatch, file_index: FileIndex) -> bool:
    """Whether the labels name one directory, and the file is in another whose name is also specific."""
    if match.declared.parent.name in ("", "..") or _has_declared_directory(match):
        return False
    directory = match.path.parent
    return directory != match.label_file.parent and not file_index.is_generic_directory(directory)


def _is_inexact(match: ImageMatch, file_index: FileIndex) -> bool:
    declared, path = match.declared, match.path
    has_other_suffix = has_image_suffix(declared) and declared.suffix.lower() != path.suffix.lower()
    is_in_other_split = (
        match.split not in (NO_SPLIT, UNKNOWN_SPLIT)
        and file_index.infer_split(path) not in (NO_SPLIT, "trainval", match.split)
        and not _has_declared_directory(match)
    )
    stem = declared.stem if has_image_suffix(declared) else declared.name
    has_other_stem = make_path_key(path.stem) not in map(make_path_key, (stem, strip_upload_prefix(stem)))
    return (
        has_other_stem or has_other_suffix or is_in_other_split or _is_in_other_directory(match, file_index)
    )
