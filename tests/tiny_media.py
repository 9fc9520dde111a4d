"""Tiny random models that take images or recordings, with their processors, and their scores by plain transformers."""

import importlib
import sys
from importlib.util import find_spec
from unittest import mock

import numpy as np
import tiny
import torch
import transformers as tf
from PIL import Image
from tokenizers import processors

from logprobe.engine.torch.processors import without_video

TEMPLATE = (
    "{{ bos_token if BOS }}{% for m in messages %}<turn>{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'text' %} {{ part.text }}{% else %}PLACE{% endif %}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
WHISPER_TOKENS = ["<|startoftranscript|>", "<|en|>", "<|de|>", "<|fr|>", "<|transcribe|>", "<|notimestamps|>"]
_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _LAYERS | {"vocab_size": 600, "num_key_value_heads": 2, "max_position_embeddings": 256, "pad_token_id": 1}
_VISION = _LAYERS | {"image_size": 32, "patch_size": 8}
_SQUARE = {"height": 32, "width": 32}
_SPEECH = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 64}


def picture(seed, size=(48, 40)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 5, 3), np.uint8)).resize(size)


def sound(seed, seconds=1.0, rate=16_000):
    """A chord, which is the same at any rate."""
    time = np.arange(round(seconds * rate)) / rate
    pitches = np.random.default_rng(seed).uniform(100, 3000, 5)
    return (0.1 * np.sin(2 * np.pi * pitches * time[:, None]).sum(1)).astype(np.float32)


def _tokenizer(*special, adds_bos=False, **named):
    tokenizer = tiny.causal_tokenizer(adds_bos, pad_token="<pad>", extra_special_tokens=named)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>", "<end>", *special, *named.values()]})
    return tokenizer


def _template(place, bos=False):
    return TEMPLATE.replace("PLACE", place).replace("BOS", str(bos).lower())


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles)
    images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = tf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_template("<image>"))
    text = _TEXT | {"model_type": "llama"}
    return tf.Idefics3Config(
        vision_config=_VISION, text_config=text, image_token_id=processor.image_token_id, pad_token_id=1
    ), processor


def _llava():
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=_SQUARE)
    tokenizer = _tokenizer("<image>", adds_bos=True)
    processor = tf.LlavaProcessor(images, tokenizer, 8, "default", _template("<image>"), num_additional_image_tokens=1)
    return tf.LlavaConfig(
        vision_config=_VISION, text_config=dict(_TEXT), image_token_index=processor.image_token_id
    ), processor


def _qwen(config_class, processor_class, vision, **text):
    tokenizer = _tokenizer("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    images = tf.Qwen2VLImageProcessorPil(size={"shortest_edge": 16**2, "longest_edge": 64**2}, patch_size=4)
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    processor = without_video(processor_class)(images, tokenizer, chat_template=template)
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    vision = vision | {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "patch_size": 4}
    text = _TEXT | {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 2} | text
    return config_class(text_config=text, vision_config=vision | {"out_hidden_size": 32}, **ids), processor


def _qwen2_5_vl():
    return _qwen(tf.Qwen2_5_VLConfig, tf.Qwen2_5_VLProcessor, {"window_size": 16, "fullatt_block_indexes": [1]})


def _qwen3_vl():
    return _qwen(tf.Qwen3VLConfig, tf.Qwen3VLProcessor, {"deepstack_visual_indexes": [0]}, head_dim=8)


def _qwen3_5():
    linear = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
    linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    layers = ["linear_attention", "full_attention"]
    return _qwen(tf.Qwen3_5Config, tf.Qwen3VLProcessor, {}, head_dim=8, layer_types=layers, **linear)


def _gemma3():
    tokenizer = _tokenizer(adds_bos=True, boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    processor = tf.Gemma3Processor(tf.Gemma3ImageProcessorPil(size=_SQUARE), tokenizer, _template("<boi>", True), 4)
    ids = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    text = _TEXT | {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    return tf.Gemma3Config(text_config=text, vision_config=dict(_VISION), mm_tokens_per_image=4, **ids), processor


def _paligemma():
    images = tf.SiglipImageProcessorPil(size=_SQUARE, image_seq_length=16)
    with mock.patch("transformers.models.paligemma.processing_paligemma.EXTRA_TOKENS", []):
        processor = tf.PaliGemmaProcessor(images, _tokenizer(image_token="<image>"))
    sizes = {"projection_dim": 32, "hidden_size": 32, "image_token_index": processor.image_token_id}
    text = _TEXT | {"head_dim": 8, "vocab_size": 1800}
    return tf.PaliGemmaConfig(vision_config=dict(_VISION), text_config=text, **sizes), processor


def _mistral3():
    """Its processor imports one function from a module that needs torchvision. The module for Pillow has it too."""
    name = "transformers.models.pixtral.{}_pixtral".format
    if not find_spec("torchvision"):
        sys.modules.setdefault(name("image_processing"), importlib.import_module(name("image_processing_pil")))
    images = tf.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4)
    tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]", adds_bos=True)
    processor_class = importlib.import_module(name("processing")).PixtralProcessor
    processor = processor_class(images, tokenizer, 4, 2, _template("[IMG]", True))
    vision, text = _VISION | {"patch_size": 4, "head_dim": 8}, _TEXT | {"head_dim": 8}
    return tf.Mistral3Config(
        vision_config=vision, text_config=text, image_token_index=processor.image_token_id
    ), processor


def _qwen2_audio():
    tokenizer = _tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    template = _template("<|audio_bos|><|AUDIO|><|audio_eos|>")
    processor = tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(chunk_length=2), tokenizer, template)
    audio = _SPEECH | {"num_mel_bins": 80, "max_source_positions": 100}
    return tf.Qwen2AudioConfig(
        audio_config=audio, text_config=dict(_TEXT), audio_token_index=processor.audio_token_id
    ), processor


