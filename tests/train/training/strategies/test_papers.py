"""The networks and recipes that each --arch stands for."""

import hashlib
import threading
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
import torchvision
from torch.nn import functional

from rcnn_runtime.errors import RcnnError
from rcnn_train.checkpoint import imagenet
from rcnn_train.data import open_data
from rcnn_train.model.builder import build_network
from rcnn_train.model.folding import fold_norms
from rcnn_train.ops.boxes import count_rows, pad_rows
from rcnn_train.training.batches import BatchSource
from rcnn_train.training.matching import BACKGROUND, IGNORED, GroundTruth, match_candidates, pad_ground_truths
from rcnn_train.training.networks import create_network, make_trainable_copy
from rcnn_train.training.objective import sample_anchors, sample_rois
from rcnn_train.training.strategies.objective import RegionObjective
from rcnn_train.training.strategies.papers import PAPERS, get_paper_recipe, make_paper_config
from tests.train.model.small_networks import make_config, make_network


@pytest.fixture(scope="module")
def dataset(dataset_paths):
    return open_data(dataset_paths[0]).all


def make_ground_truth(*boxes):
    return GroundTruth(
        torch.tensor(boxes).float().view(-1, 4), torch.ones(len(boxes)).long(), torch.zeros(0, 4)
    )


def test_the_2015_network_is_the_papers(dataset):
    config = make_paper_config("faster-rcnn-2015", dataset, {})
    # Half of 128 times the root of 2 is 90.5, and half of 128 over it is 45.3.
    halves = [
        (91, 45),
        (181, 91),
        (362, 181),
        (64, 64),
        (128, 128),
        (256, 256),
        (45, 91),
        (91, 181),
        (181, 362),
    ]
    assert config.compute_cell_anchors().tolist() == [[[-x, -y, x, y] for x, y in halves]]
    assert (config.propose.iou, config.propose.proposals, config.roi_align.maximum) == (0.7, 300, 1)
    with torch.device("meta"):
        network = build_network(config)
        (features,) = network.pyramid(network.trunk(torch.zeros(1, 3, 608, 992)))
    assert features.shape == (1, 512, 38, 62)
    shapes = [tuple(p.shape) for name, p in network.named_parameters() if name.endswith("weight")]
    assert len(shapes) == 13 + 7 and shapes[13:] == [
        *[(512, 512, 3, 3), (18, 512, 1, 1), (36, 512, 1, 1)],
        *[(4096, 512 * 49), (4096, 4096), (3, 4096), (12, 4096)],
    ]


def test_the_logit_is_the_softmax_of_two_scores_also_once_folded():
    network, hidden = make_network("faster-rcnn"), torch.randn(1, 64, 2, 2) * 10
    predict = network.rpn.predict
    predict.scores.bias.data.normal_()
    objects = predict.scores(hidden).unflatten(1, (2, 6)).softmax(1)[:, 1]
    folded = fold_norms(network).rpn.predict
    assert type(folded) is torch.nn.Conv2d
    for layer in (predict, folded):
        torch.testing.assert_close(layer(hidden)[:, :6].sigmoid(), objects)
        torch.testing.assert_close(layer(hidden)[:, 6:], predict.deltas(hidden))


def test_anchors_are_matched_as_in_the_paper():
    # Against the first box the IoUs are 0.8, 0.7, 0.69, 0.3 and 0.29. The second box's best anchor crosses
    # the border, which leaves one of 0.4; and the last anchor, though far from both, crosses it too.
    spans = [(0, 80), (0, 70), (0, 69), (0, 30), (0, 29), (200, 301), (200, 240), (-1, 2)]
    anchors = torch.tensor([[left, 0.0, right, 10] for left, right in spans])
    ground_truths, sizes = (
        [make_ground_truth([0, 0, 100, 10], [200, 0, 300, 10])],
        torch.tensor([10.0, 300] * 3),
    )
    chosen = sample_anchors(
        anchors, pad_ground_truths(ground_truths), PAPERS["faster-rcnn-2015"].recipe, sizes
    ).drop_padding()
    assert dict(zip(chosen.candidate_indices.tolist(), chosen.labels.tolist(), strict=True)) == {
        0: 1,
        1: 1,
        6: 1,
        4: 0,
    }


def test_fast_rcnns_background_touches_an_object_if_there_is_one():
    boxes = torch.tensor([[0.0, 0, right, 10] for right in (9, 11, 49, 50)])
    sampling = PAPERS["fast-rcnn"].recipe.rois
    assert match_candidates(boxes, make_ground_truth([0, 0, 100, 10]), sampling).tolist() == [
        IGNORED,
        BACKGROUND,
        BACKGROUND,
        0,
    ]
    assert match_candidates(boxes, make_ground_truth(), sampling).tolist() == [BACKGROUND] * 4


