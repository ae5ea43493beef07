"""R-CNN's per-class linear SVMs and box regressors on fixed features, fitted in bounded memory.

Rows are regions, D counts a region's features, and K counts the classes and the background.
"""

import warnings
from collections.abc import Callable, Mapping

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

POSITIVE_BYTES, NEGATIVE_BYTES, REGRESSION_BYTES = 256 << 20, 512 << 20, 1 << 30
MEAN_NORM = 20.0
"""Features are scaled to this mean L2 norm, for which the paper's C and λ were chosen."""
POSITIVE_WEIGHT, BIAS_FEATURE = 2.0, 10.0
HARD_THRESHOLD, EASY_THRESHOLD = -1.0001, -1.2
"""A negative is added when its SVM output is above the first, and evicted when it is below the second."""
NEW_PER_FIT = 2000
ABSENT_CLASS_OUTPUT = -10.0
"""The SVM output of a class that has no example."""


class RowBuffer:
    """Named columns of as many rows as fit into `max_bytes`. When full, it keeps the top three quarters.

    `rank_rows` returns each row's priority. The values of `row` give each column's shape and dtype.
    """

    def __init__(self, max_bytes: int, rank_rows: Callable[..., np.ndarray], **row: np.ndarray) -> None:
        self.capacity = capacity = max(max_bytes // sum(value.nbytes for value in row.values()), 4)
        self._columns = {name: np.empty((capacity, *value.shape), value.dtype) for name, value in row.items()}
        self._rank_rows, self._row_count = rank_rows, 0

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name][: self._row_count]

    def append_rows(self, **columns: np.ndarray) -> None:
        """Append the same number of rows to every column, and evict rows whenever the buffer is full."""
        start, total = 0, len(next(iter(columns.values())))
        while start < total:
            if self._row_count == self.capacity:
                order = np.argsort(-self._rank_rows(self), kind="stable")
                self.keep_rows(np.sort(order[: self.capacity * 3 // 4]))
            count = min(total - start, self.capacity - self._row_count)
            for name, column in self._columns.items():
                column[self._row_count : self._row_count + count] = columns[name][start : start + count]
            start, self._row_count = start + count, self._row_count + count

    def keep_rows(self, indices: np.ndarray) -> None:
        """Remove all rows except those at `indices`."""
        for column in self._columns.values():
            column[: len(indices)] = column[indices]
        self._row_count = len(indices)

    def state_dict(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the columns, with `prefix` before each name."""
        return {prefix + name: self[name] for name in self._columns}

    def load_state_dict(self, state: Mapping[str, np.ndarray], prefix: str) -> None:
        """Replace the rows with those of `state_dict(prefix)`."""
        self._row_count = 0
        self.append_rows(**{name: state[prefix + name] for name in self._columns})


def _rank_by_rarity(buffer: RowBuffer) -> np.ndarray:
    """Give each class's first rows the highest priority, so that only the most frequent classes lose any."""
    order = np.argsort(buffer["labels"], kind="stable")
    labels, priorities = buffer["labels"][order], np.empty(len(order), np.int64)
    priorities[order] = np.searchsorted(labels, labels) - np.arange(len(order))
    return priorities


def _compute_scale(features: np.ndarray) -> float:
    norms = np.sqrt(np.einsum("ij,ij->i", features, features))
    return MEAN_NORM / max(float(norms.mean()), 1e-6) if len(features) else 1.0


class ClassSvms:
    """One linear SVM for each class, with the regularisation parameter `c`, trained by hard negative mining.

    Append all `positives` first. Then call `mine_negatives` for each image, and `fit_classes` at the end.
    """

    def __init__(self, feature_count: int, class_count: int, c: float) -> None:
        self.c, self._new_counts = c, np.zeros(class_count, np.int64)
        self.weight = np.zeros((class_count, feature_count), np.float32)
        self.bias = np.full(class_count, ABSENT_CLASS_OUTPUT, np.float32)
        features, class_mask = np.zeros(feature_count, np.float32), np.zeros(class_count, bool)
        self.positives = RowBuffer(POSITIVE_BYTES, _rank_by_rarity, features=features, labels=np.array(0))
        # "against" marks the classes for which a row is a hard negative.
        self.negatives = RowBuffer(NEGATIVE_BYTES, self._rank_hardest, features=features, against=class_mask)

    def compute_outputs(self, features: np.ndarray) -> np.ndarray:
        """Return the (rows, K) decision values for (rows, D) `features`."""
        return features @ self.weight.T + self.bias

    def mine_negatives(self, features: np.ndarray, negative_mask: np.ndarray) -> None:
        """Store the hard negatives among (rows, D) `features`, and refit the classes that have many new ones.

        `negative_mask` is (rows, K), and marks the classes for which each row is a negative.
        """
        has_positives = np.isin(np.arange(len(self.bias)), self.positives["labels"])
        is_unfitted = ~self.weight.any(1)
        is_hard = is_unfitted | (self.compute_outputs(features) > HARD_THRESHOLD)
        is_hard &= negative_mask & has_positives
        self.negatives.append_rows(features=features[is_hard.any(1)], against=is_hard[is_hard.any(1)])
        self._new_counts += is_hard.sum(0)
        if len(labels := np.flatnonzero(self._new_counts > np.where(is_unfitted, 0, NEW_PER_FIT))):
            self.fit_classes(labels)

    def fit_classes(self, labels: np.ndarray | None = None) -> None:
        """Fit the SVMs of `labels`, or all, and evict the negatives that have become easy."""
        positives, negatives = self.positives, self.negatives
        scale = _compute_scale(positives["features"])
        for label in np.unique(positives["labels"]) if labels is None else labels:
            is_positive, is_negative = positives["labels"] == label, negatives["against"][:, label]
            self._new_counts[label] = 0
            if not is_negative.any():
                if not self.weight[label].any():
                    self.bias[label] = 1  # The class has had no negative.
                continue
            features = np.vstack([positives["features"][is_positive], negatives["features"][is_negative]])
            svm = LinearSVC(
                C=self.c,
                loss="hinge",
                dual=True,
                class_weight={True: POSITIVE_WEIGHT, False: 1},
                intercept_scaling=BIAS_FEATURE,
                random_state=0,
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # An approximate solution is enough.
                svm.fit(features * scale, np.arange(len(features)) < is_positive.sum())
            self.weight[label], self.bias[label] = svm.coef_[0] * scale, svm.intercept_[0]
            negative_outputs = features[is_positive.sum() :] @ self.weight[label] + self.bias[label]
            is_negative[is_negative] = negative_outputs >= EASY_THRESHOLD
        negatives.keep_rows(np.flatnonzero(negatives["against"].any(1)))

    def _rank_hardest(self, buffer: RowBuffer) -> np.ndarray:
        outputs = np.where(self.weight.any(1), self.compute_outputs(buffer["features"]), 0)
        return outputs.max(1, where=buffer["against"], initial=-np.inf)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the SVMs and their examples."""
        state: dict[str, np.ndarray] = {"weight": self.weight, "bias": self.bias, "new": self._new_counts}
        return state | self.positives.state_dict("positive ") | self.negatives.state_dict("negative ")

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Restore the result of `state_dict`."""
        self.weight, self.bias, self._new_counts = state["weight"], state["bias"], state["new"]
        self.positives.load_state_dict(state, "positive ")
        self.negatives.load_state_dict(state, "negative ")


def make_regression_buffer(feature_count: int) -> RowBuffer:
    """Return an empty buffer of examples for `fit_regressors`."""
    features, deltas = np.zeros(feature_count, np.float32), np.zeros(4, np.float32)
    return RowBuffer(REGRESSION_BYTES, _rank_by_rarity, features=features, labels=np.array(0), deltas=deltas)


def fit_regressors(examples: RowBuffer, class_count: int, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """Fit each class's deltas by ridge regression. Returns a (4K, D) weight and an unpenalised (4K,) bias.

    A class without examples predicts deltas of 0.
    """
    features, scale = examples["features"], _compute_scale(examples["features"])
    weight, bias = np.zeros((class_count, 4, features.shape[1]), np.float32), np.zeros((class_count, 4))
    for label in np.unique(examples["labels"]):
        mask = examples["labels"] == label
        # Scaling the penalty is equivalent to scaling the features, and copies nothing.
        ridge = Ridge(penalty / scale**2, copy_X=False).fit(features[mask], examples["deltas"][mask])
        weight[label], bias[label] = ridge.coef_, ridge.intercept_
    return weight.reshape(4 * class_count, -1), bias.ravel().astype(np.float32)
