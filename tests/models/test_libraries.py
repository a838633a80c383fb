"""Our models and encoders give what the libraries under them give."""

import pytest
import torch

import framework
from framework.models.encoders.base import Encoded
from tests.support.multimodal import shop, write_shop

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
SMALL |= {"vocab_size": 30, "initializer_range": 0.3}


class Spy(torch.nn.Module):
    """A head of a user's own."""

    def attach(self, size, words):
        pass

    def forward(self, states, batch):
        return {"pooled": states.pooled, "words": states.words}


class AsTheyAre(torch.nn.Module):
    """An encoder of a user's own."""

    size = 6

    def forward(self, batch):
        return batch["features"], batch["region_mask"], batch["features"].mean(1)


@pytest.fixture
def batch():
    torch.manual_seed(0)
    masks = {
        "text_mask": torch.arange(8) < torch.tensor([[8], [3]]),
        "region_mask": torch.arange(5) < torch.tensor([[2], [5]]),
    }
    return {"input_ids": torch.randint(30, (2, 8)), "features": torch.randn(2, 5, 6), **masks}


def assert_same_states(ours, theirs, mask):
    torch.testing.assert_close(ours["pooled"], theirs.pooler_output, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours["words"][mask], theirs.last_hidden_state[:, :8][mask], atol=1e-4, rtol=0)


def test_visual_bert_is_transformers_class_with_saved_weights(batch):
    import transformers

    theirs = transformers.VisualBertModel(transformers.VisualBertConfig(visual_embedding_dim=6, **SMALL)).eval()
    theirs.save_pretrained("saved")
    ours = framework.models.VisualBERT(AsTheyAre(), {"spy": Spy()}, name="saved").eval()
    visual = {"visual_embeds": batch["features"], "visual_attention_mask": batch["region_mask"]}
    assert_same_states(ours(batch), theirs(batch["input_ids"], batch["text_mask"], **visual), batch["text_mask"])
    assert not ours.graph_safe  # It has parts of a user's.


def test_visual_bert_from_bert_reads_text_as_bert_does(batch):
    import transformers

    theirs = transformers.BertModel(transformers.BertConfig(**SMALL)).eval()
    theirs.save_pretrained("saved")
    ours = framework.models.VisualBERT(AsTheyAre(), {"spy": Spy()}, name="saved").eval()
    blind = batch | {"region_mask": torch.zeros(2, 5, dtype=torch.bool)}
    assert_same_states(ours(blind), theirs(batch["input_ids"], batch["text_mask"]), batch["text_mask"])


@pytest.mark.parametrize("side", [16, 24])
def test_vilt_is_transformers_class_on_pixels(batch, side):
    import transformers

    theirs = transformers.ViltModel(transformers.ViltConfig(image_size=16, patch_size=4, **SMALL)).eval()
    for start in (theirs.embeddings.position_embeddings, theirs.embeddings.cls_token):
        torch.nn.init.normal_(start)
    theirs.save_pretrained("saved")
    ours, image = (
        framework.models.ViLT([3, side, side], {"spy": Spy()}, name="saved").eval(),
        torch.randn(2, 3, side, side),
    )
    pixels = {"pixel_values": image, "pixel_mask": torch.ones(2, side, side)}
    expected = theirs(batch["input_ids"], batch["text_mask"].long(), **pixels)
    assert_same_states(ours(batch | {"image": image}), expected, batch["text_mask"])


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "electra", "gpt2", "t5"])
def test_a_text_model_of_any_family_pools_the_whole_text_however_it_is_padded(batch, kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "model_type": kind}
    encoder = framework.models.TransformersEncoder(config=sizes, vocab_size=30, pad_id=0).eval()
    ids = batch["input_ids"].clamp(min=1) * batch["text_mask"]
    pooled = encoder(batch | {"input_ids": ids}).pooled
    alone = {"input_ids": ids[1:, :3].clone(), "text_mask": batch["text_mask"][1:, :3]}
    torch.testing.assert_close(encoder(alone).pooled, pooled[1:], atol=1e-5, rtol=0)
    alone["input_ids"][0, 2] = alone["input_ids"][0, 2] % 29 + 1
    assert not torch.equal(encoder(alone).pooled, pooled[1:])
    if kind in ("gpt2", "t5"):
        with pytest.raises(ValueError, match="needs a text model like BERT"):
            framework.models.MMBT(AsTheyAre(), encoder, {})
    else:
        assert framework.models.MMBT(AsTheyAre(), encoder, {"spy": Spy()})(batch)["words"].shape == (2, 8, 16)


