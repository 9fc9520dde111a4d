"""Tiny models in the files of other engines."""

import json
import math
from collections import Counter

import gguf
import tiny

TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role + '\\n' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)


def llama():
    size = len(tiny.causal_tokenizer())
    return tiny.module("llama", vocab_size=size, hidden_size=64, intermediate_size=128, max_position_embeddings=2048)


def write_gguf(path, module, quantised=False, has_bos=True, tensors_per_part=0):
    config = module.config
    heads = config.num_attention_heads
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_per_part)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0 if quantised else gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(heads)
    writer.add_rope_dimension_count(config.hidden_size // heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)

    rules = json.loads(tiny.causal_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(rules["vocab"], key=rules["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] * 4 + [gguf.TokenType.NORMAL] * (len(tokens) - 4))
    writer.add_token_merges([" ".join(pair) for pair in rules["merges"]])
    if has_bos:
        writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in module.state_dict().items():
        weight = weight.cpu().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves
            weight = weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if quantised and weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_arpa(path, sentences, order=3):
    """From lists of words. The probabilities are relative frequencies, halved to leave room for backing off."""
    counts = Counter()
    for sentence in sentences:
        words = ("<s>", *sentence, "</s>")
        counts.update(words[i : i + n] for n in range(1, order + 1) for i in range(len(words) - n + 1))
    counts[("<unk>",)] = 1
    counts[()] = sum(count for gram, count in counts.items() if len(gram) == 1)
    sections = [[gram for gram in counts if len(gram) == n] for n in range(1, order + 1)]
    lines = ["\\data\\", *(f"ngram {n}={len(grams)}" for n, grams in enumerate(sections, 1))]
    for n, grams in enumerate(sections, 1):
        lines += ["", f"\\{n}-grams:"]
        for gram in grams:
            backoff = "\t-0.3" if n < order and gram[-1] != "</s>" else ""
            lines.append(f"{math.log10(counts[gram] / counts[gram[:-1]] / 2):.5f}\t{' '.join(gram)}{backoff}")
    path.write_text("\n".join([*lines, "", "\\end\\", ""]), encoding="utf-8")
    return path
