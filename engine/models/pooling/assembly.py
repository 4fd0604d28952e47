"""Assembling a pooling model from a checkpoint."""

import re

from creche.engine.models.checkpoints.tensors import plain_name
from creche.engine.models.config import Dense, Encoding
from creche.engine.models.native.assembly import Assembly
from creche.engine.models.native.decoder import Decoder
from creche.engine.models.native.layers import Layer, MutualAttention, PlainMlp, PostNorm
from creche.engine.models.native.layout import dense_of, embedding_of
from creche.engine.models.pooling.encoders import encoder_layer_of
from creche.engine.models.pooling.model import MAX_LINES, DenseLayer, PoolingModel
from creche.kernels.ops import LayerNorm

# Heads for other tasks than the one that is served, and buffers that older releases of transformers saved.
UNUSED = re.compile(r"(cls|lm_head|pooler|embeddings\.(position|token_type)_ids)(\..*)?")
CLASSIFIERS = ("classifier.", "score.", "qa_outputs.")


def assemble_pooling(assembly: Assembly, max_length: int) -> PoolingModel:
    config, unread = assembly.config, assembly.weights.unread
    assert config.pooler is not None
    body = _encoder(assembly, config.encoding, max_length) if config.encoding else assembly.decoder(max_length)
    model = PoolingModel(body, config.pooler.method, tuple(_dense(assembly, d) for d in config.dense_layers))
    embeds = config.pooler.task == "embed"
    unread -= {name for name in unread if UNUSED.fullmatch(plain_name(name))}
    unread -= {name for name in unread if embeds and name.startswith(CLASSIFIERS)}
    return model


def _dense(assembly: Assembly, dense: Dense) -> DenseLayer:
    buffer = assembly.ops.empty((MAX_LINES, dense.num_outputs), assembly.ops.operand_dtype)
    return DenseLayer(assembly.matrix(dense_of(dense)), dense.activation, buffer)


def _encoder(assembly: Assembly, encoding: Encoding, max_length: int) -> Decoder:
    """BERT norms after each part of a layer, and ours before. So each norm moves to the next part."""
    config, shard, weights, ops = assembly.config, assembly.shard, assembly.weights, assembly.ops
    hidden, matrix = config.hidden_size, assembly.matrix

    def norm(name: str) -> PostNorm:
        weight, bias = (ops.place(weights.read(f"{name}.LayerNorm.{p}", hidden)) for p in ("weight", "bias"))
        return PostNorm(LayerNorm(weight, bias, config.norm_eps))

    embedding = matrix(embedding_of(config, shard))
    types = weights.read("embeddings.token_type_embeddings.weight", encoding.num_types, hidden)
    positions = weights.read("embeddings.position_embeddings.weight", encoding.num_positions, hidden)
    layers, before = [], "embeddings"
    for layout in (encoder_layer_of(config, index, shard) for index in range(config.num_layers)):
        layer = Layer(
            mixer_norm=norm(before),
            mixer=MutualAttention(matrix(*layout.qkv), matrix(layout.output), config.head_dim),
            feed_forward_norm=norm(f"{layout.name}.attention.output"),
            feed_forward=PlainMlp(matrix(layout.up), matrix(layout.down), encoding.activation),
        )
        layers.append(layer)
        before = f"{layout.name}.output"
    return Decoder(
        config=shard.narrow(config),
        ops=ops,
        max_length=max_length,
        embedding=embedding,
        layers=tuple(layers),
        final_norm=norm(before),
        lm_head=embedding,
        places=ops.place((types[:2, None].float() + positions).flatten(0, 1)),
    )