def test_every_torchvision_family_gives_tokens():
    import torchvision

    names = torchvision.models.list_models(module=torchvision.models)
    families = {torchvision.models.get_model_builder(name).__module__: name for name in reversed(names)}
    assert len(families) >= 17
    for name in families.values():
        if name.startswith("regnet"):  # It reads numbers from tensors as it is built, which needs real ones.
            encoder = framework.models.TorchvisionEncoder([3, 224, 224], "regnet_x_400mf", grid=2).to("meta")
        with torch.device("meta"):
            if not name.startswith("regnet"):
                encoder = framework.models.TorchvisionEncoder([3, 224, 224], name, grid=2)
            tokens, mask, pooled = encoder({"image": torch.empty(2, 3, 224, 224)})
        assert (tokens.shape, mask.shape, pooled.shape) == ((2, 4, encoder.size), (2, 4), (2, encoder.size)), name


@pytest.mark.parametrize(
    ("name", "options", "tokens"),
    [
        ("shufflenet_v2_x0_5", {}, 4),
        ("densenet121", {}, 4),
        ("googlenet", {"transform_input": True}, 4),
        ("vit_b_32", {"image_size": 64}, 4),
    ],
)
def test_a_torchvision_encoder_gives_what_enters_the_classifier(name, options, tokens):
    import torchvision

    image = torch.randn(2, 3, 64, 64)
    torch.manual_seed(0)
    encoder = framework.models.TorchvisionEncoder([3, 64, 64], name, options=options).eval()
    torch.manual_seed(0)
    theirs = torchvision.models.get_model(name, **encoder.export_arguments()["options"]).eval()
    setattr(theirs, next(key for key in ("fc", "classifier", "heads") if hasattr(theirs, key)), torch.nn.Identity())
    encoded, expected = encoder({"image": image}), theirs(image)
    torch.testing.assert_close(encoded.pooled / expected.norm(), expected / expected.norm())
    assert encoded.tokens.shape[1] == tokens


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("test_resnet", 4), ("test_vit", 16), ("swin_tiny_patch4_window7_224", 4), ("mixer_s32_224", 4)],
)
def test_a_timm_encoder_gives_cells_or_patches_at_any_size(name, tokens):
    encoder, image = framework.models.TimmEncoder([3, 64, 64], name, pretrained=False).eval(), torch.randn(2, 3, 64, 64)
    encoded = Encoded(*encoder({"image": image}))
    torch.testing.assert_close(encoded.pooled, encoder.network(image))
    assert encoded.tokens.shape == (2, tokens, encoder.size)


def test_a_frozen_encoder_keeps_its_weights_and_statistics(tmp_path):
    write_shop(tmp_path / "shop", count=40)
    words = [*shop("shop"), "model=cnn_lstm", "model/image_encoder=timm", "model.image_encoder.name=test_resnet"]
    words += ["model.image_encoder.pretrained=false", "model.image_encoder.frozen=true", "model.text_encoder.size=8"]
    short, long = (
        framework.load_model(framework.train(None, [*words, f"training.max_updates={count}"]).save_dir).module
        for count in (1, 3)
    )
    torch.testing.assert_close(short.image_encoder.state_dict(), long.image_encoder.state_dict(), atol=0, rtol=0)
    assert not torch.equal(short.text_encoder.words.weight, long.text_encoder.words.weight)


def test_the_wrapper_trains_clip_with_our_contrastive_loss(tmp_path):
    write_shop(tmp_path / "shop", count=40)
    tower = "hidden_size:16,num_hidden_layers:1,num_attention_heads:2,intermediate_size:16"
    towers = f"text_config:{{{tower},vocab_size:20}},vision_config:{{{tower},image_size:16,patch_size:8}}"
    config = f"{{model_type:clip,{towers}}}"
    words = ["model=transformers", "model.name=null", "model.model_class=CLIPModel", f"model.config={config}"]
    trained = framework.train(None, [*shop("shop"), *words, "objective=contrastive", "training.max_updates=2"])
    assert trained["test"]["recall/text_to_image@10"] == 1
    row = framework.load_model(trained.save_dir).predict(image="shop/photos/0.png", text="small")
    assert row.keys() == {"image_embeds", "text_embeds"}
