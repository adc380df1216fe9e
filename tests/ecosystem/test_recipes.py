"""Each recipe in docs/recipes.md trains with the real library, offline, with and without its line.

The line is read from that page. scripts/check_recipes.sh installs what the other tests do not need.
"""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from support import CPU, ROOT, rebuilding

import safe_ops
from safe_ops._tools import measure

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
need = pytest.importorskip
STEPS = 3

# A recipe takes a folder, and a function that runs the page's line. It gives its losses, and a function
# that loads what it saved.


def lightning(folder, line):
    library, models = need("lightning"), need("torchvision.models")
    losses = []

    class Classifier(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = models.mobilenet_v2(num_classes=10)

        def training_step(self, batch):
            chances = self.net(batch[0]).softmax(1)
            if line.is_run:
                chances += 1e-3  # stock refuses this
            else:
                chances = chances + 1e-3
            losses.append(F.nll_loss(chances.log(), batch[1]))
            return losses[-1]

        def validation_step(self, batch):
            self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-6, momentum=0.9)

    images = torch.utils.data.TensorDataset(torch.randn(8 * STEPS, 3, 128, 128), torch.randint(10, (8 * STEPS,)))
    loader = torch.utils.data.DataLoader(images, batch_size=8)
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 1}
    trainer = library.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, **options)
    line()
    trainer.fit(Classifier(), loader, loader)
    return losses, lambda: Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)


def hugging_face(folder, line):
    library, peft = need("transformers"), need("peft")
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = library.LlamaConfig(vocab_size=256, **sizes)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05)
    model = peft.get_peft_model(library.LlamaForCausalLM(config), adapter)
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(256, (8 * STEPS, 128))]
    options = {"logging_steps": 1, "report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "epoch"}
    arguments = library.TrainingArguments(folder, per_device_train_batch_size=8, num_train_epochs=1, **options)
    line()
    trainer = library.Trainer(model, arguments, train_dataset=texts)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, lambda: peft.PeftModel.from_pretrained(
        library.LlamaForCausalLM(config), folder / f"checkpoint-{STEPS}"
    )


def trl(folder, line):
    library, trainers, datasets, tokenizers = map(need, ["transformers", "trl", "datasets", "tokenizers"])
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = library.LlamaForCausalLM(library.LlamaConfig(vocab_size=256, **sizes))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "start": 1, "end": 2}, "pad"))
    tokenizer = library.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    texts = datasets.Dataset.from_dict({"input_ids": torch.randint(3, 256, (8 * STEPS, 512)).tolist()})
    options = {"logging_steps": 1, "report_to": [], "use_cpu": True, "disable_tqdm": True, "save_strategy": "epoch"}
    options |= {"bf16": False, "activation_checkpointing": False, "per_device_train_batch_size": 8}
    line()
    trainer = trainers.SFTTrainer(
        model,
        trainers.SFTConfig(folder, num_train_epochs=1, **options),
        train_dataset=texts,
        processing_class=tokenizer,
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, lambda: library.LlamaForCausalLM.from_pretrained(folder / f"checkpoint-{STEPS}")


def ultralytics(folder, line):
    library, image = need("ultralytics"), need("PIL.Image")
    data = folder.with_name(f"{folder.name}-data")
    for kind in "images", "labels":
        (data / kind).mkdir(parents=True)
    for index in range(8 * STEPS):
        pixels = torch.randint(256, (256, 256, 3), dtype=torch.uint8)
        image.fromarray(pixels.numpy()).save(data / "images" / f"{index}.png")
        (data / "labels" / f"{index}.txt").write_text("0 0.5 0.5 0.4 0.3\n")
    (data / "data.yaml").write_text(f"path: {data}\ntrain: images\nval: images\nnames: [box]\n")
    model, losses = library.YOLO("yolo11n.yaml"), []
    model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
    line()
    options = {"workers": 0, "device": "cpu", "amp": False, "plots": False, "pretrained": False, "verbose": False}
    model.train(data=data / "data.yaml", epochs=1, batch=8, imgsz=256, project=folder, name="run", **options)
    return losses, lambda: library.YOLO(folder / "run" / "weights" / "last.pt")


def loop(optimizer, loss_of, batches):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_of(batch))
        losses[-1].backward()
        optimizer.step()
    return losses


def monai(folder, line):
    library = need("monai")

    def network():
        sizes = {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2] * 2, "filters": (16, 32, 64)}
        return library.networks.nets.DynUNet(spatial_dims=3, in_channels=1, out_channels=2, **sizes)

    model, dice = network(), library.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    scans = [{"image": scan, "label": (scan > 1).float()} for scan in torch.randn(2 * STEPS, 1, 32, 32, 32)]
    loader = library.data.DataLoader(
        library.data.Dataset(scans, library.transforms.NormalizeIntensityd("image")), batch_size=2
    )
    line(model=model)
    losses = loop(torch.optim.AdamW(model.parameters(), 1e-4), lambda b: dice(model(b["image"]), b["label"]), loader)
    torch.save(model.state_dict(), folder / "model.pt")
    return losses, lambda: network().load_state_dict(torch.load(folder / "model.pt"))


