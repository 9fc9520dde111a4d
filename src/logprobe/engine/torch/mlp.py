"""`CausalMLP` as a language model of transformers, so that it is saved, loaded and sampled from like any other."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from logprobe.core.errors import LogprobeError
from logprobe.nn.mlp import CausalMLP


class MLPConfig(PreTrainedConfig):  # type: ignore[misc]
    model_type = "logprobe_mlp"

    vocab_size: int = 259
    hidden_size: int = 128
    intermediate_size: int = 336
    num_hidden_layers: int = 4
    num_groups: int = 8
    max_position_embeddings: int = 64
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    use_cache: bool = False


class MLPForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = MLPConfig

    def __init__(self, config: MLPConfig) -> None:
        super().__init__(config)
        self.mlp = CausalMLP(
            config.vocab_size,
            config.vocab_size,
            config.max_position_embeddings,
            width=config.hidden_size,
            layers=config.num_hidden_layers,
            feed_forward=config.intermediate_size,
            groups=config.num_groups,
        )
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **unused: Any
    ) -> CausalLMOutput:
        """Run the MLP. Each position has weights of its own, so a row's tokens are moved in front of any padding."""
        limit = self.config.max_position_embeddings
        longest = input_ids.shape[1]
        if attention_mask is not None and longest > limit:
            longest = int(attention_mask.sum(1).max())
        if longest > limit:
            wording = f"This MLP takes at most {limit} tokens, not {longest}. Give it or ask for fewer."
            raise LogprobeError(wording, kind="row too long")
        if attention_mask is None:
            hidden = self.mlp.hidden_states(input_ids)
        else:
            order = (attention_mask == 0).argsort(dim=1, stable=True)
            hidden = self.mlp.hidden_states(input_ids.gather(1, order[:, :limit]))
            back = order.argsort(dim=1).clamp(max=limit - 1)
            hidden = hidden.take_along_dim(back[..., None], 1)
        logits = self.mlp.head(hidden)
        loss = None if labels is None else self.mlp.loss(logits[:, :-1], labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **unused: Any
    ) -> dict[str, Tensor | None]:
        """Pass on the whole text for each new token. There is no cache, whatever the caller asks for."""
        return {"input_ids": input_ids, "attention_mask": attention_mask}

    def get_input_embeddings(self) -> nn.Module:
        return self.mlp.embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.mlp.head

    def _init_weights(self, module: nn.Module) -> None:
        """Leave the weights as CausalMLP has set them."""


AutoConfig.register(MLPConfig.model_type, MLPConfig)
AutoModelForCausalLM.register(MLPConfig, MLPForCausalLM)
