"""Well-known models, as their own libraries build them, with random weights and inputs."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

Step = Callable[[], list[Tensor]]  # It gives the loss and the gradients, or else the outputs.

NODES, EDGES, FEATURES, CLASSES = 200_000, 4_000_000, 128, 40
BERT_BASE = dict(hidden_size=768, num_attention_heads=12, intermediate_size=3072)


class Model(NamedTuple):
    library: str
    description: str
    build: Callable[[], Step]  # on the default device
    is_deterministic: bool = False
    is_compiled: bool = False

    @property
    def group(self) -> str:
        return "models-compiled" if self.is_compiled else "models"


def _training(network: nn.Module, loss_of: Callable[[], Tensor], autocast: bool = True) -> Step:
    parameters = list(network.train().parameters())

    def step() -> list[Tensor]:
        network.zero_grad()
        with torch.autocast(parameters[0].device.type, torch.bfloat16, autocast):
            loss = loss_of()
        loss.backward()
        return [loss.detach(), *(p.grad for p in parameters if p.grad is not None)]

    return step


def graph_network(name: str, nodes: int = NODES, edges: int = EDGES, **options: int) -> Step:
    from torch_geometric import nn as layers

    network = getattr(layers, name)(FEATURES, FEATURES, 3, CLASSES, **options)
    features, labels = torch.randn(nodes, FEATURES), torch.randint(CLASSES, (nodes,))
    sources, targets = torch.randint(nodes, (2, edges))
    edge_index = torch.stack([sources.sort().values, targets])
    return _training(network, lambda: cross_entropy(network(features, edge_index), labels))


def _image_classifier(name: str, batch: int) -> Step:
    import timm

    network = timm.create_model(name)
    images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return _training(network, lambda: cross_entropy(network(images), labels))


def _transformer(head: str, kind: str, settings: dict[str, Any], **options: Any) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, f"AutoModel{head}").from_config(config, **options)


def _words(network: Any, batch: int, length: int) -> Tensor:
    return torch.randint(5, network.config.vocab_size, (batch, length))  # past the special tokens


def _deberta() -> Step:
    settings = dict(vocab_size=128_100, num_hidden_layers=12, type_vocab_size=0, **BERT_BASE)
    relative = dict(relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"])
    relative |= dict(share_att_key=True, norm_rel_ebd="layer_norm", position_biased_input=False)
    network = _transformer("ForSequenceClassification", "deberta-v2", settings | relative)
    words, labels = _words(network, 32, 512), torch.randint(2, (32,))
    return _training(network, lambda: cross_entropy(network(words).logits, labels))


def _longformer() -> Step:
    settings = dict(vocab_size=50_265, num_hidden_layers=4, attention_window=512, **BERT_BASE)
    network = _transformer(
        "ForMaskedLM", "longformer", settings | {"max_position_embeddings": 4098}
    )
    words = _words(network, 4, 4096)
    mask = (torch.arange(4096) < torch.tensor([4096, 3072, 4096, 3072])[:, None]).long()
    return _training(network, lambda: network(words, mask, labels=words).loss)


def _t5() -> Step:
    settings = dict(d_model=768, d_ff=3072, num_layers=12, num_heads=12, decoder_start_token_id=0)
    network = _transformer("ForSeq2SeqLM", "t5", settings)
    words, labels = _words(network, 32, 512), _words(network, 32, 128)
    return _training(network, lambda: network(words, labels=labels, use_cache=False).loss)


def _qwen3_moe() -> Step:
    settings = dict(vocab_size=256, hidden_size=2048, num_hidden_layers=2, head_dim=128)
    settings |= dict(num_attention_heads=32, num_key_value_heads=4, norm_topk_prob=True)
    settings |= dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    options = dict(dtype=torch.bfloat16, experts_implementation="grouped_mm")
    network = _transformer("", "qwen3_moe", settings, **options)
    embedded = torch.randn(4, 2048, 2048, dtype=torch.bfloat16, requires_grad=True)

    def loss() -> Any:
        return network(inputs_embeds=embedded, use_cache=False).last_hidden_state.square().mean()

    return _training(network, loss, autocast=False)


def _llama_decoding() -> Step:
    import transformers

    settings = dict(vocab_size=128_256, hidden_size=2048, intermediate_size=8192)
    settings |= dict(num_hidden_layers=16, num_attention_heads=32, num_key_value_heads=8)
    settings |= dict(tie_word_embeddings=True, max_position_embeddings=8192)
    network = _transformer("ForCausalLM", "llama", settings, dtype=torch.bfloat16).eval()
    cache, words = transformers.DynamicCache(config=network.config), _words(network, 64, 1)
    for layer in range(settings["num_hidden_layers"]):
        keys, values = torch.randn(2, 64, 8, 1024, 64, dtype=torch.bfloat16)
        cache.update(keys, values, layer)
    layers, nucleus = cache.layers, transformers.TopPLogitsWarper(0.9)

    @torch.no_grad()
    def step() -> list[Tensor]:
        # The cache starts over, as attention would take longer to plan for each new length.
        cache.layers = list(map(copy, layers))
        scores = network(words, past_key_values=cache).logits[:, -1].float()
        chances = nucleus(words, scores).softmax(-1)
        chances.multinomial(1)
        return [chances]

    return step


def _edsr() -> Step:
    """EDSR-baseline for four times the resolution. No library that is used here has it."""
    convolution = partial(nn.Conv2d, kernel_size=3, padding=1, dtype=torch.bfloat16)
    blocks = [
        nn.Sequential(convolution(64, 64), nn.ReLU(inplace=True), convolution(64, 64))
        for _ in range(16)
    ]
    doublings = [layer for _ in range(2) for layer in (convolution(64, 256), nn.PixelShuffle(2))]
    first, last = convolution(3, 64), nn.Sequential(*doublings, convolution(64, 3))
    for part in (first, *blocks, last):
        part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    frames = torch.randn(4, 270, 480, 3, dtype=torch.bfloat16).permute(0, 3, 1, 2)

    @torch.no_grad()
    def step() -> list[Tensor]:
        features = shallow = first(frames)
        for block in blocks:
            features = features + block(features)
        return [last(features + shallow)]

    return step


_GRAPH = f"3 layers of {FEATURES} features, {NODES:,} nodes, {EDGES:,} edges"
_DEBERTA = Model("transformers", "DeBERTa-v3-base, 32 x 512 tokens", _deberta)

MODELS = {
    "sage": Model("torch_geometric", f"GraphSAGE, {_GRAPH}", partial(graph_network, "GraphSAGE")),
    "gat": Model("torch_geometric", f"GAT, {_GRAPH}", partial(graph_network, "GAT", heads=4)),
    "gcn": Model("torch_geometric", f"GCN, {_GRAPH}", partial(graph_network, "GCN")),
    "edsr": Model("torch", "EDSR x4 inference, 4 frames of 480 x 270", _edsr),
    "deberta": _DEBERTA,
    "deberta, deterministic": _DEBERTA._replace(is_deterministic=True),
    "swin": Model(
        "timm",
        "Swin-T, 128 images",
        partial(_image_classifier, "swin_tiny_patch4_window7_224", 128),
    ),
    "longformer": Model("transformers", "4 layers of Longformer, 4 x 4,096 tokens", _longformer),
    "qwen3-moe": Model("transformers", "2 layers of Qwen3-MoE, 4 x 2,048 tokens", _qwen3_moe),
    "t5": Model("transformers", "T5-base, 32 x 512 tokens", _t5),
    "llama decode": Model("transformers", "Llama 1B, one token for 64 texts", _llama_decoding),
    "maxvit": Model(
        "timm", "MaxViT-T, 64 images", partial(_image_classifier, "maxvit_tiny_rw_224", 64)
    ),
}
MODELS |= {
    f"{name}, compiled": MODELS[name]._replace(is_compiled=True)
    for name in ("sage", "gat", "gcn", "edsr", "deberta", "qwen3-moe")
}