def _whisper():
    tokenizer = _tokenizer(*WHISPER_TOKENS)
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None}
    ids["decoder_start_token_id"] = tokenizer.convert_tokens_to_ids(WHISPER_TOKENS[0])
    decoder = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64, "max_target_positions": 64}
    config = tf.WhisperConfig(vocab_size=600, max_source_positions=100, **_SPEECH, **decoder, **ids)
    return config, tf.WhisperProcessor(tf.WhisperFeatureExtractor(chunk_length=2), tokenizer)


def _trocr():
    tokenizer = _tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    decoder = tf.TrOCRConfig(
        vocab_size=600, d_model=32, decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=64
    )
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(tf.ViTConfig(**_VISION), decoder)
    return config, tf.TrOCRProcessor(tf.ViTImageProcessorPil(size=_SQUARE), tokenizer)


FAMILIES = {
    make.__name__[1:]: make
    for make in (
        _idefics3,
        _llava,
        _qwen2_5_vl,
        _qwen3_vl,
        _qwen3_5,
        _gemma3,
        _paligemma,
        _mistral3,
        _qwen2_audio,
        _whisper,
        _trocr,
    )
}
_HEARING = {"whisper": tf.AutoModelForSpeechSeq2Seq, "qwen2_audio": tf.AutoModelForSeq2SeqLM}


def build(family, seed=0, dtype=torch.float32):
    """Return the module and its processor. bfloat16 holds the weights exactly."""
    config, processor = FAMILIES[family]()
    torch.manual_seed(seed)
    auto = _HEARING.get(family, tf.AutoModelForImageTextToText)
    module = auto.from_config(config).eval()
    weights = {name: (each + 0.15 * torch.randn_like(each)).bfloat16() for name, each in module.named_parameters()}
    module = auto.from_config(config, dtype=dtype).eval()
    module.load_state_dict(weights, strict=False)
    return module.to(tiny.DEVICE), processor


def save(family, folder, seed=0):
    module, processor = build(family, seed, torch.bfloat16)
    module.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def medium(family, seed):
    return (sound(seed, 1 + seed / 10), 16_000) if family in _HEARING else picture(seed, (48 + 16 * seed, 40))


def keyword(family):
    return "audio" if family in _HEARING else "image"


@torch.inference_mode()
def _read(module, inputs, ids, n_given):
    inputs = {name: value for name, value in inputs.items() if name != "labels"}
    logits = module(**tf.BatchFeature(inputs).to(module.device, module.dtype)).logits[0, n_given - 1 : -1].float().cpu()
    return logits.log_softmax(-1)[range(len(logits)), ids[n_given:]].numpy()


def after_messages(module, processor, messages, media, text):
    """Return the log-probability of each token of an answer, from the processor's own input for the whole."""
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    given = {"audio": [each[0] for each in media]} if hasattr(processor, "audio_token") else {"images": [media]}
    given = (given if media else {}) | {"return_tensors": "pt", "add_special_tokens": not prompt.startswith("<s>")}
    inputs = processor(text=[f"{prompt} {text}"], **given)
    return _read(module, inputs, inputs.input_ids[0], processor(text=[prompt], **given).input_ids.shape[1])


def expected(family, module, processor, given, question, text, language="en"):
    """Return the log-probability of each token of a text, from one plain forward pass. `given` may be None."""
    tokenizer = processor.tokenizer
    if family == "paligemma":
        inputs = processor(text=f"<image>{question}", images=given, suffix=text, return_tensors="pt")
        return _read(module, inputs, inputs.input_ids[0], int((inputs.token_type_ids == 0).sum()))[:-1]
    if family == "whisper":
        inputs = processor.feature_extractor(given[0], sampling_rate=16_000, return_tensors="pt")
        start = tokenizer.convert_tokens_to_ids([WHISPER_TOKENS[0], f"<|{language}|>", *WHISPER_TOKENS[-2:]])
        start, text = start + tokenizer(f" {question}" * bool(question)).input_ids, f" {text}"
    elif family == "trocr":
        inputs = processor.image_processor(given, return_tensors="pt")
        start = [2, *tokenizer(question, add_special_tokens=False).input_ids]
        text = " " * bool(question) + text
    else:
        media = [] if given is None else [given]
        parts = [{"type": keyword(family)} for _ in media] + [{"type": "text", "text": question}] * bool(
            question or not media
        )
        return after_messages(module, processor, [{"role": "user", "content": parts}], media, text)
    ids = torch.tensor(start + tokenizer(text, add_special_tokens=False).input_ids)
    return _read(module, dict(inputs, decoder_input_ids=ids[None]), ids, len(start))