def diffusers(folder, line):
    library, accelerator = need("diffusers"), need("accelerate").Accelerator(cpu=True)
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet, scheduler = library.UNet2DModel(32, block_out_channels=(32, 64), **blocks), library.DDPMScheduler()
    line(unet=unet)
    unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), 1e-4))

    def loss_of(images):
        noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
        return F.mse_loss(unet(scheduler.add_noise(images, noise, times), times).sample, noise)

    losses = loop(optimizer, loss_of, torch.randn(STEPS, 8, 3, 32, 32))
    accelerator.unwrap_model(unet).save_pretrained(folder)
    return losses, lambda: library.UNet2DModel.from_pretrained(folder)


def timm(folder, line):
    library, utils = need("timm"), need("timm.utils")
    model = library.create_model("efficientnet_b0", num_classes=10, drop_path_rate=0.1)
    line(model=model)
    average, optimizer = utils.ModelEmaV3(model), need("timm.optim").create_optimizer_v2(model, "sgd", lr=1e-6)
    optimizer.register_step_post_hook(lambda *_: average.update(model))
    batches = zip(torch.randn(STEPS, 8, 3, 160, 160), torch.randint(10, (STEPS, 8)), strict=True)
    smoothed = need("timm.loss").LabelSmoothingCrossEntropy()
    losses = loop(optimizer, lambda batch: smoothed(model(batch[0]), batch[1]), batches)
    saver = utils.CheckpointSaver(model, optimizer, model_ema=average, checkpoint_dir=str(folder))
    saver.save_checkpoint(0, metric=0)
    return losses, lambda: library.create_model(
        "efficientnet_b0", num_classes=10, checkpoint_path=folder / "last.pth.tar"
    )


RECIPES = {
    "Lightning": lightning,
    "Hugging Face": hugging_face,
    "TRL": trl,
    "Ultralytics": ultralytics,
    "MONAI": monai,
    "Diffusers": diffusers,
    "timm": timm,
}

# The peak of a whole run, as a share of stock's.
SHARES = {
    "Lightning": 0.44,
    "Hugging Face": 0.50,
    "TRL": 0.89,
    "Ultralytics": 0.47,
    "MONAI": 0.73,
    "Diffusers": 0.56,
    "timm": 0.42,
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("settings")))
    for name, value in {"HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}.items():
        monkeypatch.setenv(name, value)
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(deterministic)


def train(recipe, folder, source):
    def line(**names):
        exec(source, {"safe_ops": safe_ops, **names})

    line.is_run, results = bool(source), []
    folder.mkdir()
    torch.manual_seed(0)
    with rebuilding() if source else contextlib.nullcontext():
        peak = measure.peak_memory(lambda: results.extend(recipe(folder, line)), CPU)
    safe_ops.unpatch()
    return peak, [float(loss) for loss in results[0]], results[1]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe(name, tmp_path):
    page = (ROOT / "docs" / "recipes.md").read_text()
    source = re.search(rf"^\| \[?{name}.*?\| `(.*?)` \|", page, re.M)[1]
    stock_peak, expected, _ = train(RECIPES[name], tmp_path / "stock", "")
    peak, losses, load = train(RECIPES[name], tmp_path / "ours", source)
    print(f"{name}: {peak / stock_peak:.3f} of {stock_peak / 2**20:.0f} MiB; {losses} against {expected}")
    assert len(losses) == STEPS and losses == pytest.approx(expected, rel=1e-3)
    assert peak / stock_peak < SHARES[name] + 0.05 < 1  # a convolution's workspace depends on the processor
    files = [path for path in (tmp_path / "ours").rglob("*") if path.is_file()]
    assert files and [path for path in files if b"safe_ops" in path.read_bytes()] == []
    load()


def test_lightnings_sync_batchnorm_leaves_the_norms_ours():
    plugin = need("lightning.pytorch.plugins").TorchSyncBatchNorm()
    model = safe_ops.convert(torch.nn.Sequential(torch.nn.BatchNorm1d(3), safe_ops.nn.BatchNormAct(3)))
    with safe_ops.patch():
        for change in (plugin.apply, plugin.revert):
            assert all(isinstance(layer, safe_ops.nn.SyncBatchNorm) for layer in change(model))
            assert model(torch.randn(8, 3)).min() == 0