def test_rcnn_fine_tunes_on_128_regions_with_32_positives(dataset):
    recipe, config = PAPERS["rcnn"].recipe, make_config("rcnn", search_size=128, search_scale=10)
    batch = BatchSource(dataset.select_images([0, 1, 2]), config, recipe, seed=0)[0]
    regions = pad_rows(batch.regions, config.search_proposals), count_rows(batch.regions)
    ground_truth, sizes = pad_ground_truths(batch.ground_truths), torch.tensor([64.0, 96] * 3)
    labels = sample_rois(*regions, ground_truth, recipe, sizes, config).drop_padding().labels
    assert (len(labels), int((labels > 0).sum())) == (128, 32)


def test_regions_move_with_their_image(dataset, monkeypatch):
    monkeypatch.setattr("rcnn_train.training.batches.selective_search", lambda *_: dataset[0].boxes)
    batch = BatchSource(dataset.select_images([0]), make_config("fast-rcnn"), PAPERS["rcnn"].recipe, seed=0)[
        0
    ]
    assert all(
        boxes.equal(ground_truth.boxes)
        for boxes, ground_truth in zip(batch.regions, batch.ground_truths, strict=True)
    )
    assert not batch.regions[0].equal(batch.regions[1])


def test_a_loader_process_gives_the_same_regions(dataset):
    batches = BatchSource(dataset, make_config("fast-rcnn"), PAPERS["fast-rcnn"].recipe, seed=0)
    with closing(batches.iterate_from(1, workers=1)) as loader:
        batch = next(loader)
    assert batch.frames.equal(batches[1].frames) and len(batch.regions[0])
    torch.testing.assert_close(list(batch.regions), batches[1].regions, atol=0, rtol=0)


def test_alexnet_is_downloaded_and_gives_torchvisions_fc7(dataset, tmp_path, monkeypatch):
    """With seeded weights from a local server, and with 64 features in place of 4096."""
    torch.manual_seed(0)
    with torch.device("meta"):
        torchvision_model = torchvision.models.alexnet(num_classes=1).eval()
    torchvision_model.classifier[1], torchvision_model.classifier[4] = (
        torch.nn.Linear(9216, 64),
        torch.nn.Linear(64, 64),
    )
    del torchvision_model.classifier[6]
    for parameter in torchvision_model.to_empty(device="cpu").parameters():
        parameter.data.normal_(std=(2 / parameter[0].numel()) ** 0.5)
    torch.save(torchvision_model.state_dict(), path := tmp_path / "weights")
    path = path.rename(tmp_path / f"alexnet-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")
    assert make_paper_config("rcnn", dataset, {}).head_fcs == (4096, 4096)
    rcnn, spp = (make_paper_config(name, dataset, {"head_fcs": [64, 64]}) for name in ("rcnn", "spp-net"))

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(imagenet, "FC_WIDTH", 64)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(imagenet, "ALEXNET_URL", f"http://127.0.0.1:{server.server_port}/{path.name}")
        hidden = path.rename(tmp_path / "hidden")
        with pytest.raises(RcnnError, match=r"(?s)cannot download.*--trunk"):
            create_network(rcnn)
        hidden.rename(path)
        network = create_network(rcnn)
        server.shutdown()

    image, box = torch.randn(1, 3, 227, 227), torch.tensor([[16.0, 16, 211, 211]])
    (pooled,) = network.pool_in_chunks(image, box)
    torch.testing.assert_close(
        network.head.extract_features(pooled), torchvision_model(image), atol=1e-3, rtol=1e-3
    )

    network = create_network(spp)
    features = network.compute_shared_features(image[..., :192, :192])
    assert features.shape == (1, 256, 12, 12)
    pooled = network.pool_regions(features, torch.tensor([0]), torch.tensor([[0.0, 0, 176, 176]]))
    grids = [functional.adaptive_max_pool2d(features, side).flatten(2) for side in (6, 3, 2, 1)]
    assert pooled.equal(torch.cat(grids, 2))
    torch.testing.assert_close(
        network.head.extract_features(pooled),
        torchvision_model.classifier(grids[0].flatten(1)),
        atol=1e-3,
        rtol=0,
    )


def test_a_transformer_can_be_rcnns_backbone(dataset):
    config = make_paper_config("rcnn", dataset, {"trunk": "timm/test_vit", "warp_size": 160, "head_fcs": [8]})
    recipe = get_paper_recipe(config)
    step_runner = make_trainable_copy(create_network(config, pretrained=False), recipe)
    losses = RegionObjective(step_runner, recipe)(
        torch.randn(1, 3, 64, 64), pad_ground_truths([make_ground_truth([9, 9, 40, 40])]), torch.zeros(0, 4)
    )
    losses.sum().backward()
    blocks = step_runner.trunk.body.model.blocks
    assert len(blocks) == 6 and np.all([block.mlp.fc1.weight.grad.any() for block in blocks])
