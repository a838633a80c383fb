import pytest
import torch
import torchmetrics
from sklearn.metrics import average_precision_score, roc_auc_score
from torch.nn import functional

import framework
from framework.metrics.adapter import MetricAdapter


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("micro_batch", [1, 7, 64])
@pytest.mark.parametrize("weights", [None, [1.0, 2.0, 30.0]])
def test_cross_entropy_in_micro_batches_is_torchs_weighted_mean(micro_batch, weights):
    scores = random(64, 3).requires_grad_()
    targets = torch.tensor([2] * 5 + [-100] * 9 + [0, 1] * 25)
    loss = framework.losses.CrossEntropy(class_weights=weights, label_smoothing=0.1)
    parts = [
        ({"scores": s}, {"targets": t})
        for s, t in zip(scores.split(micro_batch), targets.split(micro_batch), strict=True)
    ]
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


def measure(metric, scores, targets, micro_batch):
    adapter = MetricAdapter(metric)
    for pair in zip(scores.split(micro_batch), targets.split(micro_batch), strict=True):
        adapter.merge(adapter.state(*pair))
    return adapter.compute("value")["value"]


@pytest.mark.parametrize("micro_batch", [1, 7, 64])
@pytest.mark.parametrize("offset", [0, 100], ids=["some inside [0, 1]", "all near 100"])
def test_ranking_metrics_of_raw_binary_scores_equal_scikit_learns(micro_batch, offset):
    scores = 2 * random(200)
    scores[:7] = torch.linspace(0.1, 0.9, 7)
    targets = (scores + 2 * random(200, 1)[:, 0] > 0).long()
    scores += offset
    for metric, reference in (
        (torchmetrics.AUROC, roc_auc_score),
        (torchmetrics.AveragePrecision, average_precision_score),
    ):
        assert measure(metric(task="binary"), scores, targets, micro_batch) == pytest.approx(
            reference(targets, scores), abs=1e-6
        )


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 2)])
def test_a_logit_between_zero_and_a_half_is_positive_in_any_micro_batch(shape):
    logits = torch.tensor([0.2, -0.3, 0.4])
    scores = torch.stack([torch.zeros(3), logits], 1) if shape == (3, 2) else logits.reshape(shape)
    assert measure(torchmetrics.Accuracy(task="binary"), scores, torch.tensor([1, 0, 1]), micro_batch=1) == 1


def test_regression_scores_pass_unchanged():
    assert measure(torchmetrics.MeanAbsoluteError(), torch.tensor([3.0, -1.0]), torch.zeros(2), micro_batch=1) == 2


def test_accuracy_leaves_out_ignored_targets_and_refuses_what_is_no_classification():
    scores = torch.eye(3)[None]
    assert measure(framework.metrics.Accuracy(class_dim=-1), scores, torch.tensor([[0, -100, 1]]), micro_batch=1) == 0.5
    with pytest.raises(ValueError, match=r"metrics\.accuracy=null"):
        measure(framework.metrics.Accuracy(), torch.zeros(4, 1), torch.zeros(4), micro_batch=4)


def test_balanced_weights_give_each_class_an_equal_share():
    loss = framework.losses.CrossEntropy(class_weights="balanced", class_counts=[90, 10])
    assert float(loss.count({"targets": torch.zeros(90).long()})) == pytest.approx(50)
    assert float(loss.count({"targets": torch.ones(10).long()})) == pytest.approx(50)


@pytest.mark.parametrize("targets", [random(5, 3).sigmoid(), random(5, 3).gt(0).long(), torch.tensor([0, 2, 1, 1, 0])])
def test_binary_cross_entropy_takes_soft_targets_labels_or_classes(targets):
    scores, dense = random(5, 3) * 2, targets.float() if targets.dim() == 2 else functional.one_hot(targets).float()
    dense = dense * 0.9 + 0.05
    expected = -(
        dense * scores.sigmoid().log() * torch.tensor([1, 2, 3]) + (1 - dense) * (-scores).sigmoid().log()
    ).sum()
    loss = framework.losses.BinaryCrossEntropy(label_smoothing=0.1, class_weights=[1, 2, 3])
    torch.testing.assert_close(loss({"scores": scores}, {"targets": targets}), expected)


def test_the_contrastive_loss_is_clips_and_spares_other_captions_of_an_image():
    images, texts = functional.normalize(random(6, 4)), functional.normalize(random(6, 5)[:, :4])
    output, loss = {"image_embeds": images, "text_embeds": texts}, framework.losses.Contrastive(temperature=0.1)
    scores, groups = images @ texts.T / 0.1, torch.tensor([5, 5, 2, 9, 2, 7])
    for batch, right in (({}, torch.eye(6)), ({"image_id": groups}, (groups[:, None] == groups).float())):
        expected = sum(
            functional.cross_entropy(side, right / right.sum(1, keepdim=True)) for side in (scores, scores.T)
        )
        torch.testing.assert_close(loss(output, batch) / 6, expected / 2)


def test_recall_ranks_the_whole_split_and_counts_an_image_once():
    ids = torch.arange(60) // 3 * 7
    images, texts = functional.normalize(random(20, 4)), functional.normalize(random(60, 4))
    texts = functional.normalize(texts + images.repeat_interleave(3, 0))
    metric = framework.metrics.RecallAtK(k=[1, 5])
    for rows in torch.arange(60).split(7):
        metric.update((images[rows // 3], texts[rows]), ids[rows])
    scores, values = texts @ images.T, metric.compute()
    for k in (1, 5):
        found = (scores.topk(k).indices == torch.arange(60)[:, None] // 3).any(1)
        assert values[f"text_to_image@{k}"] == pytest.approx(float(found.float().mean()))
        found = (scores.T.topk(k).indices // 3 == torch.arange(20)[:, None]).any(1)
        assert values[f"image_to_text@{k}"] == pytest.approx(float(found.float().mean()))
    assert 0 < values["text_to_image@1"] < 1


@pytest.mark.parametrize("value", [1.0, torch.nan])
def test_embeddings_that_have_collapsed_recall_nothing(value):
    metric = framework.metrics.RecallAtK(k=[1])
    metric.update((torch.full((4, 2), value),) * 2, torch.arange(4))
    assert metric.compute()["mean"] == 0


@pytest.mark.parametrize(
    ("metric", "several"),
    [
        (torchmetrics.AUROC("multiclass", num_classes=4), False),
        (torchmetrics.AveragePrecision("multiclass", num_classes=4), False),
        (torchmetrics.F1Score("multilabel", num_labels=4, average="macro"), True),
        (torchmetrics.AUROC("multilabel", num_labels=4), True),
    ],
)
def test_a_class_that_the_split_lacks_does_not_lower_a_perfect_score(metric, several):
    adapter, classes = MetricAdapter(metric), torch.tensor([0, 1, 3, 3, 1, 0])
    marks = functional.one_hot(classes, 4)
    for _ in range(2):
        adapter.reset()
        for rows in (slice(0, 2), slice(2, 6)):
            adapter.merge(adapter.state(4.0 * marks[rows] - 2, marks[rows] if several else classes[rows]))
        assert adapter.compute("score") == {"score": 1}
