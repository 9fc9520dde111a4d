"""Train a language model: texts → tokens on disk → batches → steps → a folder that `logprobe.load` opens."""
