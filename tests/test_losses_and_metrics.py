import pytest
import torch
import torchmetrics
from sklearn.metrics import average_precision_score, roc_auc_score
from torch.nn import functional

import framework
from framework.metrics.adapter import MetricAdapter


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("piece", [1, 7, 64])
@pytest.mark.parametrize("weights", [None, [1.0, 2.0, 30.0]])
def test_cross_entropy_in_pieces_is_torchs_weighted_mean(piece, weights):
    scores = random(64, 3).requires_grad_()
    targets = torch.tensor([2] * 5 + [-100] * 9 + [0, 1] * 25)
    loss = framework.losses.CrossEntropy(class_weights=weights, label_smoothing=0.1)
    parts = [({"scores": s}, {"targets": t}) for s, t in zip(scores.split(piece), targets.split(piece), strict=True)]
    ours = sum(loss(*part) for part in parts) / sum(loss.count(batch) for _, batch in parts)
    theirs = functional.cross_entropy(scores, targets, weights and torch.tensor(weights), label_smoothing=0.1)
    torch.testing.assert_close(torch.autograd.grad(ours, scores), torch.autograd.grad(theirs, scores))


@pytest.mark.parametrize(
    ("scores", "targets", "class_dim"),
    [(random(4, 3), random(4, 3).softmax(1), -1), (random(4, 3, 3, 5), random(4, 3, 5).gt(0).long(), 1)],
    ids=["probabilities", "segmentation"],
)
def test_cross_entropy_on_other_shapes(scores, targets, class_dim):
    loss, batch = framework.losses.CrossEntropy(class_dim=class_dim), {"targets": targets}
    torch.testing.assert_close(
        loss({"scores": scores}, batch) / loss.count(batch), functional.cross_entropy(scores, targets)
    )


def test_byte_targets_count_by_their_class_weights():
    loss = framework.losses.CrossEntropy(class_weights=[1, 2, 5])
    assert loss.count({"targets": torch.tensor([2, 2, 0], dtype=torch.uint8)}) == 11


def measure(metric, scores, targets, piece):
    adapter = MetricAdapter(metric)
    for pair in zip(scores.split(piece), targets.split(piece), strict=True):
        adapter.update(*pair)
    return adapter.compute("value")["value"]


@pytest.mark.parametrize("piece", [1, 7, 64])
@pytest.mark.parametrize("offset", [0, 100], ids=["some inside [0, 1]", "all near 100"])
def test_ranking_metrics_of_raw_binary_scores_equal_scikit_learns(piece, offset):
    scores = 2 * random(200)
    scores[:7] = torch.linspace(0.1, 0.9, 7)
    targets = (scores + 2 * random(200, 1)[:, 0] > 0).long()
    scores += offset
    for metric, reference in (
        (torchmetrics.AUROC, roc_auc_score),
        (torchmetrics.AveragePrecision, average_precision_score),
    ):
        assert measure(metric(task="binary"), scores, targets, piece) == pytest.approx(
            reference(targets, scores), abs=1e-6
        )


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 2)])
def test_a_logit_between_zero_and_a_half_is_positive_in_any_piece(shape):
    logits = torch.tensor([0.2, -0.3, 0.4])
    scores = torch.stack([torch.zeros(3), logits], 1) if shape == (3, 2) else logits.reshape(shape)
    assert measure(torchmetrics.Accuracy(task="binary"), scores, torch.tensor([1, 0, 1]), piece=1) == 1


def test_regression_scores_pass_unchanged():
    assert measure(torchmetrics.MeanAbsoluteError(), torch.tensor([3.0, -1.0]), torch.zeros(2), piece=1) == 2


def test_accuracy_leaves_out_ignored_targets_and_refuses_what_is_no_classification():
    scores = torch.eye(3)[None]
    assert measure(framework.metrics.Accuracy(), scores, torch.tensor([[0, -100, 1]]), piece=1) == 0.5
    with pytest.raises(ValueError, match=r"metrics\.accuracy=null"):
        measure(framework.metrics.Accuracy(), torch.zeros(4, 1), torch.zeros(4), piece=4)
