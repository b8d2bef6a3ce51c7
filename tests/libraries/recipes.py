"""A few steps of training with each library, as its own documentation has them.

`python recipes.py NAME DEVICE FOLDER` prints the losses. The models are small and have no dropout,
and all that is random is drawn on the CPU.
"""

import json
import sys

import torch
from torch import nn
from torch.nn import functional

STEPS = 4
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "rug", "and", "then"]
TEXTS = [
    " ".join(WORDS[(row * 5 + place * (row + 1)) % 12] for place in range(6)) for row in range(8)
]


def descend(model, find_loss):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = find_loss()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def lightning(device, folder):
    import lightning

    losses = []

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

        def training_step(self, rows):
            losses.append(functional.mse_loss(self.layers(rows), rows.sum(1, keepdim=True)))
            self.log("loss", losses[-1])
            return losses[-1]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.05)

    trainer = lightning.Trainer(
        accelerator=device, devices=1, max_epochs=STEPS, default_root_dir=folder
    )
    trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(8, 4), 8))
    return [loss.item() for loss in losses]


def diffusers(device, folder):
    """The last figure is of a sampled image."""
    import diffusers

    unet = diffusers.UNet2DModel(
        **{"sample_size": 8, "block_out_channels": (8, 16), "norm_num_groups": 4},
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    ).to(device)
    scheduler = diffusers.DDPMScheduler()
    images, noise = torch.randn(2, 2, 3, 8, 8).to(device)
    times = torch.tensor([10, 700], device=device)
    noisy = scheduler.add_noise(images, noise, times)
    losses = descend(unet, lambda: functional.mse_loss(unet(noisy, times).sample, noise))
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(folder)
    pipeline = diffusers.DDPMPipeline.from_pretrained(folder, device_map=device)
    assert pipeline.unet.conv_in.weight.is_cuda == (device == "cuda")
    sampled = pipeline(num_inference_steps=3, generator=torch.Generator(), output_type="np")
    return [*losses, float(sampled.images.mean())]


def small_tokenizer():
    import tokenizers
    import transformers

    numbers = {word: number for number, word in enumerate(["[PAD]", "[END]", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "[PAD]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", eos_token="[END]"
    )


def training_arguments(device, folder):
    steps = {"max_steps": STEPS, "logging_steps": 1, "learning_rate": 0.01, "save_steps": STEPS}
    return steps | {
        "output_dir": folder,
        "use_cpu": device == "cpu",
        "bf16": False,
        "report_to": [],
    }


def logged_losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


SIZES = {
    "vocab_size": 14,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def trl(device, folder):
    import datasets
    import transformers
    import trl

    trainer = trl.SFTTrainer(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)),
        trl.SFTConfig(**training_arguments(device, folder)),
        train_dataset=datasets.Dataset.from_dict({"text": TEXTS}),
        processing_class=small_tokenizer(),
    )
    return logged_losses(trainer)


def sentence_transformers(device, folder):
    import datasets
    import sentence_transformers as library
    import transformers
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    for part in (transformers.BertModel(config), small_tokenizer()):
        part.save_pretrained(f"{folder}/base")
    model = library.SentenceTransformer(f"{folder}/base", device=device)
    trainer = library.SentenceTransformerTrainer(
        model,
        library.SentenceTransformerTrainingArguments(**training_arguments(device, folder)),
        datasets.Dataset.from_dict({"anchor": TEXTS[:4], "positive": TEXTS[4:]}),
        loss=MultipleNegativesRankingLoss(model),
    )
    return [*logged_losses(trainer), model.similarity(*map(model.encode, TEXTS[:2])).item()]


def torchvision(device, folder):
    """The last figures are the best detections' scores."""
    from torchvision.models import detection

    model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    model.to(device, torch.float64)
    images = torch.rand(2, 3, 64, 64).to(device, torch.float64)
    boxes = torch.tensor([[8.0, 8, 40, 50]]).to(images)
    targets = [{"boxes": boxes, "labels": torch.tensor([1], device=device)}] * 2
    losses = descend(model, lambda: sum(model(images, targets).values()) / 100)
    with torch.no_grad():
        return losses + model.eval()(images)[0]["scores"][:3].tolist()


def torch_geometric(device, folder):
    import torch_geometric as geometric
    from torch_geometric.nn import GATConv, GCNConv, SAGEConv

    layers = nn.ModuleList([GCNConv(4, 8), GATConv(8, 8), SAGEConv(8, 3)]).to(device)
    graph = geometric.data.Data(
        torch.randn(20, 4), torch.randint(20, (2, 60)), y=torch.randint(3, (20,))
    ).to(device)
    # A sorted index takes the path of sparse products.
    edges, _ = geometric.EdgeIndex(graph.edge_index, sparse_size=(20, 20)).sort_by("col")

    def find_loss():
        hidden = layers[1](layers[0](graph.x, graph.edge_index).relu(), graph.edge_index)
        return functional.cross_entropy(layers[2](hidden, edges), graph.y)

    return descend(layers, find_loss)


if __name__ == "__main__":
    name, device, folder = sys.argv[1:]
    torch.manual_seed(0)
    figures = globals()[name](device, folder)
    print(f"\n{json.dumps(figures)}")
