"""Writes a Llama model whose weights are all zero. They are a hole in the file, so it takes no disk."""

import math
import os

LAYERS, WIDTH, FEED_FORWARD, HEADS, KV_HEADS = 16, 2048, 5632, 16, 4


def write_model(path):
    """The weights are 1,378 MiB."""
    import gguf
    import numpy

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)

    special = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
    tokens = special | {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))

    weights_bytes = 0
    for name, shape in _tensor_shapes(len(tokens)).items():
        kind = numpy.dtype("float16" if len(shape) == 2 else "float32")
        size_bytes = math.prod(shape) * kind.itemsize
        writer.add_tensor_info(f"{name}.weight", shape, kind, size_bytes)
        weights_bytes += size_bytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + weights_bytes)


def _tensor_shapes(token_count):
    kv_width = WIDTH // HEADS * KV_HEADS
    layer = {
        "attn_norm": (WIDTH,),
        "attn_q": (WIDTH, WIDTH),
        "attn_k": (kv_width, WIDTH),
        "attn_v": (kv_width, WIDTH),
        "attn_output": (WIDTH, WIDTH),
        "ffn_norm": (WIDTH,),
        "ffn_gate": (FEED_FORWARD, WIDTH),
        "ffn_up": (FEED_FORWARD, WIDTH),
        "ffn_down": (WIDTH, FEED_FORWARD),
    }
    return {
        "token_embd": (token_count, WIDTH),
        "output_norm": (WIDTH,),
        "output": (token_count, WIDTH),
        **{f"blk.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()},
    }
