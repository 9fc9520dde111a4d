"""Importing this module makes `logprobe` the name of a model in lm-evaluation-harness.

The harness looks for no plugins. So `logprobe_lm_eval.pth`, which is installed beside the package, imports this module
when the program lm_eval starts. Nothing heavy is imported until that model is asked for.
"""

import lm_eval.models  # noqa: F401  The harness adds its own models only to a registry that is empty.
from lm_eval.api.registry import model_registry

model_registry.register("logprobe", target="logprobe.analyses.harness.model:HarnessModel")
